import numpy as np
import pytest
from scipy import stats

from emucal.stellar.cluster.chains import warm_up


def test_distant_modes_get_their_weights_and_their_shapes():
    rng = np.random.default_rng(0)
    modes, weights = np.array([[0.0, 0, 0], [12, 5, 0]]), np.array([0.75, 0.25])
    covariance = np.array([[1, 0.09, 0], [0.09, 0.01, 0], [0, 0, 9]])
    normal, precision = stats.multivariate_normal(cov=covariance), np.linalg.inv(covariance)

    def density(x):
        logs = np.log(weights) + normal.logpdf(x - modes)
        total = np.logaddexp(*logs)
        return total, np.exp(logs - total) @ (modes - x) @ precision

    root, main = 1.5 * np.linalg.cholesky(covariance), np.array([True, False, False])
    kernel, points = warm_up(density, modes, root, main, tune=60, chains=2, rng=rng, advance=int)
    draws = [points[1]]
    for _ in range(2000):
        draws.append(kernel(density, draws[-1], rng).point)
    x = np.array([point.vector for point in draws])
    far = x[:, 1] > 2.5
    assert far.mean() == pytest.approx(0.25, abs=0.06)
    assert (x - modes[far * 1]).std(axis=0) == pytest.approx([1, 0.1, 3], rel=0.1)
