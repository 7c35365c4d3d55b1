"""Predict the real system from a calibration: the simulator, the discrepancy and the noise."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from emucal.calibration.amend import flat_draws
from emucal.calibration.calibrate import likelihood_of
from emucal.calibration.likelihood import Likelihood, Values
from emucal.calibration.options import Case
from emucal.calibration.problem import Problem, problem_of
from emucal.calibration.response import Response
from emucal.calibration.sites import Sites
from emucal.emulators.predict import outputs_at, summarise
from emucal.errors import InputError
from emucal.scores import Mixture
from emucal.storage import Result, load, settings_of
from emucal.tables import read_inputs

PARTS = ("simulator", "discrepancy", "system", "observation")
MAX_SITES = 1_000_000
# New sites are taken so many settings and sites at a time.
SETTINGS, SITES = 100, 2000
# The noise that counts as none, as a share of the runs' spread.
EXACT = 1e-4
# Observations that are not normal are simulated this many times at each posterior draw.
REPEATS = 10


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
        By default the settings that were observed. Where inputs vary by group, those are predicted
        for their own groups, and new settings for a new group from the population.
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
    problem = problem_of(result)
    runs, seen = problem.emulator.runs, problem.sites
    settings, group_of = seen.settings, seen.group_of
    if controls is not None:
        settings = read_controls(problem, controls)
        group_of = np.full(len(settings), len(problem.groups))
    outputs = outputs_at(runs.outputs, at)[0]
    if len(settings) * len(outputs) > MAX_SITES or draws < 1 or not 0 < level < 1:
        raise InputError(f"expected at most {MAX_SITES:,} values, draws >= 1 and 0 < level < 1")
    rng = np.random.default_rng(settings_of(result)["seed"])
    chosen = _posterior_draws(result, problem, draws, rng)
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
            group_of=group_of[start : start + step],
        )
        moments = np.array([_given(*own, new) for own in chosen])
        if problem.choices.noise == "normal":
            moments[:, 1, -1] += [
                _noise_at(problem, problem.noise_variance(own[1])[0], new) for own in chosen
            ]
        summary = np.reshape(
            summarise(Mixture(moments[:, 0], moments[:, 1]), np.zeros(1, bool), level),
            (4, len(PARTS), -1),
        )
        if problem.choices.noise != "normal":
            summary[:, -1] = _observation(
                problem, [own[1] for own in chosen], moments[:, :, -1], new, level, rng
            )
        found[:, :, start : start + step] = np.reshape(summary, (4, len(PARTS), len(part), -1))
    labelled = outputs.label(found, ("statistic", "part", "row"))
    labelled.coords.update(
        {"statistic": ["mean", "sd", "lower", "upper"], "part": list(PARTS)}
        | {"row": np.arange(len(settings))}
    )
    if problem.groups and controls is None:
        labelled.coords[problem.choices.group] = "row", np.array(problem.groups)[group_of]
    return labelled.to_dataset("statistic").assign_attrs(level=level)


def read_controls(problem: Problem, controls: Any) -> np.ndarray:
    """New settings (m, c) of a calibration's controllable inputs."""
    if not problem.sites.controls:
        raise InputError("this calibration has no controllable inputs to set")
    return read_inputs(controls, replace(problem.emulator.runs, inputs=problem.sites.controls))


def _posterior_draws(
    result: xr.DataTree, problem: Problem, count: int, rng: np.random.Generator
) -> list[tuple[Likelihood, Values, int]]:
    """For some draws: the normal likelihood to condition on, the parameters, and Step A's draw.

    An input that varies by group is (1, G + 1), with a new group from the population last.
    """
    posterior, outer = flat_draws(result, "posterior"), result["sample_stats/step_a_draw"].values
    recorded = np.arange(outer.size) if problem.integrable else result["emulated/sample"].values
    some = np.unique(np.linspace(0, len(recorded) - 1, count).astype(int))
    if problem.integrable:
        likelihoods = [likelihood_of(result)] * len(some)
    else:
        # The sampler drew the system at the observations, which is as good as measuring it exactly.
        exact = problem.as_normal(EXACT * problem.sites.spread[problem.site_of])
        case: Case = 1 if settings_of(result)["case"] == 1 else 3
        likelihoods = [
            Likelihood(exact.with_data(own), case) for own in result["emulated/system"].values[some]
        ]
    found: list[tuple[Likelihood, Values, int]] = []
    for likelihood, draw in zip(likelihoods, recorded[some].tolist(), strict=True):
        values = problem.named(np.array([[posterior[name][draw] for name in problem.free]]))
        for name in problem.choices.vary:
            another = rng.normal(values[f"{name}_mean"], values[f"{name}_sd"])
            values[name] = np.append(posterior[name][draw], another)[None]
        found.append((likelihood, values, int(outer.flat[draw])))
    return found


def _by_setting(values: Values, problem: Problem, sites: Sites) -> Values:
    return {**values, **{name: values[name][:, sites.group_of] for name in problem.choices.vary}}


def _observation(
    problem: Problem,
    values: list[Values],
    system: np.ndarray,
    new: Sites,
    level: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """The summary (4, U') of simulated observations, from the system's moments (S, 2, U')."""
    if str(problem.choices.noise).startswith("own "):
        return np.full((4, len(new)), np.nan)
    import pytensor.tensor as pt

    from emucal.calibration.model import noise_around
    from emucal.sampling.forward import random_function

    mean = rng.normal(system[:, 0], np.sqrt(system[:, 1]), (REPEATS, *system[:, 0].shape))
    sd = np.sqrt([_noise_at(problem, problem.noise_variance(own)[0], new) for own in values])
    parameters = {
        name: pt.as_tensor(np.array([own[name] for own in values])) for name in problem.priors
    }
    noisy = noise_around(problem, pt.as_tensor(mean), pt.as_tensor(sd), parameters)
    drawn = random_function([], [noisy])(rng)[0].reshape(-1, len(new))
    limits = np.quantile(drawn, [(1 - level) / 2, (1 + level) / 2], axis=0, method="nearest")
    return np.array([drawn.mean(axis=0), drawn.std(axis=0), *limits])


def _given(likelihood: Likelihood, values: Values, index: int, new: Sites) -> np.ndarray:
    """Means and variances (2, parts, U') at one posterior draw, given the observations.

    What the likelihood integrated out, the emulator's error and delta, is conditioned here. An
    observation does not have its noise yet.
    """
    problem = likelihood.problem
    there = Response(likelihood.draw(index), new, _by_setting(values, problem, new))
    prior = np.zeros((2, len(new)))
    if likelihood.integrates:
        prior[0] = there.variance[0]
    if likelihood.problem.discrepancy:
        prior[1] = likelihood.discrepancy_sd(values, new)[0] ** 2
    cross, gains, shifts = _conditioning(
        likelihood, _by_setting(values, problem, problem.sites), index, there
    )
    simulator = likelihood.simulator(there, index)[0] + shifts[0]
    system = prior.sum(axis=0) - np.vecdot(gains.sum(axis=0), cross.sum(axis=0))
    means = [simulator, shifts[1], simulator + shifts[1], simulator + shifts[1]]
    scatter = 0.0
    if problem.choices.realisation and likelihood.integrates:
        run = Response(there.draw, new, _by_setting(values, problem, new), noise=True)
        scatter = np.maximum(run.variance[0] - prior[0], 0.0)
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
