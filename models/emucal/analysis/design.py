"""Where to run the simulator: a first design, and the next batch of runs."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.stats import qmc

from emucal.analysis.box import Bounds, Box, check_count, sobol_points
from emucal.analysis.effort import some_draws
from emucal.calibration.problem import Problem, problem_of
from emucal.calibration.response import inputs_at
from emucal.emulators.columns import locate
from emucal.emulators.emulator import emulator_of
from emucal.emulators.fit import seed_of
from emucal.emulators.interface import ConditionedEmulator
from emucal.emulators.latent import column_scales, standardise
from emucal.errors import InputError
from emucal.storage import Result, load

MAX_FIRST, MAX_NEXT = 1_000_000, 500
# Larger Latin hypercubes are not rearranged: it would take long, and gain little.
OPTIMISED = 1000
REFERENCES, CANDIDATES = 512, 1024
# The criterion is averaged over Step-A draws, with about this many GPs among them.
PROCESSES = 8


def first_design(
    bounds: Bounds,
    count: int,
    *,
    log: Sequence[str] = (),
    method: Literal["latin", "sobol", "halton"] = "latin",
    random_seed: int | None = None,
) -> pd.DataFrame:
    """A space-filling design, one row a run. About ten runs for each input make a good start.

    Parameters
    ----------
    bounds : mapping from input to (lower, upper)
    log : sequence of str
        Inputs to spread evenly in their logarithm.
    method : {"latin", "sobol", "halton"}
        A Latin hypercube of low discrepancy, or a scrambled sequence. With the same seed, a longer
        sequence begins with the shorter one.
    """
    log = (log,) if isinstance(log, str) else tuple(log)
    for name in log:
        if name not in bounds:
            raise InputError(f"cannot take the log of {name!r}: no such input")
    check_count("count", count, 1, MAX_FIRST)
    box, seed = Box.of(bounds, log), seed_of(random_seed)
    inputs, rng = len(box.free), np.random.default_rng(seed)
    if method == "latin":
        optimization = "random-cd" if count <= OPTIMISED else None
        unit = qmc.LatinHypercube(inputs, optimization=optimization, rng=rng).random(count)
    elif method == "sobol":
        unit = sobol_points(count, inputs, rng)
    elif method == "halton":
        unit = qmc.Halton(inputs, rng=rng).random(count)
    else:
        raise InputError(f"no design {method!r}; expected latin, sobol or halton")
    design = pd.DataFrame(box.points(unit), columns=list(box.names))
    design.attrs = {"seed": seed, "log": log}
    return design


class Target(NamedTuple):
    """Where the emulator's variance matters: a sum over inputs and outputs, with weights."""

    x: np.ndarray  # (R, d)
    weights: np.ndarray  # (S, p) for each experiment
    experiment: np.ndarray  # (R,)


def next_runs(
    result: Result, count: int, *, bounds: Bounds | None = None, random_seed: int | None = None
) -> pd.DataFrame:
    """The runs that most reduce the emulator's variance where it matters, the best first.

    Parameters
    ----------
    result : DataTree or path
        A fitted emulator: its variance is cut over the whole box. A calibration or a history
        match: it is cut for the observed outputs at the observations' settings, over the
        posterior or the region not ruled out.
    bounds : mapping from input to (lower, upper), optional
        Where the simulator may be run, in place of the range of the runs so far.

    Returns
    -------
    DataFrame
        One row a run. ``attrs["variance_left"]`` is the expected share of that variance after
        each, if the hyperparameters stay as they are.
    """
    check_count("count", count, 1, MAX_NEXT)
    result, seed = load(result), seed_of(random_seed)
    if (stage := result.attrs["stage"]) not in ("emulator", "calibration", "history_match"):
        raise InputError(f"expected an emulator, a calibration or a history match, got {stage}")
    rng, emulator = np.random.default_rng(seed), emulator_of(result)
    box = Box.around(emulator, bounds)
    target = target_of(result, box, rng)
    unit = sobol_points(CANDIDATES, len(box.free), rng)
    if stage == "emulator":
        # The best runs often lie on the box's faces, or near them.
        unit = 1.02 * unit - 0.01
    else:
        # Runs around the target, at every distance, pin down its slopes as well as its level.
        near = box.unit(target.x)[rng.integers(REFERENCES, size=CANDIDATES)]
        unit = near + (unit - near) * np.minimum(10 ** rng.uniform(-2, 0.5, (CANDIDATES, 1)), 1.0)
    candidates = np.unique(box.points(unit), axis=0)
    indices = some_draws(emulator, PROCESSES / len(emulator.median.reducible))
    chosen, left = choose_runs(list(map(emulator.draw, indices)), target, candidates, count)
    design = pd.DataFrame(candidates[chosen], columns=list(box.names))
    design.attrs = {"seed": seed, "log": emulator.log, "variance_left": left}
    return design


