"""Step B from start to finish: an emulator and observations in, inference data out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from emucal.calibration.checks import check_fit, judge_fit, judge_information, judge_range
from emucal.calibration.compare import side_by_side
from emucal.calibration.experiments import read_experiments
from emucal.calibration.likelihood import Case, Likelihood
from emucal.calibration.problem import Problem, pose, problem_of
from emucal.emulators.emulator import emulator_of
from emucal.emulators.fit import seed_of
from emucal.errors import InputError
from emucal.findings import findings_of, warn_of
from emucal.gp.threads import threads_for
from emucal.progress import progress
from emucal.storage import Result, load, new_result, settings_of
from emucal.tables import read_covariance

CASES: dict[Case, str] = {
    1: "the emulator's mean, as if exact",
    2: "the emulator's error, at median hyperparameters",
    3: "the emulator's error and its hyperparameters, cut",
    "strict": "whole emulator functions, cut",
    "joint": "full Bayes, with feedback",
}
CHECKED_DRAWS = 100


def calibrate(
    fit: Result,
    observations: Any,
    *,
    priors: Mapping[str, Any] | None = None,
    case: Case = 3,
    noise_sd: float | Mapping[str, float] | None = None,
    noise_covariance: Any = None,
    discrepancy: bool = False,
    power: float | None = None,
    draws: int = 1000,
    chains: int = 4,
    random_seed: int | None = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Infer the inputs that the observations leave out (Step B).

    Parameters
    ----------
    fit : DataTree or path
        From :func:`emucal.emulate`.
    observations : table or path, or a list of them
        See :func:`emucal.read_observations`. Several tables are experiments that share the
        parameters; each has its own unknown noise.
    priors : dict, optional
        By name: PyMC distributions, their text, or fixed numbers. Inputs are otherwise uniform
        over the runs' range.
    case : {1, 2, 3, "strict", "joint"}
        How much of the emulator's uncertainty to carry; see ``CASES``.
    noise_sd : float or dict, optional
        For values that have no ``_sd`` column. Noise that is not given is inferred.
    noise_covariance : (N, N) array or path, optional
        Between all observed values, row by row, in place of sds.
    discrepancy : bool
        Add a GP for the difference between the simulator and the real system.
    power : float, optional
        An exponent in (0, 1] on the likelihood, which widens the posterior.
    draws, chains, random_seed, progressbar
        As in ``pymc.sample``.

    Returns
    -------
    DataTree
        ``posterior`` has one variable for each unknown. The emulator is carried along.
    """
    problem = read_problem(fit, observations, priors, noise_sd, noise_covariance, discrepancy)
    return solve_cases(problem, [case], draws, chains, random_seed, progressbar, power)


def read_problem(
    fit: Result,
    observations: Any,
    priors: Mapping[str, Any] | None = None,
    noise_sd: float | Mapping[str, float] | None = None,
    noise_covariance: Any = None,
    discrepancy: bool = False,
) -> Problem:
    emulator = emulator_of(fit)
    seen, experiment = read_experiments(observations, emulator.runs, noise_sd)
    full = None if noise_covariance is None else read_covariance(noise_covariance, len(seen))
    return pose(emulator, seen, experiment, priors or {}, full, discrepancy)


def as_case(case: Any) -> Case:
    for known in CASES:
        if str(case).lower() == str(known):
            return known
    raise InputError(f"no case {case!r}; expected one of {', '.join(map(str, CASES))}")


def solve_cases(
    problem: Problem,
    cases: Sequence[Case],
    draws: int,
    chains: int,
    random_seed: int | None,
    progressbar: bool,
    power: float | None = None,
) -> xr.DataTree:
    """A calibration for one case, or a comparison for several. Failures become warnings."""
    cases, seed = list(dict.fromkeys(map(as_case, cases))), seed_of(random_seed)
    if draws < 10 or chains < 1:
        raise InputError(f"expected at least 10 draws and 1 chain, got {draws} and {chains}")
    if power is not None and not 0 < power <= 1:
        raise InputError(f"the power must be above 0 and at most 1, got {power:g}")
    results = [_solve(problem, case, draws, chains, seed, progressbar, power) for case in cases]
    result = results[0] if len(results) == 1 else side_by_side(results)
    warn_of(findings_of(result))
    return result


