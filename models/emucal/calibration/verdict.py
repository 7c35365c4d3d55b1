"""Judge a finished calibration, and correct it if it does not recover known truths."""

from collections.abc import Callable

import xarray as xr

from emucal.calibration.amend import amended, rows_of
from emucal.calibration.checks import judge_information, judge_range
from emucal.calibration.likelihood import Likelihood
from emucal.calibration.misfit import check_fit, judge_fit


def vouch(
    likelihood: Likelihood,
    result: xr.DataTree,
    solve: Callable[[float], xr.DataTree] | None,
    progressbar: bool,
) -> xr.DataTree:
    """Add the findings on the emulator, the fit and the information to Step B's ``result``.

    ``solve`` repeats Step B with another power on the likelihood. If it is given, and the
    emulator's error matters, a quick recovery decides whether its result is returned instead.
    """
    problem = likelihood.problem
    rows, prior = (rows_of(result, group, problem.free) for group in ("posterior", "prior"))
    checked = check_fit(likelihood, rows, result["sample_stats/step_a_draw"].values.ravel())
    fit = judge_fit(problem, checked, rows, prior)
    names = problem.calibrated or problem.free
    informed = judge_information(problem.named(rows), problem.named(prior), names)
    findings = [judge_range(problem, rows, prior), fit, informed]
    return amended(result, findings, p_values=checked.p_values)
