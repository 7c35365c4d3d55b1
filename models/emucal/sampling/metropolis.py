"""Component-wise random-walk Metropolis (Metropolis et al. 1953) for a PyMC model."""

import numpy as np
import pymc as pm
import xarray as xr

from emucal.errors import InputError
from emucal.sampling.density import Compiled, Density

# The middle of the 20-35% within which a random walk mixes well.
TARGET_ACCEPTANCE = 0.275


def metropolis(
    model: pm.Model,
    *,
    draws: int = 2000,
    tune: int = 1000,
    chains: int = 4,
    random_seed: int | None = None,
) -> xr.DataTree:
    """Sample a model of continuous variables, such as :func:`emucal.emulator_model`'s.

    Each number in turn takes a normal step on PyMC's unconstrained scale. Its step size is tuned
    for ``tune`` sweeps, which are dropped, and is then fixed, so the chains keep their target.

    Returns
    -------
    DataTree
        ``posterior``, and in ``sample_stats`` each chain's ``acceptance`` and ``step`` by
        ``parameter``.
    """
    if draws < 1 or tune < 0 or chains < 1:
        raise InputError("draws and chains must be at least 1, and tune at least 0")
    point = model.initial_point()
    start = {free.name: point[model.rvs_to_values[free].name] for free in model.free_RVs}
    data = {shared.name: shared.get_value() for shared in model.data_vars}
    density = Density(Compiled(model), data, start)
    runs = [
        _chain(density, density.pack(start), draws, tune, rng)
        for rng in np.random.default_rng(random_seed).spawn(chains)
    ]
    vectors, acceptance, step = map(np.array, zip(*runs, strict=True))
    posterior = {
        name: (("chain", "draw", *(f"{name}_dim_{k}" for k in range(values.ndim - 2))), values)
        for name, values in density.constrain(vectors).items()
    }
    names = [
        f"{name}{list(index) or ''}" for name in start for index in np.ndindex(start[name].shape)
    ]
    coords, dims = {"chain": np.arange(chains)}, ("chain", "parameter")
    return xr.DataTree.from_dict(
        {
            "posterior": xr.Dataset(posterior, coords | {"draw": np.arange(draws)}),
            "sample_stats": xr.Dataset(
                {"acceptance": (dims, acceptance), "step": (dims, step)},
                coords | {"parameter": names},
            ),
        }
    )


def _chain(
    density: Density, start: np.ndarray, draws: int, tune: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draws (draws, d), and each component's acceptance rate and step size."""
    x = start + rng.uniform(-1, 1, len(start))
    logp, step = density(x)[0], np.ones(len(x))
    if not np.isfinite(logp):
        raise InputError("the model's density is zero near its initial point; set initval")
    vectors, accepted = np.empty((tune + draws, len(x))), np.zeros((tune + draws, len(x)))
    for sweep in range(tune + draws):
        for k in range(len(x)):
            proposal = x.copy()
            proposal[k] += step[k] * rng.standard_normal()
            proposed = density(proposal)[0]
            probability = np.exp(min(proposed - logp, 0.0))
            if rng.random() < probability:
                x, logp, accepted[sweep, k] = proposal, proposed, 1
            if sweep < tune:
                # Robbins and Monro's recursion: corrections fade, so the step settles.
                step[k] *= np.exp(2 * (probability - TARGET_ACCEPTANCE) / (sweep + 1) ** 0.75)
        vectors[sweep] = x
    return vectors[tune:], accepted[tune:].mean(axis=0), step
