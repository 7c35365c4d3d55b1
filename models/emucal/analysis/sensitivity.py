"""Sobol indices of the simulator, from functions drawn from its emulator."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import stdtrit

from emucal.analysis.box import Bounds, Box, check_count, sobol_points
from emucal.analysis.effort import MAX_SAMPLES, affordable, held_per_point, pieces, some_draws
from emucal.emulators.emulator import Emulator, emulator_of
from emucal.emulators.fit import seed_of
from emucal.errors import InputError
from emucal.findings import warn_of
from emucal.storage import Result, load, new_result
from emucal.tables.data import Outputs

# Functions on the same points differ by the emulator's doubt alone, and the sets of points by
# Monte Carlo error as well: that is how the two are told apart.
SETS, FUNCTIONS = 8, 3
ANCHORS = 256
# Fewer points for the drawn functions may add this much scatter to an index; tables show 0.001.
TOLERANCE = 5e-4


def sobol(
    fit: Result,
    *,
    bounds: Bounds | None = None,
    samples: int | None = None,
    level: float = 0.95,
    random_seed: int | None = None,
) -> xr.DataTree:
    """The share of each output's variance that each input explains, alone and with others.

    Inputs are independent and uniform, in their logarithm if they are emulated on a log scale.

    Parameters
    ----------
    fit : DataTree or path
        From :func:`emucal.emulate`.
    bounds : mapping from input to (lower, upper), optional
        In place of the range of the runs. Equal bounds hold an input fixed.
    samples : int, optional
        Points in each of eight quasi-random sets, best a power of two. By default from 128 to
        4,096, the more the cheaper the emulator is.
    level : float
        The probability of the intervals, which hold the emulator's and the Monte Carlo error.

    Returns
    -------
    DataTree
        ``indices`` has ``first`` and ``total`` over ``input`` and ``output``, each with ``_lower``,
        ``_upper``, ``_emulator_sd`` and ``_monte_carlo_sd``. For curves they are shares of the
        variance summed over the grid, and ``along`` has them at each position. Where an output
        does not vary they are NaN.
    """
    if (stage := (fit := load(fit)).attrs["stage"]) != "emulator":
        raise InputError(
            "sobol takes an emulator and varies its inputs uniformly, so it would ignore this "
            f"{stage}; give it the emulator, with bounds to narrow the inputs"
        )
    emulator = emulator_of(fit)
    box, seed = Box.around(emulator, bounds), seed_of(random_seed)
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, got {level}")
    if samples is None:
        most = affordable(emulator, SETS * FUNCTIONS * (len(box.free) + 2))
        samples = 2 ** int(np.clip(np.log2(most), 7, 12))
    check_count("samples", samples, 16, MAX_SAMPLES)
    parts, variance = _replicates(emulator, box, samples, np.random.default_rng(seed))
    outputs, inputs = emulator.runs.outputs, [box.names[k] for k in box.free]
    groups = {}
    if outputs.coordinate is not None:
        groups["along"] = _summarise(parts, variance, outputs, level)
        starts = [columns[0] for columns in outputs.columns.values()]
        parts, variance = (np.add.reduceat(a, starts, axis=-1) for a in (parts, variance))
        outputs = Outputs(np.array(outputs.names))
    groups["indices"] = _summarise(parts, variance, outputs, level)
    findings = box.judge(emulator)
    warn_of(findings)
    return new_result(
        "sensitivity",
        {name: group.assign_coords(input=inputs) for name, group in groups.items()},
        bounds=box.bounds,
        samples=samples,
        level=level,
        seed=seed,
        findings=findings,
    )


def _replicates(
    emulator: Emulator, box: Box, samples: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Partial variances (SETS, FUNCTIONS + 2, 2, inputs, p), and the variances they are parts of.

    After the drawn functions comes the emulator's mean, on their points and then on the whole set.
    Both are left at zero if those points are the whole set.
    """
    inputs, width = len(box.free), len(emulator.runs.outputs)
    indices = rng.permutation(np.array(some_draws(emulator, SETS * FUNCTIONS), dtype=object))
    drawn_points = _drawn_points(emulator, box, samples)

    def mean(x: np.ndarray) -> np.ndarray:
        return emulator.median.mean(emulator.median.state(x))

    found = np.zeros((SETS, FUNCTIONS + 2, 2 * inputs + 1, width))
    for group in range(SETS):
        unit, anchors = sobol_points(samples, 2 * inputs, rng), box.fill(ANCHORS, rng)
        start = unit[:drawn_points]
        for k in range(FUNCTIONS):
            draw = emulator.draw(indices[(group * FUNCTIONS + k) % len(indices)])
            found[group, k] = _variances(emulator, box, draw.function(anchors, rng), start)
        if len(start) < samples:
            found[group, FUNCTIONS:] = [_variances(emulator, box, mean, u) for u in (start, unit)]
    return found[:, :, 1:].reshape(SETS, -1, 2, inputs, width), found[:, :, None, :1]


