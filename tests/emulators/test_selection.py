"""The score, the variance scale, and what the default makes of some kinds of simulator."""

import warnings

import numpy as np
import pytest
from scipy import integrate, stats

import emucal as ec
from emucal.emulators.describe import describe
from emucal.emulators.form import Form
from emucal.emulators.selection.score import Forecasts, Score, apportion, student_scale
from emucal.emulators.warps import OutputWarp
from emucal.simulators import design, flame, oscillator, plume

NEW = np.random.default_rng(0).random((300, 3))
PLAIN = ec.GP(kernel="matern52")


def fit(x, y, model=None):
    with warnings.catch_warnings(action="ignore", category=ec.EmucalWarning):
        return ec.emulate(ec.read_runs(x, y), model, method="laplace", random_seed=0)


def errors(result, simulate):
    """Each output's RMSE, and the coverage of 95% intervals."""
    with warnings.catch_warnings(action="ignore", category=ec.EmucalWarning):
        found = ec.predict(result, NEW)
    true = simulate(NEW).reshape(found["mean"].shape)
    covered = (found.lower.values <= true) & (true <= found.upper.values)
    return np.sqrt(((found["mean"].values - true) ** 2).mean(axis=0)), covered.mean()


def test_the_score_is_the_crps_in_the_outputs_own_units():
    warp, one = OutputWarp(0.2, 0.5, -9.0, 9.0), np.ones((1, 1))
    found = Forecasts(0.3 * one, 0.04 * one, one, np.array([warp])).crps(2.0, 6.0).item()
    cdf, y = stats.t(6, 1, np.sqrt(0.08)).cdf, warp.inverse(1.3)
    parts = [(-20, y, 0), (y, 200, 1)]
    exact = sum(
        integrate.quad(lambda v, step=step: (cdf(warp.forward(v)) - step) ** 2, a, b, limit=200)[0]
        for a, b, step in parts
    )
    assert found == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("tails", [3, 30])
def test_the_scale_and_the_tails_of_errors_are_recovered(tails):
    rng = np.random.default_rng(0)
    variance = rng.uniform(1, 9, (8000, 1))
    found = student_scale(np.sqrt(5 * variance) * rng.standard_t(tails, variance.shape), variance)
    assert found == (pytest.approx(5, rel=0.12), tails)


def test_the_draws_variance_scales_mix_to_a_student_t():
    form = Form(kernel="matern52", mean="zero", nugget=False, priors={}, variance_scale=2, tails=4)
    sds = np.sqrt([form.variance_multiplier(q) for q in (np.arange(64) + 0.5) / 64])
    for level in (0.75, 0.975, 0.995):
        point = stats.t(4, scale=np.sqrt(2)).ppf(level)
        assert 1 - stats.norm.cdf(point / sds).mean() == pytest.approx(1 - level, rel=0.1)


def test_equal_models_share_the_slots_and_a_clearly_worse_one_gets_none():
    losses = np.random.default_rng(0).exponential(size=50)
    scores = [Score(own, 1, 4) for own in (losses, losses[::-1], 3 * np.roll(losses, 7))]
    assert apportion(scores, 6) == [0, 0, 0, 1, 1, 1]


def test_an_output_warp_inverts_and_has_the_moments_of_its_draws():
    warp = OutputWarp.around(np.array([[-1.0], [0.0], [50.0]]), 0.1, 0.3)
    y = np.linspace(-500, 500, 11)[:, None]
    np.testing.assert_allclose(warp.inverse(warp.forward(y)), y, atol=1e-9)
    drawn = warp.inverse(2 + 0.4 * stats.norm.ppf((np.arange(20000) + 0.5) / 20000))
    mean, ratio = warp.moments(np.array([2.0]), np.array([0.16]))
    assert [mean.item(), 0.4 * ratio.item()] == pytest.approx([drawn.mean(), drawn.std()], rel=5e-3)


