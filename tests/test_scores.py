import numpy as np
import pytest
from scipy import integrate, optimize, stats

from emucal.scores import Mixture, normal_crps


@pytest.mark.parametrize("count", [1, 2, 5, 8])
@pytest.mark.parametrize("separation", [0.1, 8.0])
def test_mixtures_against_quadrature(count, separation):
    rng = np.random.default_rng(count)
    means, sds = separation * rng.standard_normal(count), rng.uniform(0.3, 2, count)
    mixture = Mixture(means[:, None], sds[:, None] ** 2)

    def cdf(x):
        return stats.norm.cdf(x, means, sds).mean()

    for level in (0.025, 0.3, 0.975):
        exact = optimize.brentq(lambda x, level=level: cdf(x) - level, -99, 99)
        assert mixture.quantile(level)[0] == pytest.approx(exact, abs=3e-3 * mixture.sd[0])
    below = integrate.quad(lambda x: cdf(x) ** 2, -60, 0.4, limit=200)[0]
    above = integrate.quad(lambda x: (1 - cdf(x)) ** 2, 0.4, 60, limit=200)[0]
    assert mixture.crps(np.array([0.4]))[0] == pytest.approx(below + above, rel=1e-5)


def test_a_certain_prediction_scores_its_absolute_error():
    np.testing.assert_allclose(normal_crps(np.array([-2.0, 0.0]), np.zeros(2)), [2, 0])
    assert Mixture(np.full((3, 1), 5.0), np.zeros((3, 1))).quantile(0.9) == 5
