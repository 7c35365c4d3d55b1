"""Predict the real system from a calibration: the simulator, the discrepancy and the noise."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from emucal.calibration.calibrate import likelihood_of
from emucal.calibration.likelihood import Likelihood, Values
from emucal.calibration.problem import Problem
from emucal.calibration.response import Response
from emucal.calibration.sites import Sites
from emucal.emulators.predict import outputs_at, summarise
from emucal.errors import InputError
from emucal.scores import Mixture
from emucal.storage import Result, load
from emucal.tables import read_inputs

PARTS = ("simulator", "discrepancy", "system", "observation")
MAX_SITES = 1_000_000
# New sites are taken so many settings and sites at a time.
SETTINGS, SITES = 100, 2000


def predict_system(
    result: Result,
    controls: Any = None,
    *,
    at: Sequence[float] | None = None,
    level: float = 0.95,
    draws: int = 200,
) -> xr.Dataset:
    """Predict what would be observed at new settings of the controllable inputs.

    Parameters
    ----------
    result : DataTree or path
        From :func:`emucal.calibrate`.
    controls : table or path, optional
        By default the settings that were observed.
    at : sequence of float, optional
        For curves, the positions; by default the runs' grid.
    draws : int
        How many posterior draws to mix.

    Returns
    -------
    Dataset
        ``mean``, ``sd``, ``lower`` and ``upper`` for each ``part``: the calibrated ``simulator``,
        the ``discrepancy``, their sum the ``system``, and an ``observation`` with its noise.
    """
    result = load(result, stage="calibration")
    likelihood = likelihood_of(result)
    problem, seen = likelihood.problem, likelihood.problem.sites
    runs, settings = problem.emulator.runs, seen.settings
    if controls is not None:
        if not seen.controls:
            raise InputError("this calibration has no controllable inputs to set")
        settings = read_inputs(controls, replace(runs, inputs=seen.controls))
    outputs = outputs_at(runs.outputs, at)[0]
    if len(settings) * len(outputs) > MAX_SITES or draws < 1 or not 0 < level < 1:
        raise InputError(f"expected at most {MAX_SITES:,} values, draws >= 1 and 0 < level < 1")
    rows = np.column_stack([result["posterior"][name].values.ravel() for name in problem.free])
    some = np.unique(np.linspace(0, len(rows) - 1, draws).astype(int))
    chosen = list(
        zip(rows[some], result["sample_stats/step_a_draw"].values.flat[some], strict=True)
    )
    found = np.empty((4, len(PARTS), len(settings), len(outputs)))
    step = int(np.clip(SITES // len(outputs), 1, SETTINGS))
    for start in range(0, len(settings), step):
        part = settings[start : start + step]
        new = replace(
            seen,
            settings=part,
            point=np.repeat(np.arange(len(part)), len(outputs)),
            output=np.tile(outputs.name, len(part)),
            position=None if outputs.position is None else np.tile(outputs.position, len(part)),
        )
        moments = np.array(
            [_given(likelihood, problem.named(row[None]), int(index), new) for row, index in chosen]
        )
        summary = summarise(Mixture(moments[:, 0], moments[:, 1]), np.zeros(1, bool), level)
        found[:, :, start : start + step] = np.reshape(summary, (4, len(PARTS), len(part), -1))
    labelled = outputs.label(found, ("statistic", "part", "row"))
    labelled.coords.update(
        {"statistic": ["mean", "sd", "lower", "upper"], "part": list(PARTS)}
        | {"row": np.arange(len(settings))}
    )
    return labelled.to_dataset("statistic").assign_attrs(level=level)


def _given(likelihood: Likelihood, values: Values, index: int, new: Sites) -> np.ndarray:
    """Means and variances (2, parts, U') at one posterior draw, given the observations.

    What the likelihood integrated out, the emulator's error and delta, is conditioned here.
    """
    there = Response(likelihood.draw(index), new, values)
    prior = np.zeros((2, len(new)))
    if likelihood.integrates:
        prior[0] = there.variance[0]
    if likelihood.problem.discrepancy:
        prior[1] = likelihood.discrepancy_sd(values, new)[0] ** 2
    cross, gains, shifts = _conditioning(likelihood, values, index, there)
    simulator = likelihood.simulator(there, index)[0] + shifts[0]
    system = prior.sum(axis=0) - np.vecdot(gains.sum(axis=0), cross.sum(axis=0))
    scatter = _noise_at(likelihood.problem, likelihood.noise_variance(values)[0], new)
    means = [simulator, shifts[1], simulator + shifts[1], simulator + shifts[1]]
    variances = [*(prior - np.vecdot(gains, cross)), system, system + scatter]
    return np.array([means, np.maximum(variances, 0.0)])


def _conditioning(
    likelihood: Likelihood, values: Values, index: int, there: Response
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What the observations say of the emulator's error and of delta at new sites.

    Returns
    -------
    cross, gains : (2, U', r) arrays
        Their products along the last axis are the covariance that is explained.
    shifts : (2, U') array
    """
    seen, noise = likelihood.problem.sites, likelihood.pooled(values)
    normal, here = likelihood.at_sites(values, index, noise), Response(there.draw, seen, values)
    residual = (noise.value - normal.mean)[0]
    if likelihood.dense:
        cross = np.zeros((2, len(there.sites), len(seen)))
        if likelihood.integrates:
            cross[0] = there.covariance(here)[0]
        if likelihood.problem.discrepancy:
            cross[1] = likelihood.discrepancy(values, there.sites, seen)[0]
        gains = normal.solve(cross.mT).mT
        return cross, gains, gains @ residual
    # Long curves: only the few directions of the emulator's error are conditioned on.
    left, right = np.zeros((1, len(there.sites), 0)), np.zeros((1, len(seen), 0))
    if likelihood.integrates:
        left, right = there.covariance_factors(here)
    cross, solved = np.concatenate([left, 0 * left]), normal.solve(right)[0]
    return cross, cross @ (right[0].T @ solved), cross @ (residual @ solved)


def _noise_at(problem: Problem, variance: np.ndarray, new: Sites) -> np.ndarray:
    """A new observation's noise variance: the mean in its series, or the same share of spread."""
    if problem.noise_covariance is not None:
        variance = problem.noise_covariance.diagonal()
    series = problem.sites.series_name[problem.site_of]
    found = new.spread**2 * (variance / problem.sites.spread[problem.site_of] ** 2).mean()
    for name in set(series.tolist()):
        found[new.series_name == name] = variance[series == name].mean()
    return found
