"""Sample a cluster's PyMC model: find its modes, warm up once, then draw under Step A's draws."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.compile import Mode

from emucal.calibration.likelihood import MEDIAN
from emucal.errors import InputError
from emucal.priors import Prior
from emucal.sampling.density import Compiled, Density
from emucal.sampling.graphs import numpy_function
from emucal.sampling.laplace import LogDensity
from emucal.stellar.cluster.bounds import Walls
from emucal.stellar.cluster.chains import Move, Point, warm_up
from emucal.stellar.cluster.likelihood import ClusterLikelihood
from emucal.stellar.cluster.members import Members
from emucal.stellar.cluster.model import build_model
from emucal.stellar.cluster.outer import PROBES, OuterDraws
from emucal.stellar.cluster.scan import scan
from emucal.stellar.cluster.search import find_peaks
from emucal.stellar.priors import PARAMETERS, support

PRIOR_DRAWS = 2000
# Transitions discarded after each change of Step-A draw, and the fewest kept.
SETTLE, LEAST_KEPT = 3, 20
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
    transition, points = warm_up(
        given(MEDIAN), modes, root, walls, tune=tune, chains=chains, rng=rng, advance=advance
    )

    probes: list[Point] = []
    while likelihood.case == 3 and len(probes) < PROBES:
        points = [transition(given(MEDIAN), point, rng).point for point in points]
        probes += points
    outer = OuterDraws(given, probes, transition.root, len(main))
    if likelihood.case == 3:
        available = len(likelihood.emulated.emulator)
        chosen = outer.choose(available, chains=chains, most=draws // LEAST_KEPT)
    else:
        chosen = np.full((chains, 1), MEDIAN)

    # Each chain passes through its own Step-A draws, and stays equally long with each.
    lengths = [len(block) for block in np.array_split(np.arange(draws), chosen.shape[1])]
    members, moves, shifts = Members(likelihood), list[Move](), []
    every = max(draws * chains // DESCRIBED, 4)
    for point, own in zip(points, chosen.tolist(), strict=True):
        for draw, length in zip(own, lengths, strict=True):
            density = given(draw)
            point = Point.at(density, point.vector)
            shifts += [outer.shift(draw)] * length
            for _ in range(0 if draw == MEDIAN else SETTLE):
                point = transition(density, point, rng).point
            for _ in range(length):
                moves.append(transition(density, point, rng))
                point = moves[-1].point
                if len(moves) % every == 0:
                    values = median.constrain(walls.soft(point.vector))
                    members.add(likelihood.parameters(values), draw)
                advance()

    vectors = np.reshape([move.point.vector for move in moves], (chains, draws, -1))
    centred = vectors - np.reshape(shifts, vectors.shape)
    places = median.unpack(np.arange(vectors.shape[2]))
    return ClusterDraws(
        posterior=_labelled(median.constrain(np.apply_along_axis(walls.soft, 2, vectors)), model),
        statistics=_labelled(_statistics(moves, np.repeat(chosen, lengths, axis=1)), model),
        prior=prior,
        within={name: centred[..., where] for name, where in places.items()},
        outer_error=outer.spread(chosen.ravel().tolist()) / chosen.size**0.5,
        members=members,
    )


def _statistics(moves: list[Move], step_a_draw: np.ndarray) -> dict[str, np.ndarray]:
    found: dict[str, list[float]] = {
        "acceptance_rate": [move.acceptance_rate for move in moves],
        "diverging": [move.diverging for move in moves],
        "n_steps": [move.n_steps for move in moves],
        "lp": [move.point.log_density for move in moves],
    }
    shaped = {name: np.reshape(values, step_a_draw.shape) for name, values in found.items()}
    return shaped | {"step_a_draw": step_a_draw}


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
