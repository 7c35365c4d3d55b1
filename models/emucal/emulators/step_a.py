"""Step A as a PyMC model: the posterior of one GP's hyperparameters given its runs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from emucal.emulators.layers import Ridge
from emucal.emulators.plan import Form, Values
from emucal.gp.exact import Exact
from emucal.gp.kernels import Kernel
from emucal.gp.marginal import log_marginal, vecchia_log_marginal
from emucal.gp.vecchia import Vecchia
from emucal.priors import as_prior
from emucal.sampling.density import Compiled, Density
from emucal.sampling.graphs import WithGradient
from emucal.sampling.laplace import find_mode

# Shapes below one put mass near zero, where an inert input and an absent nugget belong.
BETA_SHAPE = 0.5
DEFAULT_PRIORS = {"precision": as_prior("Gamma(0.5, 0.1)"), "nugget": as_prior("Gamma(0.2, 0.5)")}

_compiled: dict[tuple[Any, ...], tuple[Compiled, Form]] = {}


def model_data(form: Form, u: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Everything that may change without compiling again."""
    runs, inputs = u.shape
    return {
        "inputs": u,
        "weights": weights,
        "kernel": Kernel.named(form.kernel).code,
        "count": np.array(form.functions(weights)),
        # A dense design can resolve short length scales, so its prior reaches further.
        "beta_rate": np.array(min(0.05, 2 / runs ** (2 / inputs))),
        **form.features(u),
    }


def step_a_model(form: Form, u: np.ndarray, weights: np.ndarray) -> pm.Model:
    """``weights ~ N(trend, (R(beta) + nugget I) / precision)``, for each of its columns.

    The trend's coefficients are integrated out, and so is a precision with a gamma prior: that
    removes the ridge between amplitude and length scales. See :func:`precision_posterior`.
    """
    priors = DEFAULT_PRIORS | form.priors
    with pm.Model() as model:
        data = {name: pm.Data(name, x) for name, x in model_data(form, u, weights).items()}
        inputs = data["inputs"]
        values = {}
        if "beta" in priors:
            values["beta"] = priors["beta"].variable("beta", shape=(inputs.shape[1],))
        else:
            values["beta"] = pm.Gamma("beta", BETA_SHAPE, data["beta_rate"], shape=inputs.shape[1])
        if form.nugget:
            values["nugget"] = priors["nugget"].variable("nugget")
        for name, shape in form.coefficients(inputs.shape[1]).items():
            values[name] = pm.Normal(name, shape=shape)
        precision = _gamma_precision(form)
        if precision is None:
            precision = priors["precision"].variable("precision")
        z, trend, nugget = form.points(values, inputs, pt, data)
        likelihood = WithGradient(vecchia_log_marginal if form.approximation else log_marginal, 4)(
            z,
            values["beta"],
            nugget,
            precision,
            trend,
            data["weights"],
            data["kernel"],
            data["count"],
        )
        pm.Potential("runs", likelihood[0])
    return model


def _gamma_precision(form: Form) -> np.ndarray | None:
    prior = (DEFAULT_PRIORS | form.priors)["precision"]
    if prior.family != "Gamma":
        return None
    return np.array([prior.parameters["alpha"], prior.parameters["beta"]])


def precision_posterior(
    form: Form, u: np.ndarray, weights: np.ndarray
) -> Callable[[Values], np.ndarray]:
    """From the other hyperparameters to the shape and rate of an integrated-out precision."""
    solver = Vecchia if form.approximation else Exact
    kernel, features, prior = Kernel.named(form.kernel), form.features(u), _gamma_precision(form)

    def given(values: Values) -> np.ndarray:
        terms = solver(kernel, values["beta"], form.points(values, u, np, features), weights).terms
        return prior + np.array([form.functions(weights) * terms.dof, terms.quadratic]) / 2

    return given


def starting_points(form: Form, u: np.ndarray) -> Sequence[Values]:
    """Unconstrained values to search from: a smooth function, and a wiggly one."""
    inputs = u.shape[1]
    natural = -2 * np.log(np.maximum(np.ptp(u, axis=0), 1e-3))
    wiggly = np.log(max(len(u) ** (2 / inputs) / 2, 10) / inputs)
    zeros = {name: np.zeros(shape) for name, shape in form.coefficients(inputs).items()}
    starts = [
        {"beta": natural + beta, "nugget": np.array(nugget), "precision": np.array(0.0), **zeros}
        for beta, nugget in ((np.log(2 / inputs), -6.0), (wiggly, -3.0))
    ]
    if isinstance(form.layer, Ridge):
        return [starts[0] | {form.layer_variable: own} for own in form.layer.starts(inputs)]
    return starts


def step_a_density(form: Form, u: np.ndarray, weights: np.ndarray) -> Density:
    """The model's density. It is compiled once for all kernels, designs and outputs."""
    live = [id(prior.live) for prior in form.priors.values()]
    unused: Any = {
        "kernel": True,
        "widen": True,
        "held": True,
        "count": True,
        "layer": {"knots"},
        "approximation": {"beta"},
    }
    key = (form.model_dump_json(exclude=unused), form.held is None, *live)
    if key not in _compiled:
        # Holding the form keeps those identities from being reused.
        _compiled[key] = Compiled(step_a_model(form, u, weights)), form
    return Density(_compiled[key][0], model_data(form, u, weights), starting_points(form, u)[0])


def posterior_mode(
    form: Form, u: np.ndarray, weights: np.ndarray, start: Values | None
) -> tuple[Density, np.ndarray]:
    """The model's density, and its highest point. ``start`` is unconstrained, and near that."""
    density = step_a_density(form, u, weights)
    starts = [start] if start else starting_points(form, u)
    return density, find_mode(density, map(density.pack, starts)).vector
