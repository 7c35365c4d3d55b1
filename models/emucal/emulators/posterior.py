"""Sample Step A: each GP's hyperparameters, by Markov chains or from the Laplace approximation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from emucal.emulators.layers import Latent
from emucal.emulators.plan import FIT_RUNS, Form, Values
from emucal.emulators.specs import Sampler
from emucal.emulators.step_a import precision_posterior, starting_points, step_a_density
from emucal.folds import some_rows
from emucal.sampling.elliptical import sample_elliptical
from emucal.sampling.laplace import covariance_root, find_mode
from emucal.sampling.nuts import sample_nuts

PROBES = 24


class Sampled(NamedTuple):
    """Arrays (chain, draw, ...) by name."""

    values: dict[str, np.ndarray]
    statistics: dict[str, np.ndarray]


def mode_of(form: Form, u: np.ndarray, weights: np.ndarray, start: Values | None) -> Values:
    """The posterior mode, unconstrained. ``start`` is a point near it."""
    rows = form.fitted_rows(u)
    density = step_a_density(form, u[rows], weights[rows])
    starts = [start] if start else starting_points(form, u)
    return density.unpack(find_mode(density, map(density.pack, starts)).vector)


def sample_process(
    form: Form,
    u: np.ndarray,
    weights: np.ndarray,
    start: Values | None,
    sampler: Sampler,
    rng: np.random.Generator,
    advance: Callable[[], None],
) -> Sampled:
    """The posterior of one GP. ``start`` is an unconstrained point near its mode."""
    peak, rows = mode_of(form, u, weights, start), form.fitted_rows(u)
    u, weights = u[rows], weights[rows]
    density = step_a_density(form, u, weights)
    mode = density.pack(peak)
    root = covariance_root(density, mode)
    assert sampler.draws is not None
    shape = (sampler.chains, sampler.draws)
    statistics: dict[str, np.ndarray] = {}
    if sampler.method == "nuts" and isinstance(form.layer, Latent):
        # NUTS does not mix over a layer that can fold.
        parts = density.unpack(mode).items()
        mask = {name: np.full(part.shape, name == form.layer_variable) for name, part in parts}
        options = sampler.model_dump(exclude={"method", "target_accept"})
        vectors, statistics = sample_elliptical(
            density, mode, root, density.pack(mask) > 0, **options, rng=rng, advance=advance
        )
    elif sampler.method == "nuts" and len(root):
        options = sampler.model_dump(exclude={"method"})
        vectors, statistics = sample_nuts(density, mode, root, **options, rng=rng, advance=advance)
    else:
        vectors = mode + rng.standard_normal((*shape, len(root))) @ root.T
    values = density.constrain(vectors)
    if "precision" not in values:

        def precision(vector: np.ndarray) -> np.ndarray:
            return precision_posterior(form, density.constrain(vector), u, weights)

        if statistics or len(u) <= 30:
            gammas = np.array([precision(vector) for vector in vectors.reshape(np.prod(shape), -1)])
            order, rate = gammas.T.reshape(2, *shape)
        else:
            order, rate = _rate_near_mode(precision, mode, root, vectors)
        values["precision"] = rng.gamma(order, 1 / rate)
    return Sampled(values, statistics)


def probe(form: Form, sampled: Sampled, u: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each draw's mean of the first weight between some runs, as (chain, draw, PROBES).

    Many warps give the same predictions, so chains need only agree on these.
    """
    rows = some_rows(len(u), FIT_RUNS)
    u, weights = u[rows], weights[rows, :1]
    chosen = u[some_rows(len(u), PROBES)]
    gaps = cdist(chosen, u)
    between = (2 * chosen + u[np.where(gaps > 0, gaps, np.inf).argmin(axis=1)]) / 3
    at_runs, at_probes = form.features(u), form.features(between)
    found = np.empty((*sampled.values["beta"].shape[:2], len(between)))
    for index in np.ndindex(found.shape[:2]):
        values = {name: own[index] for name, own in sampled.values.items()}
        gp = form.condition(values, u, weights, at_runs)
        found[index] = gp.project(form.points(values, between, np, at_probes)).mean[:, 0]
    return found


def _rate_near_mode(
    precision: Callable[[np.ndarray], np.ndarray],
    mode: np.ndarray,
    root: np.ndarray,
    vectors: np.ndarray,
) -> tuple[float, np.ndarray]:
    """The precision's gamma shape and rate, the rate's log being linear near the mode.

    That is the Laplace approximation's own order, and saves a factorisation for each draw.
    """
    order, rate = precision(mode)
    slopes = [np.log(precision(mode + axis)[1] / precision(mode - axis)[1]) / 2 for axis in root.T]
    return order, rate * np.exp((vectors - mode) @ np.linalg.solve(root.T, slopes))
