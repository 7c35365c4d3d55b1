"""Sample a cluster's PyMC model: find its modes, warm up once, then draw under Step A's draws."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.compile import Mode

from emucal.errors import InputError
from emucal.priors import Prior
from emucal.sampling import MEDIAN
from emucal.sampling.chains import Chains
from emucal.sampling.cut import pool, spread_order
from emucal.sampling.density import Compiled, Density
from emucal.sampling.graphs import numpy_function
from emucal.sampling.hmc import Transition, warm_up
from emucal.sampling.laplace import LogDensity
from emucal.stellar.cluster.bounds import Walls
from emucal.stellar.cluster.emulated import FIRST_ROUND
from emucal.stellar.cluster.likelihood import ClusterLikelihood
from emucal.stellar.cluster.members import Members
from emucal.stellar.cluster.model import build_model
from emucal.stellar.cluster.scan import scan
from emucal.stellar.cluster.search import find_peaks
from emucal.stellar.priors import PARAMETERS, support

PRIOR_DRAWS = 2000
# The chains' usual autocorrelation time, in transitions.
MEMORY = 2.0
# The stars are described from about this many draws.
DESCRIBED = 100


class ClusterDraws(NamedTuple):
    """Variables are (chain, draw, ...)."""

    posterior: xr.Dataset
    statistics: xr.Dataset
    prior: dict[str, np.ndarray]  # (PRIOR_DRAWS or fewer,) of PARAMETERS
    within: dict[str, np.ndarray]  # unconstrained, less the shift that each Step-A draw causes
    outer_error: float  # in the means of PARAMETERS, from the choice of Step-A draws; in sds
    members: Members


def sample_posterior(
    likelihood: ClusterLikelihood,
    priors: Mapping[str, Prior],
    *,
    draws: int,
    tune: int,
    chains: int,
    rng: np.random.Generator,
    advance: Callable[[], None],
) -> ClusterDraws:
    model = build_model(likelihood, priors)
    compiled = Compiled(model)
    prior, typical = _draw_prior(model, priors, likelihood, rng)

    median = Density(compiled, {"step_a_draw": MEDIAN}, typical)
    modes, root = find_peaks(median, typical, scan(likelihood, prior), prior["log_age"], advance)
    if not np.isfinite(median(modes[0])[0]):
        raise InputError("the priors allow no cluster whose isochrone can be evaluated")
    main = [variable for variable in model.free_RVs if variable.name in PARAMETERS]
    walls = Walls([model.rvs_to_transforms[variable] for variable in main])

    def given(draw: int) -> LogDensity:
        return walls.around(Density(compiled, {"step_a_draw": draw}, typical))

    modes = np.array([walls.hard(mode) for mode in modes])
    transition = Transition(root, modes, walls)
    starts = [modes[chain % len(modes)] for chain in range(chains)]
    points = warm_up(given(MEDIAN), transition, starts, tune=tune, rng=rng, advance=advance)[-1]
    sampler = Chains(
        given,
        MEDIAN,
        transition,
        points,
        watched=len(main),
        memory=MEMORY,
        first_round=FIRST_ROUND,
        rng=rng,
        advance=advance,
    )
    outer = [MEDIAN]
    if likelihood.case == 3:
        # The same order every time, so that a series of clusters shares the work of each draw.
        outer = spread_order(len(likelihood.emulated.emulator), np.random.default_rng(0))
    pooled = pool(sampler, outer, draws=draws, chains=chains, rng=rng)

    found = median.constrain(np.apply_along_axis(walls.soft, 2, pooled.x))
    members, every = Members(likelihood), max(draws * chains // DESCRIBED, 4)
    for where in list(np.ndindex(chains, draws))[every - 1 :: every]:
        values = {name: own[where] for name, own in found.items()}
        members.add(likelihood.parameters(values), int(pooled.outer[where]))
    centred = pooled.x - [[sampler.shifts[draw] for draw in own] for own in pooled.outer.tolist()]
    places = median.unpack(np.arange(centred.shape[2]))
    return ClusterDraws(
        posterior=_labelled(found, model),
        statistics=_labelled(sampler.statistics() | {"step_a_draw": pooled.outer}, model),
        prior=prior,
        within={name: centred[..., where] for name, where in places.items()},
        outer_error=pooled.outer_error,
        members=members,
    )


def _labelled(arrays: Mapping[str, np.ndarray], model: pm.Model) -> xr.Dataset:
    dims = model.named_vars_to_dims
    found = xr.Dataset(
        {name: (("chain", "draw", *dims.get(name, ())), values) for name, values in arrays.items()}
    )
    labels = {dim: list(model.coords.get(dim, range(size))) for dim, size in found.sizes.items()}
    return found.assign_coords(labels)


def _draw_prior(
    model: pm.Model,
    priors: Mapping[str, Prior],
    likelihood: ClusterLikelihood,
    rng: np.random.Generator,
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Draws of ``PARAMETERS`` within the grid, and a typical unconstrained value of everything."""
    free = [name for name in PARAMETERS if priors[name].family != "Fixed"]
    with pm.Model(model=None):
        many = [priors[name].variable(name, shape=(PRIOR_DRAWS,)) for name in PARAMETERS]
    drawn = pm.draw(many, random_seed=rng, mode=Mode("py", "minimum_compile"))
    prior = dict(zip(PARAMETERS, drawn, strict=True))
    for name in free:
        low, high = support(priors[name], likelihood.emulated.bounds.get(name))
        prior[name] = prior[name][(low < prior[name]) & (prior[name] < high)]
        if len(prior[name]) < 2:
            raise InputError(f"prior on {name}: hardly any of it lies inside the grid")
    typical = {name: np.median(prior[name]) for name in free}
    others = [variable for variable in model.free_RVs if variable.name not in free]
    centres = [pm.distributions.distribution.support_point(variable) for variable in others]
    for k, variable in enumerate(others):
        if transform := model.rvs_to_transforms[variable]:
            centres[k] = transform.forward(centres[k], *variable.owner.inputs)
    names = [variable.name for variable in others]
    return prior, typical | dict(zip(names, numpy_function([], centres)(), strict=True))
