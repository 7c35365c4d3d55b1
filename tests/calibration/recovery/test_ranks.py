"""Recovery's sampler and test, on models whose posteriors are known."""

import numpy as np
import pytest
from scipy import stats

from emucal.calibration.recovery.coverage import LEVEL, first_that_holds, p_values
from emucal.calibration.recovery.experiment import LADDER
from emucal.calibration.recovery.prior import Copula
from emucal.calibration.recovery.ranks import rank_truth, weighted_samples


def ranked(log_likelihood, prior, truth, rng, *, draws=(0,), count=4000, feedback=False):
    options = {"guide": 0, "draws": draws, "count": count, "feedback": feedback, "rng": rng}
    samples = weighted_samples(log_likelihood, prior, truth, LADDER[::4], **options)
    return rank_truth(truth, *samples, rng)


def test_the_prior_is_rebuilt_from_its_draws():
    rng, normal = np.random.default_rng(0), stats.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]])
    prior = Copula.of(np.exp(normal.rvs(8000, rng)))
    x = prior.draw(2000, rng)
    exact = normal.logpdf(np.log(x)) - np.log(x).sum(axis=1)
    assert np.median(np.abs(prior.log_density(x) - exact)) < 0.2
    np.testing.assert_allclose(np.cov(np.log(x).T), normal.cov, atol=0.12)
    assert prior.log_density(np.array([[-1.0, 1.0]])) == -np.inf


def test_a_narrow_ridge_has_its_exact_ranks_at_every_power():
    rng = np.random.default_rng(0)
    covariance = 1e-6 * np.array([[1, 1.99, 0], [1.99, 4, 0], [0, 0, 0.25]])
    exact, truth = (
        stats.multivariate_normal([0.4] * 3, covariance),
        0.4 + np.array([1, 2, -1]) / 1e3,
    )
    found = ranked(lambda x, _: exact.logpdf(x), Copula.of(rng.random((2000, 3))), truth, rng)
    sd = np.sqrt(covariance.diagonal() / LADDER[::4, None])
    np.testing.assert_allclose(found.rank, stats.norm.cdf(truth, 0.4, sd), atol=0.06)
    np.testing.assert_allclose(found.sd, sd, rtol=0.15)
    np.testing.assert_allclose((found.upper - found.lower)[:4] / 3.92, sd[:4], rtol=0.12)


@pytest.mark.parametrize(("feedback", "share"), [(False, 0.5), (True, 0.9)])
def test_only_feedback_weights_the_draws_of_step_a(feedback, share):
    def log_likelihood(x, index):
        return stats.norm.logpdf(x[:, 0], 0.48 + 0.04 * index, 0.02) - index * np.log(9)

    rng = np.random.default_rng(0)
    prior, truth = Copula.of(rng.random((8000, 1))), np.array([0.5])
    found = ranked(log_likelihood, prior, truth, rng, draws=(0, 1), feedback=feedback)
    assert found.rank[0, 0] == pytest.approx(share * 0.841 + (1 - share) * 0.159, abs=0.06)


def test_far_too_few_samples_raise_no_false_alarm():
    rng = np.random.default_rng(0)
    prior, ranks = Copula.of(rng.random((2000, 1))), []
    for truth in prior.draw(150, rng):
        y = truth + 0.1 * rng.standard_normal()
        found = ranked(lambda x, _, y=y: -50 * (x - y)[:, 0] ** 2, prior, truth, rng, count=4)
        ranks.append(found.rank[0, 0])
    # Without the truth among the samples, a third of the ranks would be exactly 0 or 1.
    assert stats.kstest(ranks, "uniform").pvalue > 0.001
    assert (np.abs(np.array(ranks) - 0.5) > 0.475).mean() < 0.12


def normal_ranks(rng, count, too_narrow):
    """Ranks (powers, T, 4) of strongly correlated parameters."""
    z = 0.9 * rng.standard_normal((count, 1)) + 0.19**0.5 * rng.standard_normal((count, 4))
    return stats.norm.cdf(too_narrow * z * np.sqrt(LADDER)[:, None, None])


def test_calibrated_ranks_are_seldom_corrected():
    rng = np.random.default_rng(0)
    failed = [p_values(normal_ranks(rng, 16, 1.0)[:1])[0] < LEVEL for _ in range(150)]
    assert np.mean(failed) < 0.08


def test_intervals_half_as_wide_as_they_should_be_get_a_quarter_power():
    rng = np.random.default_rng(0)
    studies = [normal_ranks(rng, 64, 2.0) for _ in range(9)]
    powers = [LADDER[first_that_holds(ranks, p_values(ranks))] for ranks in studies]
    assert 0.17 < np.median(powers) < 0.33
