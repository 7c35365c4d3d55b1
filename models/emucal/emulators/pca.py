"""PCA-weight GPs as a PyMC model.

    y(x) = offset + sum_k w_k(x) phi_k + truncation error
    w_k ~ GP, with the hyperparameters of its group of weights

The basis ``phi`` is fixed by the runs, so the groups are independent and sampled in turn.
"""

from collections.abc import Sequence

import pymc as pm

from emucal.emulators.deep import deep_model
from emucal.emulators.form import Form, Training
from emucal.emulators.gp import gp_model


def pca_model(forms: Sequence[Form], groups: Sequence[Training]) -> pm.Model:
    """The variables of group ``k`` are named ``component_k::beta`` and so on."""
    with pm.Model() as model:
        for k, (form, weights) in enumerate(zip(forms, groups, strict=False)):
            process_model(form, weights, f"component_{k}")
    return model


def process_model(form: Form, data: Training, name: str = "") -> pm.Model:
    """The model of one group: a deep GP if its layer is sampled, and else a GP."""
    sampled = form.layer is not None and form.layer_variable not in form.held
    return (deep_model if sampled else gp_model)(form, data.rows(form.fitted_rows(data.u)), name)
