"""A cluster as a PyMC model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm

from emucal.calibration.likelihood import MEDIAN
from emucal.priors import Prior
from emucal.sampling.graphs import WithGradient
from emucal.stellar.cluster.bounds import SoftBounds
from emucal.stellar.cluster.discrepancy import TERMS, discrepancy_sds
from emucal.stellar.cluster.likelihood import ClusterLikelihood
from emucal.stellar.cluster.parameters import Parameters
from emucal.stellar.priors import PARAMETERS, SCATTER, support


def _unregistered(prior: Prior, name: str) -> Any:
    """The prior's distribution, outside any model."""
    with pm.Model(model=None):
        return prior.variable(name)


def build_model(likelihood: ClusterLikelihood, priors: Mapping[str, Prior]) -> pm.Model:
    """Priors, and the stars' density given one draw from Step A.

    That draw is data, ``step_a_draw``, and not a variable: this is the cut.
    """
    observed = likelihood.observed
    rank = likelihood.emulated.rank
    coords = {
        "band": likelihood.bands,
        "measurement": [name if stated else f"{name} (no sd)" for name, stated in observed.levels],
        "term": TERMS,
        "direction": range(rank),
    }
    dims = {"scatter": ["measurement"], "discrepancy": ["band", "term"]}
    with pm.Model(coords=coords, check_bounds=False) as model:
        step_a_draw = pm.Data("step_a_draw", np.array(MEDIAN))
        given = {}
        for name, prior in priors.items():
            if name in PARAMETERS and prior.family != "Fixed":
                bounds = SoftBounds(*support(prior, likelihood.emulated.bounds.get(name)))
                variable = _unregistered(prior, name)
                given[name] = model.register_rv(variable, name, default_transform=bounds)
            else:
                shape = tuple(len(coords[dim]) for dim in dims.get(name, ()))
                given[name] = prior.variable(name, shape=shape, dims=dims.get(name))
        if "discrepancy" not in priors:
            sds = discrepancy_sds(likelihood.bands)
            given["discrepancy"] = pm.Normal(
                "discrepancy", 0, sds, shape=sds.shape, dims=dims["discrepancy"]
            )
        if "scatter" not in priors:
            # Where errors are not stated, the scatter has to stand for them too.
            stated = np.array([stated for _, stated in observed.levels])
            centre, spread = np.log(np.where(stated, 0.5, 2) * SCATTER), np.where(stated, 0.7, 0.9)
            given["scatter"] = pm.LogNormal(
                "scatter", centre, spread, shape=len(stated), dims="measurement"
            )
        if "faint_limit" not in priors:
            # Counted in widths from the faintest stars, the limit hardly depends on its width.
            reach = pm.StudentT("faint_reach", nu=4, mu=1, sigma=2)
            limit = observed.faint_end - reach * given["faint_width"]
            given["faint_limit"] = pm.Deterministic("faint_limit", limit)
        if likelihood.case > 1:
            given["emulator_error"] = pm.Normal("emulator_error", shape=rank, dims="direction")
        stars = WithGradient(likelihood.cluster, len(Parameters._fields))
        pm.Potential("stars", stars(*likelihood.parameters(given), step_a_draw)[0])
    return model
