"""Sample Step A: each GP's hyperparameters, by Markov chains or from the Laplace approximation."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from emucal.emulators.layers import Latent
from emucal.emulators.plan import FIT_RUNS, Form, Values, typical
from emucal.emulators.specs import Sampler
from emucal.emulators.step_a import posterior_mode, precision_posterior
from emucal.folds import some_rows
from emucal.sampling.coordinates import Coordinates
from emucal.sampling.density import Density
from emucal.sampling.elliptical import sample_elliptical
from emucal.sampling.laplace import covariance_root
from emucal.sampling.nuts import sample_nuts

PROBES = 24
# With so few runs, even the Laplace approximation factorises once for each draw's precision.
FEW_RUNS = 30


class ProcessDraws(NamedTuple):
    """One GP's posterior, as arrays (chain, draw, ...)."""

    values: dict[str, np.ndarray]
    statistics: dict[str, np.ndarray]  # empty for the Laplace approximation
    probes: np.ndarray | None  # see :func:`_probe`; only for chains over a warp or uneven noise

    @property
    def representative(self) -> int | None:
        """The draw whose predictions are nearest the mean of all, where there are probes."""
        if self.probes is None:
            return None
        flat = self.probes.reshape(-1, self.probes.shape[-1])
        return int(((flat - flat.mean(axis=0)) ** 2).sum(axis=1).argmin())

    @property
    def typical(self) -> Values:
        flat = {name: np.concatenate(own) for name, own in self.values.items()}
        return typical(flat, self.representative)


def sample_process(
    form: Form,
    u: np.ndarray,
    weights: np.ndarray,
    start: Values | None,
    sampler: Sampler,
    rng: np.random.Generator,
    advance: Callable[[], None],
) -> ProcessDraws:
    """The posterior of one GP. ``start`` is an unconstrained point near its mode."""
    rows = form.fitted_rows(u)
    fitted = u[rows], weights[rows]
    density, mode = posterior_mode(form, *fitted, start)
    root = covariance_root(density, mode)
    vectors, statistics = _draw_vectors(form, density, mode, root, sampler, rng, advance)
    values = density.constrain(vectors)
    if "precision" not in values:
        gamma_of = precision_posterior(form, *fitted)
        if statistics or len(rows) <= FEW_RUNS:
            shape, rate = np.moveaxis(_for_each_draw(gamma_of, values), 2, 0)
        else:
            shape, rate = _near_mode(lambda x: gamma_of(density.constrain(x)), mode, root, vectors)
        values["precision"] = rng.gamma(shape, 1 / rate)
    probes = _probe(form, values, u, weights) if form.flexible and statistics else None
    return ProcessDraws(values, statistics, probes)


def _draw_vectors(
    form: Form,
    density: Density,
    mode: np.ndarray,
    root: np.ndarray,
    sampler: Sampler,
    rng: np.random.Generator,
    advance: Callable[[], None],
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Unconstrained draws (chain, draw, size), and the statistics of any Markov chains."""
    assert sampler.draws is not None
    if sampler.method == "laplace" or not len(mode):
        return mode + rng.standard_normal((sampler.chains, sampler.draws, len(mode))) @ root.T, {}
    if isinstance(form.layer, Latent):
        # NUTS does not mix over a layer that can fold.
        options = sampler.model_dump(exclude={"method", "target_accept"})
        layer = density.mask([form.layer_variable])
        return sample_elliptical(density, mode, root, layer, **options, rng=rng, advance=advance)
    scales = density.mask(["beta", "nugget", "precision"])
    coordinates = Coordinates.around(density, mode, root, scales)
    options = sampler.model_dump(exclude={"method"})
    return sample_nuts(density, coordinates, **options, rng=rng, advance=advance)


def _for_each_draw(
    function: Callable[[Values], np.ndarray], values: dict[str, np.ndarray]
) -> np.ndarray:
    """(chain, draw, k), from a ``function`` of one draw's hyperparameters that gives (k,)."""
    shape = values["beta"].shape[:2]
    found = [function({name: own[at] for name, own in values.items()}) for at in np.ndindex(shape)]
    return np.reshape(found, (*shape, -1))


def _probe(
    form: Form, values: dict[str, np.ndarray], u: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Each draw's mean of the first weight between some runs, as (chain, draw, PROBES).

    Many warps give the same predictions, so chains need only agree on these.
    """
    rows = some_rows(len(u), FIT_RUNS)
    u, weights = u[rows], weights[rows, :1]
    chosen = u[some_rows(len(u), PROBES)]
    gaps = cdist(chosen, u)
    between = (2 * chosen + u[np.where(gaps > 0, gaps, np.inf).argmin(axis=1)]) / 3
    at_runs, at_probes = form.features(u), form.features(between)

    def means(own: Values) -> np.ndarray:
        gp = form.condition(own, u, weights, at_runs)
        return gp.project(form.points(own, between, np, at_probes)).mean[:, 0]

    return _for_each_draw(means, values)


def _near_mode(
    gamma_at: Callable[[np.ndarray], np.ndarray],
    mode: np.ndarray,
    root: np.ndarray,
    vectors: np.ndarray,
) -> tuple[float, np.ndarray]:
    """The precision's gamma shape and rate, the rate's log being linear near the mode.

    That is the Laplace approximation's own order, and saves a factorisation for each draw.
    """
    shape, rate = gamma_at(mode)
    slopes = [np.log(gamma_at(mode + axis)[1] / gamma_at(mode - axis)[1]) / 2 for axis in root.T]
    return shape, rate * np.exp((vectors - mode) @ np.linalg.solve(root.T, slopes))
