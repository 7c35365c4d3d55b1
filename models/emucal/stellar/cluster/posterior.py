"""Sample a cluster's PyMC model: find its modes, warm up once, then draw under Step A's draws."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
import pymc as pm
from pytensor.compile import Mode

from emucal.calibration.likelihood import MEDIAN
from emucal.emulators.emulator import emulator_of
from emucal.errors import InputError
from emucal.priors import Prior
from emucal.sampling.cut import OUTER_ERROR
from emucal.sampling.density import Compiled, Density
from emucal.sampling.graphs import numpy_function
from emucal.sampling.laplace import LogDensity
from emucal.stellar.cluster.bounds import Walls
from emucal.stellar.cluster.chains import Move, Point, warm_up
from emucal.stellar.cluster.emulated import FIRST_ROUND
from emucal.stellar.cluster.likelihood import ClusterLikelihood
from emucal.stellar.cluster.members import Members
from emucal.stellar.cluster.model import build_model
from emucal.stellar.cluster.priors import limits_of
from emucal.stellar.cluster.search import find_peaks, scan
from emucal.stellar.priors import PARAMETERS

PRIOR_DRAWS = 2000
# Transitions discarded after each change of Step-A draw, and the fewest kept.
SETTLE, LEAST_KEPT = 3, 20
# The effect of a Step-A draw is measured at this many points of the posterior.
PROBES = 12
# The stars are described from about this many draws.
DESCRIBED = 100


class Sampled(NamedTuple):
    """Arrays are (chain, draw, ...)."""

    posterior: dict[str, np.ndarray]
    statistics: dict[str, np.ndarray]
    dims: dict[str, tuple[str, ...]]
    coords: dict[str, list[str | int]]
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
) -> Sampled:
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

    modes, options = np.array([*map(walls.hard, modes)]), {"tune": tune, "chains": chains}
    kernel, points = warm_up(given(MEDIAN), modes, root, walls, **options, rng=rng, advance=advance)
    sd = np.linalg.norm(kernel.root, axis=1)

    probes: list[Point] = []
    while likelihood.case == 3 and len(probes) < PROBES:
        points = [kernel(given(MEDIAN), point, rng).point for point in points]
        probes += points

    @cache
    def shift(draw: int) -> np.ndarray:
        """How far this Step-A draw moves the posterior's mean, to first order."""
        density = given(draw)
        pulls = [density(point.vector)[1] - point.gradient for point in probes]
        return kernel.root @ (sum(pulls, 0 * sd) / max(len(probes), 1) @ kernel.root)

    def spread(some: list[int]) -> float:
        return float(
            (np.std([*map(shift, some)], axis=0, ddof=len(some) > 1) / sd)[: len(main)].max(
                initial=0
            )
        )

    outer = [MEDIAN] * chains
    if likelihood.case == 3:
        # The same order every time, so that a series of clusters shares the work of each draw.
        order = np.random.default_rng(0).permutation(len(emulator_of(likelihood.fit))).tolist()
        wanted = max(FIRST_ROUND, (spread(order[:FIRST_ROUND]) / OUTER_ERROR) ** 2)
        each = max(min(math.ceil(wanted / chains), draws // LEAST_KEPT, len(order) // chains), 1)
        outer = np.resize(order, each * chains).tolist()
    blocks = np.array_split(np.arange(draws), len(outer) // chains)
    members, moves, shifts = Members(likelihood), [], []
    every = max(draws * chains // DESCRIBED, 4)
    for k, draw in enumerate(outer):
        density, chain, block = given(draw), k // len(blocks), blocks[k % len(blocks)]
        point = Point.at(density, points[chain].vector)
        shifts.append(shift(draw))
        for _ in range(SETTLE * (draw != MEDIAN)):
            point = kernel(density, point, rng).point
        for _ in block:
            moves.append(kernel(density, point, rng))
            points[chain] = point = moves[-1].point
            if len(moves) % every == 0:
                members.add(likelihood.parameters(median.constrain(walls.soft(point.vector))), draw)
            advance()
    sizes = [len(block) for block in blocks] * chains
    vectors = np.array([move.point.vector for move in moves])
    statistics = {name: [getattr(move, name) for move in moves] for name in Move._fields[1:]}
    statistics |= {"lp": [move.point.log_density for move in moves]}
    statistics |= {"step_a_draw": np.repeat(outer, sizes).tolist()}
    centred = (vectors - np.repeat(shifts, sizes, axis=0)).reshape(chains, draws, -1)
    places = median.unpack(np.arange(len(sd)))
    return Sampled(
        median.constrain(np.reshape([*map(walls.soft, vectors)], centred.shape)),
        {name: np.reshape(values, (chains, draws)) for name, values in statistics.items()},
        {name: tuple(dims) for name, dims in model.named_vars_to_dims.items()},
        {dim: list(labels) for dim, labels in model.coords.items()},
        prior,
        {name: centred[..., where] for name, where in places.items()},
        spread(outer) / len(outer) ** 0.5,
        members,
    )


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
        low, high = limits_of(priors[name], name, likelihood.emulated.bounds)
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