def additive(x):
    return np.sin(9 * x[:, 0]) + np.cos(7 * x[:, 1]) + np.sin(8 * x[:, 2]) ** 3


def skewed(x):
    return np.exp(5 * np.sin(2 * x[:, 0] + x[:, 1]) * x[:, 2] + 2 * x[:, 1]) - 3


@pytest.mark.parametrize(("simulate", "word"), [(additive, "additive"), (skewed, "output warp")])
def test_the_default_finds_structure_that_a_plain_gp_misses(simulate, word):
    x = design(50, 3, seed=0)
    default = fit(x, simulate(x))
    (error, covered), (plain, _) = (
        errors(own, simulate) for own in (default, fit(x, simulate(x), PLAIN))
    )
    assert error < plain / 3
    assert covered > 0.85
    assert word in describe(ec.emulator_of(default))


def test_the_outputs_origin_does_not_matter():
    x = design(40, 3, seed=1)
    plain, moved = (
        ec.predict(fit(x, skewed(x) + shift), x[:9] * 0.9 + 0.05) for shift in (0, -700)
    )
    assert (np.abs(moved["mean"] + 700 - plain["mean"]) < 0.1 * plain["sd"]).all()


def test_a_named_kernel_is_one_model_with_its_own_variance():
    x = design(30, 3, seed=0)
    (member,) = ec.emulator_of(fit(x, skewed(x), PLAIN)).members
    assert member.forms[0].ingredients() == ["matern52"]
    assert (member.plan.warp, member.forms[0].variance_multiplier(0.01)) == (None, 1)


def test_a_rough_output_does_not_spoil_a_smooth_one():
    def both(x):
        return np.column_stack([np.sin(x @ [2, 1, 1]), np.abs(np.sin(11 * x[:, 0] * x[:, 2]))])

    x = design(45, 3, seed=0)
    together, covered = errors(fit(x, both(x)), both)
    assert together[0] < 1.5 * errors(fit(x, both(x)[:, 0]), lambda x: both(x)[:, 0])[0]
    assert covered > 0.88


@pytest.mark.parametrize("simulate", [plume, flame])
def test_a_moving_feature_is_aligned(simulate):
    x = design(30, 3, seed=0)
    error, covered = errors(fit(x, simulate(x)), simulate)
    plain, _ = errors(fit(x, simulate(x), ec.PCAGP(weights=PLAIN)), simulate)
    assert np.linalg.norm(error) < 0.2 * np.linalg.norm(plain)
    assert covered > 0.88


def test_components_of_pure_noise_are_dropped_and_a_new_run_still_scatters():
    x, rng = np.repeat(design(25, 3, seed=0), 4, axis=0), np.random.default_rng(0)
    times = np.linspace(0, 0.3, 50)
    result = fit(x, oscillator(x, times) + 0.1 * rng.standard_normal((100, 50)))
    assert len(result["reduction/basis"]) <= 6
    mean, run = (ec.predict(result, 0.2 + 0.6 * NEW, noise=noise) for noise in (False, True))
    assert float((run["sd"] ** 2 - mean["sd"] ** 2).mean()) == pytest.approx(0.01, rel=0.25)
    assert mean["sd"].mean() < 0.05


def test_precise_runs_are_not_spoilt_by_rough_ones():
    def simulate(x):
        return np.sin(3 * x[:, 0]) + x[:, 1] * x[:, 2]

    x, sd = design(60, 3, seed=0), np.repeat([1e-3, 0.5], 30)
    y = simulate(x) + sd * np.random.default_rng(0).standard_normal(60)
    table = {"a": x[:, 0], "b": x[:, 1], "c": x[:, 2], "y": y, "y_sd": sd}
    result = ec.emulate(ec.read_runs(table, inputs=list("abc")), method="laplace", random_seed=0)
    error, covered = errors(result, simulate)
    assert error < 0.02
    assert covered > 0.85
    assert ec.validate(result, folds=3)["scores/coverage"] > 0.85