def _drawn_points(emulator: Emulator, box: Box, samples: int) -> int:
    """How many points of a set a drawn function needs, if the far cheaper mean takes them all.

    The two differ by the emulator's error. On n points, that scatters an index by up to about
    2 / sqrt(n) times the error's share of the output's sd.
    """
    median = emulator.median
    state = median.state(box.fill(ANCHORS, np.random.default_rng(0)))
    error, spread = median.variance(state).mean(axis=0), median.mean(state).var(axis=0)
    needed = 4 * np.max(error / np.where(spread > 0, spread, np.inf)) / TOLERANCE**2
    points = 2 ** math.ceil(math.log2(max(needed, samples / 32, 128)))
    return min(points, samples)


def _variances(
    emulator: Emulator, box: Box, function: Callable[[np.ndarray], np.ndarray], unit: np.ndarray
) -> np.ndarray:
    """The variance, then each input's first-order and total part (Saltelli et al. 2010)."""
    inputs, width = len(box.free), len(emulator.runs.outputs)

    def outputs(points: np.ndarray) -> np.ndarray:
        return emulator.scaling.restore(function(box.points(points)))

    total, centre = np.zeros((2 * inputs + 2, width)), None
    for piece in pieces(
        unit, width + held_per_point(emulator) + ANCHORS * len(emulator.median.reducible)
    ):
        a, b = np.hsplit(piece, 2)
        both = np.array([outputs(a), outputs(b)])
        centre = both.mean(axis=(0, 1)) if centre is None else centre
        both -= centre
        total[:2] += both.sum(axis=(0, 1)) / 2, (both**2).sum(axis=(0, 1)) / 2
        for k in range(inputs):
            change = outputs(np.where(np.arange(inputs) == k, b, a)) - centre - both[0]
            total[2 + k] += (both[1] * change).sum(axis=0)
            total[2 + inputs + k] += (change**2).sum(axis=0) / 2
    total /= len(unit)
    total[1] -= total[0] ** 2
    return total[1:] * (total[1] > (1e-12 * np.asarray(centre)) ** 2)


def _summarise(
    parts: np.ndarray, variance: np.ndarray, outputs: Outputs, level: float
) -> xr.Dataset:
    shares = parts / np.where(variance > 0, variance, np.nan)
    # The mean is a control variate: the rest of the set would move a drawn function as it does.
    on_start, on_whole = shares[:, FUNCTIONS], shares[:, FUNCTIONS + 1]
    shares = shares[:, :FUNCTIONS] + np.nan_to_num(on_whole - on_start)[:, None]
    within = shares.var(axis=1, ddof=1).mean(axis=0)
    between = shares.mean(axis=1).var(axis=0, ddof=1) / SETS
    mean, tail = shares.mean(axis=(0, 1)), (1 + level) / 2
    reach = np.sqrt(
        stdtrit(SETS * (FUNCTIONS - 1), tail) ** 2 * within + stdtrit(SETS - 1, tail) ** 2 * between
    )
    statistics = {
        "": mean.clip(0, 1),
        "_lower": (mean - reach).clip(0, 1),
        "_upper": (mean + reach).clip(0, 1),
        "_emulator_sd": np.sqrt(within),
        "_monte_carlo_sd": np.sqrt(between),
    }
    return xr.Dataset(
        {
            kind + suffix: outputs.label(values[k], ("input",))
            for k, kind in enumerate(("first", "total"))
            for suffix, values in statistics.items()
        }
    )


def sobol_table(result: xr.DataTree) -> pd.DataFrame:
    """The indices and their intervals, by output and input."""
    table = result["indices"].to_dataset().to_dataframe(["output", "input"])
    return table.filter(regex="(?<!_sd)$").round(3)
