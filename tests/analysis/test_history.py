import numpy as np
import pytest

import emucal as ec
from emucal.analysis import history
from emucal.analysis.history import search
from emucal.analysis.implausibility import _log_distance
from emucal.simulators import design

QUICK = {"method": "laplace", "draws": 4, "chains": 1, "random_seed": 1}
SMOOTH = ec.GP(kernel="squared_exponential", nugget=False)
A, B = np.vstack([design(24, 2, seed=1), [[0, 0], [1, 1]]]).T


@pytest.fixture(scope="module")
def plane():
    return ec.emulate(
        ec.read_runs({"a": A, "b": B, "y": A + B}, inputs=["a", "b"]), SMOOTH, **QUICK
    )


def test_the_region_is_the_band_of_three_sds(plane, tmp_path):
    result = ec.history_match(
        plane, {"y": [1]}, noise_sd=0.003, discrepancy_sd=0.004, random_seed=1
    )
    region = result["region"]
    assert region["threshold"] == pytest.approx(3)
    assert region["share"] == pytest.approx(1 - 0.985**2, rel=0.15)
    distance = np.abs(region["x"].sum("input") - 1) / 0.005
    np.testing.assert_allclose(region["implausibility"], distance, atol=0.05)
    assert region.sizes["point"] > 300
    assert region["x"].sel(input="a").std() == pytest.approx(12**-0.5, rel=0.1)
    ec.save(result, tmp_path / "match.nc")
    assert len(ec.plot_history_match(tmp_path / "match.nc").axes) == 3


def test_the_emulator_s_error_counts():
    runs = ec.read_runs({"a": A[:6], "y": np.sin(9 * A[:6])}, inputs=["a"])
    fit = ec.emulate(runs, ec.GP(kernel="matern32", nugget=False), **QUICK)
    box = ec.history_match(fit, {"y": [0.3]}, noise_sd=0.01, samples=64, random_seed=1)["box"]
    found = ec.predict(fit, box["x"].values).squeeze("output")
    expected = np.abs(found["mean"] - 0.3) / np.hypot(found["sd"], 0.01)
    np.testing.assert_allclose(box["implausibility"], expected, rtol=1e-6)


def test_the_median_stands_for_the_draws_only_where_they_agree(plane, monkeypatch):
    options = {"noise_sd": 0.01, "samples": 512, "random_seed": 1}
    quick = ec.history_match(plane, {"y": [1]}, **options)["box"]["implausibility"]
    monkeypatch.setattr(history, "NEGLIGIBLE", -1.0)
    mixed = ec.history_match(plane, {"y": [1]}, **options)["box"]["implausibility"]
    assert 0 < abs(quick - mixed).max() < 0.05


def test_sds_by_output_overlook_letter_case(plane):
    sds = {"noise_sd": {"Y": 0.3}, "discrepancy_sd": {"Y": 0.4}}
    result = ec.history_match(plane, {"Y": [1]}, samples=64, **sds)
    assert result["observations/total_sd"].item() == pytest.approx(0.5)


def test_two_hundred_observations_keep_the_truth(plane):
    """A threshold of 3 rules it out two times in five."""
    rng, a = np.random.default_rng(0), np.repeat(np.linspace(0, 1, 5), 40)
    options = {"noise_sd": 0.1, "bounds": {"b": (0.3999, 0.4001)}, "samples": 64, "random_seed": 1}
    scores = []
    for _ in range(20):
        data = {"a": a, "y": a + 0.4 + rng.normal(0, 0.1, 200)}
        region = ec.history_match(plane, data, **options)["region"]
        assert region["share"] == 1
        scores.append(region["implausibility"].min())
    assert max(scores) > 3


def test_an_outlier_rules_out_everything_unless_excused(plane):
    data = {"a": [0.1, 0.5, 0.9], "y": [0.5, 0.9, 3.0]}
    with pytest.warns(ec.EmucalWarning, match=r"ruled out.*remains without y \(row 3\)\."):
        empty = ec.history_match(plane, data, noise_sd=0.01, samples=128, random_seed=1)
    assert empty["region"]["share"] == 0
    ec.plot_history_match(empty)
    with pytest.raises(ec.InputError, match="nowhere to aim"):
        ec.next_runs(empty, 2)
    excused = ec.history_match(plane, data, noise_sd=0.01, nth=2, samples=128, random_seed=1)
    assert np.abs(excused["region"]["x"] - 0.4).max() < 0.035


