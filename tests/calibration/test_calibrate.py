"""Calibration as a user meets it."""

import functools

import arviz_stats
import numpy as np
import pymc as pm
import pytest

import emucal as ec
from emucal.simulators import design, oscillator

QUICK = {"method": "laplace", "draws": 100, "random_seed": 0}


@functools.cache
def fitted(name):
    if name == "parabola":
        x = np.linspace(-1, 1, 15)
        return ec.emulate(ec.read_runs(x, x**2, inputs=["a"]), **QUICK)
    x = design(40, 2, seed=0)
    y = x[:, 1] * x[:, 0] + np.sin(x[:, 0])
    if name == "log":
        return ec.emulate(ec.read_runs(x, np.exp(4 * y), inputs=["x", "a"]), log=["y"], **QUICK)
    return ec.emulate(ec.read_runs(x, y, inputs=["x", "a"]), **QUICK)


X = np.linspace(0.05, 0.95, 25)
TRUE = 0.4 * X + np.sin(X)


def noisy(values, sd, seed=0):
    return values + sd * np.random.default_rng(seed).standard_normal(values.shape)


def failures(result):
    return [finding.question for finding in ec.findings_of(result) if not finding.ok]


def test_the_oscillator_matches_the_simulators_own_posterior():
    x = design(100, 3, seed=5)
    y = noisy(oscillator(np.array([[0.6, 0.35, 0.45]])), 0.05)
    fit = ec.emulate(ec.read_runs(x, oscillator(x)), random_seed=0)
    result = ec.calibrate(
        fit, {f"y{k}": [v] for k, v in enumerate(y[0])}, noise_sd=0.05, random_seed=0
    )
    box = [0.6, 0.35, 0.45] + [0.16, 0.12, 0.03] * (design(20000, 3, seed=0) - 0.5)
    logs = -((oscillator(box) - y) ** 2).sum(axis=1) / 2 / 0.05**2
    weights = np.exp(logs - logs.max())
    mean = np.average(box, 0, weights)
    sd, found = np.sqrt(np.average((box - mean) ** 2, 0, weights)), ec.summary(result)
    assert (np.abs(found["mean"] - mean) < 0.5 * sd).all()
    np.testing.assert_allclose(found["sd"], sd, rtol=0.25)
    assert not failures(result)
    assert arviz_stats.summary(result, round_to="none")["ess_bulk"].min() > 1500


def test_two_narrow_modes_get_their_prior_weights():
    prior = {"a": pm.Triangular.dist(-1, 1, 1)}
    result = ec.calibrate(
        fitted("parabola"), {"y": [0.25]}, priors=prior, noise_sd=1e-3, random_seed=0
    )
    a = result["posterior/a"].values
    assert (a > 0).mean() == pytest.approx(0.75, abs=0.03)
    assert np.abs(a).std() == pytest.approx(1e-3, rel=0.15)


@pytest.mark.filterwarnings("ignore::emucal.EmucalWarning")
@pytest.mark.parametrize("seed", range(3))
def test_few_runs_and_minute_noise_do_not_collapse(seed):
    x = np.linspace(0, 1, 6)
    fit = ec.emulate(ec.read_runs(x, np.tanh(3 * x) + x, inputs=["a"]), random_seed=seed)
    result = ec.calibrate(fit, {"y": [np.tanh(0.9) + 0.3]}, noise_sd=1e-6, random_seed=seed)
    lower, upper = np.quantile(result["posterior/a"], [0.025, 0.975])
    # Without the emulator's error the sd is 3e-7. The runs alone leave an interval of 0.2.
    assert lower < 0.3 < upper < lower + 0.05


def test_what_cannot_be_reproduced_or_lies_outside_is_said():
    with pytest.warns(ec.EmucalWarning, match="No allowed input reproduces"):
        ec.calibrate(fitted("parabola"), {"y": [-2.0]}, noise_sd=0.05, random_seed=0)
    with pytest.warns(ec.EmucalWarning, match="a lies outside the runs"):
        ec.calibrate(
            fitted("parabola"), {"y": [9.0]}, priors={"a": "Normal(3, 0.2)"}, noise_sd=1, case=2
        )


def test_observations_in_the_wrong_units_are_said_not_to_fit():
    with pytest.warns(ec.EmucalWarning) as said:
        ec.calibrate(
            fitted("line"), {"x": [0.3], "y": [1e9]}, noise_sd=0.1, case=2, draws=20, random_seed=0
        )
    assert any("No allowed input" in str(warning.message) for warning in said)


@pytest.mark.filterwarnings("ignore::emucal.EmucalWarning")
def test_a_prior_far_from_the_data_gives_the_exact_compromise():
    options = {"priors": {"a": "Normal(0.9, 0.01)"}, "noise_sd": 0.015, "power": 1}
    found = ec.summary(ec.calibrate(fitted("line"), {"x": X, "y": TRUE}, **options, random_seed=0))
    precisions = np.array([0.01**-2, X @ X / 0.015**2])
    exact = np.average([0.9, 0.4], weights=precisions), precisions.sum() ** -0.5
    assert found.loc["a", "mean"] == pytest.approx(exact[0], abs=exact[1])
    assert found.loc["a", "sd"] == pytest.approx(exact[1], rel=0.15)


