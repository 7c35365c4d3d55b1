import numpy as np
import pytest

import emucal as ec
from emucal.simulators import branin, design, oscillator

QUICK = {"method": "laplace", "draws": 50, "random_seed": 0}


def test_leave_one_out_is_brute_force_with_a_large_nugget():
    x = design(15, 2, seed=0)
    priors = {"beta": 4.0, "precision": 1e-3, "nugget": 0.5}
    model = ec.GP(kernel="matern52", noisy=True, scale=False, priors=priors)
    found = ec.validate(ec.emulate(ec.read_runs(x, branin(x)), model, **QUICK))["predictions"]
    for row in (0, 7):
        rest = np.delete(x, row, axis=0)
        direct = ec.predict(ec.emulate(ec.read_runs(rest, branin(rest)), model, **QUICK), x[row])
        for name in ("mean", "sd", "upper"):
            assert found[name][row].item() == pytest.approx(direct[name].item())


def test_scores_on_a_test_set_are_what_predictions_give():
    x, new = design(30, 2, seed=0), design(80, 2, seed=1)
    fit = ec.emulate(ec.read_runs(x, branin(x)), **QUICK)
    result, found = ec.validate(fit, ec.read_runs(new, branin(new))), ec.predict(fit, new).squeeze()
    errors = found["mean"].values - branin(new)
    np.testing.assert_allclose(result["by_run/rmse"], np.abs(errors))
    np.testing.assert_allclose(
        result["predictions/standardised_error"][:, 0], -errors / found["sd"]
    )
    scores = ec.score_table(result).loc["y"]
    assert scores["rmse_over_sd"] == pytest.approx(np.sqrt((errors**2).mean()) / branin(new).std())
    assert (
        scores["coverage"] == ((found.lower <= branin(new)) & (branin(new) <= found.upper)).mean()
    )
    assert 0.4 < scores["crps"] / np.abs(errors).mean() < 3


def test_refitting_the_basis_shows_what_the_closed_form_hides():
    """A run's own outputs shape the basis, so they reach its forecast unless that is refitted."""
    x, forecasts = design(12, 3, seed=0), []
    model = ec.PCAGP(components=3, shared=True, weights=ec.GP(kernel="matern52", nugget=False))
    for bump in (0.0, 3.0):
        y = oscillator(x, np.linspace(0, 0.3, 24))
        y[0, 5] += bump
        fit = ec.emulate(ec.read_runs(x, y), model, **QUICK)
        both = (ec.validate(fit, exact=flag, random_seed=0) for flag in (False, True))
        forecasts.append([own["predictions/mean"].values[0] for own in both])
    quick, exact = np.abs(np.subtract(*forecasts)).max(axis=1)
    assert exact < quick / 10


def test_a_poor_emulator_is_failed():
    x = design(30, 2, seed=0)
    fit = ec.emulate(ec.read_runs(x, branin(x)), **QUICK)
    with pytest.warns(ec.EmucalWarning, match="too narrow"):
        ec.validate(fit, ec.read_runs(x[::-1] * 0.9, branin(x)))
    with pytest.raises(ec.InputError, match="choose one"):
        ec.validate(fit, exact=True, folds=3)


def test_a_single_test_run_is_judged_and_drawn():
    a = np.linspace(0, 1, 8)
    runs = ec.read_runs({"a": a, "u": a**2, "v": np.sin(a)}, inputs="a")
    fit = ec.emulate(runs, ec.GP(kernel="matern52"), method="laplace", draws=4, random_seed=1)
    result = ec.validate(fit, {"a": [0.5], "u": [0.25], "v": [np.sin(0.5)]})
    assert f"RMSE is {result['scores/rmse'].item():.2g}, and" in ec.findings_of(result)[0].text
    points = ec.plot_validation(result).axes[0].lines[0]
    np.testing.assert_allclose(points.get_xdata(), [0.25, np.sin(0.5)])