def test_the_output_that_rules_everything_out_is_named():
    table = {"a": A, "u": A, "v": 2 * A, "w": 3 * A}
    fit = ec.emulate(ec.read_runs(table, inputs=["a"]), SMOOTH, **QUICK)
    seen = {"u": [0.3], "v": [1.2], "w": [0.9]}
    with pytest.warns(ec.EmucalWarning, match=r"remains without v\."):
        ec.history_match(fit, seen, noise_sd=0.01, samples=128, random_seed=1)


def test_positions_off_the_grid_and_calibrated():
    table = {"a": A} | {f"{n}{t}": f for t in range(6) for n, f in (("u", A + t), ("v", A - t))}
    runs = ec.read_runs(table, inputs=["a"], coordinate="t")
    fit = ec.emulate(runs, ec.PCAGP(weights=SMOOTH), **QUICK)
    options = {"noise_sd": 0.01, "samples": 512, "random_seed": 1}
    given = ec.history_match(fit, {"t": [2.4], "u": [2.7]}, **options)["region"]
    assert given["share"] == pytest.approx(0.06, rel=0.2)
    assert np.abs(given["x"] - 0.3).max() < 0.031
    result = ec.history_match(fit, {"u": [2.7], "v": [-2.1]}, **options)
    free = result["region"]
    np.testing.assert_allclose(free["x"].mean("point"), [0.3, 2.4], atol=0.005)
    assert free["share"] == pytest.approx(2 * (0.01 * free["threshold"].item()) ** 2 / 5, rel=0.4)
    assert list(ec.next_runs(result, 1, random_seed=1)) == ["a"]
    with pytest.raises(ec.InputError, match="span t 0 to 5"):
        ec.history_match(fit, {"u": [2.7]}, bounds={"t": (0, 9)}, **options)


def test_noise_on_a_log_output_stays_on_the_raw_scale():
    runs = ec.read_runs({"a": A, "y": np.exp(5 * A)}, inputs=["a"])
    fit = ec.emulate(runs, SMOOTH, log=["y"], **QUICK)
    for value in (20.0, -1.0):
        box = ec.history_match(fit, {"y": [value]}, noise_sd=2, samples=64, random_seed=1)["box"]
        expected = np.abs(np.exp(5 * box["x"][:, 0]) - value) / 2
        np.testing.assert_allclose(box["implausibility"], expected, atol=0.02, rtol=1e-3)


def test_log_distance_equals_a_search():
    rng = np.random.default_rng(0)
    value, sd = rng.uniform(-1, 8, 200), 10 ** rng.uniform(-1.5, 0.5, 200)
    mean, variance = rng.normal(0, 1.5, 200), 10 ** rng.uniform(-3, 0.5, 200)
    f = np.linspace(-10, 6, 40001)[:, None]
    brute = ((value - np.exp(f)) ** 2 / sd**2 + (f - mean) ** 2 / variance).min(axis=0)
    found = _log_distance(value, sd, mean, variance)
    np.testing.assert_allclose(
        np.minimum(found, 36) ** 0.5, np.minimum(brute, 36) ** 0.5, atol=0.05
    )


def test_the_search_measures_two_minute_parts():
    def score(unit):
        return np.minimum(np.abs(unit - 0.2).max(axis=1), 1.2 * np.abs(unit - 0.7).max(axis=1))

    rng = np.random.default_rng(0)
    unit = rng.random((2048, 3))
    points, scores, share = search(score, unit, score(unit), 0.005, rng)
    assert share == pytest.approx(1e-6 * (1 + 1.2**-3), rel=0.4)
    assert (points[scores < 0.005, 0] < 0.5).mean() == pytest.approx(1 / (1 + 1.2**-3), abs=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise_sd": None}, "needs the noise of y"),
        ({"discrepancy_sd": -1}, "zero or more"),
        ({"discrepancy_sd": {"z": 1}}, "'z' is not among"),
        ({"nth": 2}, "nth must be"),
        ({"threshold": 0}, "positive"),
        ({"bounds": {"a": (0, 1)}}, "cannot bound 'a'"),
    ],
)
def test_bad_options_are_refused(plane, options, message):
    with pytest.raises(ec.InputError, match=message):
        ec.history_match(plane, {"a": [0.5], "y": [1]}, **{"noise_sd": 0.1} | options)
