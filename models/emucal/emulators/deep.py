"""A two-layer deep GP as a PyMC model.

    coefficients ~ N(0, I),  W = layer(inputs; coefficients)
    beta_j ~ Gamma,  nugget ~ Gamma,  precision ~ Gamma
    runs | W ~ N(H b, (R(W; beta) + nugget I) / precision)

The latent layer ``W`` is a GP in a finite basis; :mod:`emucal.emulators.layers` has each kind.
"""

import pymc as pm
import pytensor.tensor as pt

from emucal.emulators.form import Form, Training
from emucal.emulators.gp import hyperparameters, observe_runs


def deep_model(form: Form, data: Training, name: str = "") -> pm.Model:
    """The outer layer is the GP of :func:`gp_model`, on ``W`` in place of the inputs."""
    assert form.layer is not None
    with pm.Model(name=name) as model:
        inputs = pm.Data("inputs", data.u)
        values = hyperparameters(form, data)
        basis = form.layer.features(data.u)
        latent = pm.Deterministic(
            "W", form.layer.apply(values[form.layer_variable], inputs, basis, pt)
        )
        points, amplitude = form.but(layer=None).points(values, inputs, pt, noise=data.noise(form))
        observe_runs(form, data, values, points._replace(z=latent), amplitude)
    return model