def test_the_same_seed_gives_the_same_result():
    results = [
        ec.calibrate(fitted("line"), {"x": X, "y": TRUE}, noise_sd=0.1, random_seed=seed)[
            "posterior/a"
        ]
        for seed in (1, 1, 2)
    ]
    assert results[0].equals(results[1])
    assert not results[0].equals(results[2])


def test_a_power_of_a_quarter_doubles_the_sd():
    options = {"noise_sd": 0.1, "power": 0.25, "case": 2, "random_seed": 0}
    result = ec.calibrate(fitted("line"), {"x": X, "y": TRUE}, **options)
    assert ec.summary(result).loc["a", "sd"] == pytest.approx(0.2 / np.linalg.norm(X), rel=0.05)


def test_experiments_share_the_parameter_and_not_the_noise():
    tables = [{"x": X, "y": noisy(TRUE, sd, seed)} for seed, sd in enumerate((0.02, 0.2))]
    found = ec.summary(ec.calibrate(fitted("line"), tables, case=2, random_seed=0))
    assert found["mean"].to_dict() == pytest.approx(
        {"a": 0.4, "noise_sd_1": 0.02, "noise_sd_2": 0.2}, rel=0.3
    )


def test_noise_on_a_logged_output_stays_on_the_raw_scale():
    y = noisy(np.exp(4 * TRUE), 2.0)
    found = ec.summary(ec.calibrate(fitted("log"), {"x": X, "y": y}, noise_sd=2.0, random_seed=0))
    grid = np.linspace(0.35, 0.45, 2001)
    logs = -((np.exp(4 * (grid[:, None] * X + np.sin(X))) - y) ** 2).sum(axis=1) / 8
    weights = np.exp(logs - logs.max())
    mean = np.average(grid, weights=weights)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
    assert found.loc["a", "mean"] == pytest.approx(mean, abs=0.2 * sd)
    assert found.loc["a", "sd"] == pytest.approx(sd, rel=0.1)


@pytest.mark.parametrize("noise_sd", [0.02, None])
def test_a_structural_error_fails_the_check_until_it_is_modelled(noise_sd):
    def system(x):
        return 0.4 * x + np.sin(x) + 0.1 * np.sin(7 * x)

    options = {"noise_sd": noise_sd, "case": 2, "draws": 200, "random_seed": 0}
    with pytest.warns(ec.EmucalWarning, match="call for a discrepancy"):
        ec.calibrate(fitted("line"), {"x": X, "y": noisy(system(X), 0.02)}, **options)
    # One data set's intervals hit or miss together, so coverage needs several.
    new, covered = np.linspace(0.05, 0.95, 50), []
    for seed in range(6):
        table = {"x": X, "y": noisy(system(X), 0.02, seed)}
        result = ec.calibrate(fitted("line"), table, discrepancy=True, **options)
        assert not failures(result)
        found = ec.predict_system(result, {"x": new}, draws=50).squeeze()
        real = found.sel(part="system")
        covered.append((real.lower < system(new)) & (system(new) < real.upper))
    assert np.mean(covered) >= 0.9
    assert real["sd"].mean() < 0.02
    noise = np.sqrt(found["sd"].sel(part="observation") ** 2 - real["sd"] ** 2)
    np.testing.assert_allclose(noise, 0.02, rtol=0.3)
    parts = found["mean"].sel(part=["simulator", "discrepancy"]).sum("part")
    np.testing.assert_allclose(parts, real["mean"])


def test_one_call_compares_every_case(tmp_path):
    result = ec.compare_cases(
        fitted("line"), {"x": X[::6], "y": TRUE[::6]}, noise_sd=0.1, random_seed=0
    )
    ec.save(result, tmp_path / "all.nc")
    table = ec.summary(tmp_path / "all.nc").loc["a"]
    assert list(table.index) == ["1", "2", "3", "strict", "joint"]
    np.testing.assert_allclose(table["sd"], 0.1 / np.linalg.norm(X[::6]), rtol=0.08)
    assert [v.name for v in ec.calibration_model(result["case_strict"]).free_RVs] == ["a"]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"x": X, "y": TRUE}, {"priors": {"x": 1}}, "given in the observations"),
        ({"x": X, "y": TRUE}, {"priors": {"b": 1}}, "prior on b: it is unknown"),
        ({"x": X, "a": X, "y": TRUE}, {"noise_sd": 1}, "nothing is left"),
        ({"x": X, "y": 1000 * TRUE}, {}, "check its units"),
        ({"x": X, "y": TRUE}, {"case": 4}, "no case 4"),
        ({"x": X, "y": TRUE}, {"noise_sd": 1, "noise_covariance": np.eye(25)}, "given twice"),
        ([{"x": X, "y": TRUE}, {"y": TRUE}], {}, "same controllable inputs"),
    ],
)
def test_bad_requests_are_refused(table, options, message):
    with pytest.raises(ec.InputError, match=message):
        ec.calibrate(fitted("line"), table, **options)
