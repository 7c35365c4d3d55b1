"""A GP emulator as a PyMC model.

    beta_j ~ Gamma,  nugget ~ Gamma,  precision ~ Gamma
    runs ~ N(H b, A (R(z; beta) + nugget I) A / precision)

``z`` is the inputs after any warp, and ``A`` is the diagonal of any varying amplitude. The mean's
coefficients ``b`` have a flat prior and are integrated out, and so is a precision with a gamma
prior, which makes the runs multivariate Student t.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from emucal.emulators.form import Form, Training, Values
from emucal.emulators.interface import root_of
from emucal.gp.exact import JITTER, Points
from emucal.sampling.graphs import WithGradient


def gp_model(form: Form, data: Training, name: str = "") -> pm.Model:
    """The columns of ``data.weights`` are independent functions with the same hyperparameters."""
    with pm.Model(name=name) as model:
        inputs = pm.Data("inputs", data.u)
        values = hyperparameters(form, data)
        points, amplitude = form.points(values, inputs, pt, noise=data.noise(form))
        observe_runs(form, data, values, points, amplitude)
    return model


def hyperparameters(form: Form, data: Training) -> Values:
    """Declare each of the form's hyperparameters, with its prior, in the current model."""
    priors = form.hyperpriors(data).items()
    return form.complete(
        {name: prior.variable(name, shape=shape) for name, (prior, shape) in priors}
    )


def observe_runs(form: Form, data: Training, values: Values, points: Points, amplitude: Any) -> Any:
    """Declare ``runs``, the observed variable, in the current model."""
    marginal = form.marginal(data)

    def logp(y: Any, *parameters: Any) -> Any:
        z, beta, nugget, trend, sd, precision, _ = parameters
        given = z, beta, nugget, trend, y / sd[:, None], precision
        return (
            WithGradient(marginal.__call__, len(given))(*given)[0]
            - marginal.count * pt.log(sd).sum()
        )

    def random(*given: Any, rng: np.random.Generator, size: Any = None) -> np.ndarray:
        """The flat prior on the mean cannot be drawn from, so its coefficients are zero here."""
        z, beta, nugget, _, sd, precision, like = given
        if marginal.gamma:
            precision = rng.gamma(marginal.gamma[0], 1 / marginal.gamma[1])
        matrix = form.correlation(z, z, beta) + np.diag(JITTER + nugget)
        drawn = root_of(matrix / precision) @ rng.standard_normal(like.shape)
        return sd[:, None] * drawn

    beta = "(r,d)" if form.additive else "(d)"
    return pm.CustomDist(
        "runs",
        points.z,
        form.beta(values, pt),
        points.nugget,
        points.trend,
        amplitude,
        values.get("precision", 1.0),
        np.zeros(data.weights.shape),  # Only its shape matters.
        logp=logp,
        random=random,
        signature=f"(n,d),{beta},(n),(n,q),(n),(),(n,k)->(n,k)",
        observed=data.weights,
    )
