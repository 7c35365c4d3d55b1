import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import stats

from emucal.sampling.graphs import numpy_function
from emucal.stellar.cluster.bounds import SoftBounds, Walls
from emucal.stellar.cluster.chains import Point, Transition, warm_up


def test_distant_modes_get_their_weights_and_their_shapes():
    rng = np.random.default_rng(0)
    modes, weights = np.array([[0.0, 0, 0], [12, 5, 0]]), np.array([0.75, 0.25])
    covariance = np.array([[1, 0.09, 0], [0.09, 0.01, 0], [0, 0, 9]])
    normal, precision = stats.multivariate_normal(cov=covariance), np.linalg.inv(covariance)

    def density(x):
        logs = np.log(weights) + normal.logpdf(x - modes)
        total = np.logaddexp(*logs)
        return total, np.exp(logs - total) @ (modes - x) @ precision

    root, walls = 1.5 * np.linalg.cholesky(covariance), Walls([SoftBounds(-np.inf, np.inf)])
    transition, points = warm_up(
        density, modes, root, walls, tune=60, chains=2, rng=rng, advance=int
    )
    draws = [points[1]]
    for _ in range(2000):
        draws.append(transition(density, draws[-1], rng).point)
    x = np.array([point.vector for point in draws])
    far = x[:, 1] > 2.5
    assert far.mean() == pytest.approx(0.25, abs=0.06)
    assert (x - modes[far * 1]).std(axis=0) == pytest.approx([1, 0.1, 3], rel=0.1)


def test_jumps_between_unevenly_spaced_modes_keep_the_target():
    rng, modes = np.random.default_rng(0), np.array([[-1.0], [0.0], [2.5]])

    def density(x):
        return -(x @ x) / 2, -x

    transition = Transition(np.eye(1), modes, Walls([SoftBounds(-np.inf, np.inf)]), step=1.0)
    points = [Point.at(density, modes[1])]
    for _ in range(5000):
        points.append(transition(density, points[-1], rng).point)
    assert stats.kstest([point.vector[0] for point in points], "norm").statistic < 0.025


def test_a_ridge_that_runs_into_a_bound_is_sampled_without_divergences():
    rng, bounds, x = np.random.default_rng(1), SoftBounds(0.0, 0.3), pt.dvector()
    av = bounds.backward(x[0])
    logp = -(((av - 0.05) / 0.1) ** 2 + ((x[1] + av) / 0.002) ** 2) / 2 + bounds.log_jac_det(x[0])
    walls, root = Walls([bounds]), np.array([[0.1, 0], [-0.1, 0.002]])
    density = walls.around(numpy_function([x], [logp, pt.grad(logp, x)]))
    start, options = np.array([[0.05, -0.05]]), {"tune": 60, "chains": 1, "advance": int}
    transition, [point] = warm_up(density, start, root, walls, **options, rng=rng)
    moves = [transition(density, point, rng)]
    for _ in range(5000):
        moves.append(transition(density, moves[-1].point, rng))
    draws, exact = [m.point.vector[0] for m in moves], stats.truncnorm(-0.5, 2.5, 0.05, 0.1)
    assert not any(move.diverging for move in moves)
    assert stats.kstest(draws, exact.cdf).statistic < 0.05
    np.testing.assert_allclose(walls.soft(walls.hard(np.array([-0.1, 2]))), [-0.1, 2])
