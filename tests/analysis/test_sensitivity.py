import numpy as np
import pytest
import xarray as xr

import emucal as ec
from emucal.analysis import sensitivity
from emucal.analysis.box import Box
from emucal.simulators import design, ishigami

QUICK = {"method": "laplace", "draws": 24, "chains": 1, "random_seed": 1}
SMOOTH = ec.GP(kernel="squared_exponential", nugget=False)
UNIT_SQUARE = {"a": (0, 1), "b": (0, 1)}
TIMES = np.array([0.0, 1.0, 2.0, 4.0])


def ishigami_indices():
    first = np.array([(1 + 0.1 * np.pi**4 / 5) ** 2 / 2, 49 / 8, 0])
    both = 0.01 * np.pi**8 * 8 / 225
    return np.array([first, first + both * np.array([1, 0, 1])]) / (first.sum() + both)


def ishigami_result(runs, **options):
    x = design(runs, 3, seed=1)
    fit = ec.emulate(ec.read_runs(x, ishigami(x)), SMOOTH, **QUICK)
    return ec.sobol(fit, random_seed=1, **options)["indices"].to_dataset().squeeze("output")


def test_ishigami_matches_the_analytic_indices():
    found = ishigami_result(200, samples=1024)
    np.testing.assert_allclose([found["first"], found["total"]], ishigami_indices(), atol=0.02)
    assert found["total_emulator_sd"].max() < 0.02


def test_few_runs_give_intervals_that_are_wide_for_that_reason():
    found = ishigami_result(40, samples=512)
    assert (found["total_emulator_sd"] > found["total_monte_carlo_sd"]).all()
    assert found["total_emulator_sd"].max() > 0.02


@pytest.fixture(scope="module")
def lines():
    """y(t) = t (a + t b), which is zero at t = 0."""
    a, b = np.vstack([design(20, 2, seed=1), [[0, 0], [1, 1]]]).T
    table = {"a": a, "b": b} | {f"y{t:g}": t * (a + t * b) for t in TIMES}
    runs = ec.read_runs(table, inputs=["a", "b"], coordinate="t")
    return ec.emulate(runs, ec.PCAGP(weights=SMOOTH, shared=True), **QUICK)


def test_curves_along_and_in_all(lines, tmp_path):
    result = ec.sobol(lines, samples=256, random_seed=1)
    along = result["along"]["first"].sel(input="a", output="y")
    assert np.isnan(along[0])
    np.testing.assert_allclose(along[1:], 1 / (1 + TIMES[1:] ** 2), atol=0.01)
    overall = result["indices"]["total"].sel(input="a").item()
    assert overall == pytest.approx((TIMES**2).sum() / (TIMES**2 + TIMES**4).sum(), abs=0.005)
    ec.save(result, tmp_path / "s.nc")
    assert ec.load(tmp_path / "s.nc").equals(ec.sobol(lines, samples=256, random_seed=1))
    assert len(ec.plot_sobol(tmp_path / "s.nc").axes) == 3


def test_monte_carlo_intervals_cover(lines):
    covered = []
    for seed in range(12):
        at = ec.sobol(lines, samples=16, level=0.9, random_seed=seed)["along"].sel(t=1.0)
        covered += [(at[f"{k}_lower"] < 0.5) & (at[f"{k}_upper"] > 0.5) for k in ("first", "total")]
    assert 0.7 < np.mean(covered) < 1


def test_an_accurate_emulator_keeps_its_precision_with_few_drawn_points(lines, monkeypatch):
    assert sensitivity._drawn_points(ec.emulator_of(lines), Box.of(UNIT_SQUARE), 2048) == 128
    quick = ec.sobol(lines, samples=2048, random_seed=1)["along"].to_dataset()
    monkeypatch.setattr(sensitivity, "TOLERANCE", 1e-20)
    full = ec.sobol(lines, samples=2048, random_seed=1)["along"].to_dataset()
    xr.testing.assert_allclose(quick, full, atol=5e-4)
    # The control: those few points alone are not enough.
    few = ec.sobol(lines, samples=128, random_seed=1)["along"].to_dataset()
    assert abs(few["first_upper"] - full["first_upper"]).max() > 5e-4


def test_bounds_narrow_or_hold_an_input(lines):
    half = ec.sobol(lines, bounds={"b": (0, 0.5)}, samples=256, random_seed=1)
    assert half["along"]["total"].sel(input="a", t=2.0).item() == pytest.approx(0.5, abs=0.01)
    held = ec.sobol(lines, bounds={"b": (0.5, 0.5)}, samples=256, random_seed=1)["indices"]
    assert held["input"].values.tolist() == ["a"]
    assert held["first"].item() == pytest.approx(1, abs=0.01)
    with pytest.warns(ec.EmucalWarning, match="bounds on a reach beyond"):
        ec.sobol(lines, bounds={"a": (0, 2)}, samples=16)


def test_log_inputs_are_log_uniform_and_log_outputs_keep_their_units():
    a, b = np.vstack([design(20, 2, seed=1), [[0, 0], [1, 1]]]).T
    runs = ec.read_runs(
        {"a": np.exp(3 * a), "b": b, "y": np.exp(3 * a) * (1 + b)}, inputs=["a", "b"]
    )
    found = ec.sobol(ec.emulate(runs, SMOOTH, log=["a", "y"], **QUICK), samples=512, random_seed=1)
    mean, square = np.expm1(3) / 3, np.expm1(6) / 6
    expected = 2.25 * (square - mean**2) / (square * 7 / 3 - 2.25 * mean**2)
    assert found["indices"]["first"].sel(input="a").item() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": {"c": (0, 1)}}, "cannot bound 'c'"),
        ({"bounds": {"a": (1, 0)}}, "in order"),
        ({"bounds": {"a": 1}}, "two numbers"),
        ({"bounds": {"a": (0, 0), "b": (1, 1)}}, "no input is free"),
        ({"samples": 10**9}, "samples must be"),
        ({"level": 95}, "level"),
    ],
)
def test_bad_options_are_refused(lines, options, message):
    with pytest.raises(ec.InputError, match=message):
        ec.sobol(lines, **options)


def test_a_calibration_is_refused_as_its_posterior_would_be_ignored(request):
    saved = request.config.rootpath / "tests" / "saved" / "format1_calibration.nc"
    with pytest.raises(ec.InputError, match="would ignore this calibration"):
        ec.sobol(saved)