def target_of(result: xr.DataTree, box: Box, rng: np.random.Generator) -> Target:
    """Outputs count in units of their noise if they are observed, and else of their spread."""
    emulator = emulator_of(result)
    outputs = emulator.runs.outputs
    if result.attrs["stage"] == "emulator":
        spread = column_scales(emulator.scaling.outputs(emulator.runs.y), outputs)
        weights = standardise(np.ones((1, len(outputs))), spread) ** 2
        return Target(box.fill(REFERENCES, rng), weights, np.zeros(REFERENCES, dtype=int))
    problem = problem_of(result)
    data, sites, values = problem.observations, problem.sites, _plausible(result, problem, rng)
    positions = None if data.position is None else data.position[None]
    if outputs.coordinate in values:
        positions = np.repeat(values[outputs.coordinate][:64, None], len(data), axis=1)
    columns = np.atleast_2d(locate(outputs, data.output, positions).left)
    weights = np.zeros((len(sites.settings), len(outputs)))
    precision = np.broadcast_to(_noise_sd(result, problem, values) ** -2.0, columns.shape)
    np.add.at(weights, (sites.point[problem.site_of], columns), precision)
    experiment = np.resize(rng.permutation(len(weights)), REFERENCES)
    return Target(inputs_at(sites, values)[np.arange(REFERENCES), experiment], weights, experiment)


def _noise_sd(result: xr.DataTree, problem: Problem, values: dict[str, np.ndarray]) -> np.ndarray:
    """Each observation's noise, given or inferred, on the scale on which it is emulated."""
    data, stored = problem.observations, result["observations"]
    sd = stored["total_sd"].values if "total_sd" in stored else data.sd
    if problem.noise_covariance is not None:
        sd = np.sqrt(problem.noise_covariance.diagonal())
    for name, unit in problem.noise_levels:
        sd = np.where(unit > 0, unit * np.median(values[name]), sd)
    if np.isnan(sd).any():
        # Counts and the like have no sd of their own, but their replicates do.
        replicated = result["posterior_predictive/value"].std(["chain", "draw"]).values
        sd = np.where(np.isnan(sd), np.maximum(replicated, 1e-3 * replicated.max()), sd)
    logged = np.isin(data.output, problem.emulator.log)
    return sd / np.where(logged, np.hypot(data.value, sd), 1.0)


def _plausible(
    result: xr.DataTree, problem: Problem, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Values (REFERENCES,) of each unknown, from the posterior or the region."""
    if "region" in result.children:
        x = result["region"]["x"]
        values = dict(zip(x["input"].values.tolist(), x.values.T, strict=True))
    else:
        draws = [result["posterior"][name].values.ravel() for name in problem.free]
        values = problem.named(np.column_stack(draws))
    count = len(next(iter(values.values())))
    if not count:
        raise InputError("the history match ruled out every input, so there is nowhere to aim")
    rows = np.resize(rng.permutation(count), REFERENCES)
    return {name: column[rows] for name, column in values.items()}


def choose_runs(
    draws: Sequence[ConditionedEmulator], target: Target, candidates: np.ndarray, count: int
) -> tuple[list[int], list[float]]:
    """Add in turn the candidate that leaves the least variance (Cohn 1996).

    Returns
    -------
    The candidates' numbers, and the share of the target's variance that is left after each.
    """
    between, within, before = [], [], 0.0
    for draw in draws:
        here, there = draw.state(target.x), draw.state(candidates, noise=True)
        before += np.vdot(draw.variance(here), target.weights[target.experiment])
        for block, across, among in zip(
            draw.reducible,
            draw.correlations(here, there),
            draw.correlations(there, there),
            strict=False,
        ):
            variance = draw.variance_within(here, block) * target.weights[target.experiment]
            between.append(across * np.sqrt(variance.sum(axis=1))[:, None])
            within.append(among)
    if not before > 0:
        raise InputError("the observed outputs never vary, so more runs would not help")
    cross, own = np.array(between), np.array([matrix.diagonal() for matrix in within])
    factors = np.zeros((len(cross), count, len(candidates)))
    chosen: list[int] = []
    gained = []
    for step in range(count):
        # Where a candidate's variance is down to rounding error, it has nothing more to tell.
        inverse = 1 / np.where(own > 1e-6, own, np.inf)
        gains = (np.einsum("grc,grc->gc", cross, cross) * inverse).sum(axis=0)
        gains[chosen] = -1.0
        best = int(gains.argmax())
        for k, matrix in enumerate(within):
            root = np.sqrt(inverse[k, best])
            factors[k, step] = root * (matrix[best] - factors[k, :step, best] @ factors[k, :step])
            cross[k] -= np.outer(root * cross[k, :, best], factors[k, step])
        own -= factors[:, step] ** 2
        chosen.append(best)
        gained.append(gains[best])
    return chosen, np.maximum(1 - np.cumsum(gained) / before, 0.0).tolist()