def _solve(
    problem: Problem,
    case: Case,
    draws: int,
    chains: int,
    seed: int,
    progressbar: bool,
    power: float | None,
) -> xr.DataTree:
    # Only now, so that bad input is refused without the seconds that importing PyMC takes.
    from emucal.calibration.step_b import sample_step_b

    with (
        threads_for(max(len(problem.emulator.runs), len(problem.sites))),
        progress(f"Step B, case {case}", None, progressbar) as advance,
    ):
        sampled = sample_step_b(problem, case, draws, chains, seed, advance, power or 1.0)
        rows, rng = np.concatenate(sampled.rows), np.random.default_rng([seed, 1])
        some = np.unique(np.linspace(0, len(rows) - 1, CHECKED_DRAWS).astype(int))
        checked = check_fit(sampled.likelihood, rows[some], sampled.outer.ravel()[some], rng)
    prior = sampled.prior[: 2 * len(rows)]
    groups = {
        "posterior": _draws(dict(zip(problem.free, np.moveaxis(sampled.rows, 2, 0), strict=True))),
        "sample_stats": _draws({"step_a_draw": sampled.outer}),
        "prior": _draws(dict(zip(problem.free, prior.T[:, None], strict=True))),
        "posterior_predictive": _draws({"value": checked.replicates[None]}),
        "observed_data": xr.Dataset({"value": ("observation", problem.observations.value)}),
        "observations": problem.to_dataset(),
        "emulator": problem.emulator.fit,
    }
    findings = [
        sampled.finding,
        judge_range(problem, rows, sampled.prior),
        judge_fit(problem, checked, rows),
        judge_information(
            problem.named(rows), problem.named(sampled.prior), problem.calibrated or problem.free
        ),
    ]
    return new_result(
        "calibration",
        groups,
        case=case,
        priors={name: prior.model_dump() for name, prior in problem.priors.items()},
        discrepancy=problem.discrepancy,
        power=sampled.likelihood.power,
        seed=seed,
        findings=findings,
        p_values={"size": checked.size, "pattern": checked.pattern},
        **sampled.figures,
    )


def _draws(arrays: dict[str, np.ndarray]) -> xr.Dataset:
    dims = ("chain", "draw", "observation")
    labelled = xr.Dataset({name: (dims[: values.ndim], values) for name, values in arrays.items()})
    return labelled.assign_coords({dim: np.arange(labelled.sizes[dim]) for dim in dims[:2]})


def compare_cases(
    fit: Result,
    observations: Any,
    *,
    cases: Sequence[Case] = tuple(CASES),
    power: float | None = None,
    draws: int = 1000,
    chains: int = 4,
    random_seed: int | None = None,
    progressbar: bool = True,
    **options: Any,
) -> xr.DataTree:
    """Calibrate in each of ``cases``. The other options are those of :func:`calibrate`.

    Returns
    -------
    DataTree
        ``case_1`` and so on are the calibrations; :func:`emucal.summary` sets them side by side.
    """
    problem = read_problem(fit, observations, **options)
    if len(cases) < 2:
        raise InputError("a comparison needs at least two cases")
    return solve_cases(problem, cases, draws, chains, random_seed, progressbar, power)


def calibration_model(result: Result) -> Any:
    """The ``pymc.Model`` of a calibration. Set its ``step_a_draw`` to pick a conditional."""
    from emucal.calibration.step_b import step_b_model

    result = load(result, stage="calibration")
    return step_b_model(likelihood_of(result))


def likelihood_of(result: xr.DataTree) -> Likelihood:
    settings = settings_of(result)
    anchors = np.array(settings["anchors"]) if "anchors" in settings else None
    return Likelihood(
        problem_of(result),
        settings["case"],
        power=settings.get("power", 1.0),
        anchors=anchors,
        seed=settings["seed"],
    )
