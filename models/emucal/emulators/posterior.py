"""Sample Step A: each GP's hyperparameters, by NUTS or from the Laplace approximation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emucal.emulators.plan import Form, Values
from emucal.emulators.specs import Sampler
from emucal.emulators.step_a import precision_posterior, starting_points, step_a_density
from emucal.folds import some_rows
from emucal.sampling.laplace import covariance_root, find_mode
from emucal.sampling.nuts import sample_nuts

# Hyperparameters are learned from at most this many runs. Predictions use them all.
FIT_RUNS = 1000


class Sampled(NamedTuple):
    """Arrays (chain, draw, ...) by name."""

    values: dict[str, np.ndarray]
    statistics: dict[str, np.ndarray]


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
    rows = some_rows(len(u), FIT_RUNS)
    u, weights = u[rows], weights[rows]
    density = step_a_density(form, u, weights)
    mode = find_mode(density, map(density.pack, [start] if start else starting_points(form, u)))
    root = covariance_root(density, mode.vector)
    assert sampler.draws is not None
    shape = (sampler.chains, sampler.draws)
    statistics: dict[str, np.ndarray] = {}
    if sampler.method == "nuts" and len(root):
        options = sampler.model_dump(exclude={"method"})
        vectors, statistics = sample_nuts(
            density, mode.vector, root, **options, rng=rng, advance=advance
        )
    else:
        vectors = mode.vector + rng.standard_normal((*shape, len(root))) @ root.T
    values = density.constrain(vectors)
    if "precision" not in values:

        def precision(vector: np.ndarray) -> np.ndarray:
            return precision_posterior(form, density.constrain(vector), u, weights)

        if statistics or len(u) <= 30:
            gammas = np.array([precision(vector) for vector in vectors.reshape(np.prod(shape), -1)])
            order, rate = gammas.T.reshape(2, *shape)
        else:
            order, rate = _rate_near_mode(precision, mode.vector, root, vectors)
        values["precision"] = rng.gamma(order, 1 / rate)
    return Sampled(values, statistics)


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
