import numpy as np
import pytensor.tensor as pt
from scipy import stats

from emucal.sampling.graphs import numpy_function
from emucal.sampling.hmc import Transition, warm_up
from emucal.stellar.cluster.bounds import SoftBounds, Walls


def test_a_ridge_that_runs_into_a_bound_is_sampled_without_divergences():
    rng, bounds, x = np.random.default_rng(1), SoftBounds(0.0, 0.3), pt.dvector()
    av = bounds.backward(x[0])
    logp = -(((av - 0.05) / 0.1) ** 2 + ((x[1] + av) / 0.002) ** 2) / 2 + bounds.log_jac_det(x[0])
    walls, root = Walls([bounds]), np.array([[0.1, 0], [-0.1, 0.002]])
    density = walls.around(numpy_function([x], [logp, pt.grad(logp, x)]))
    transition, start = Transition(root, walls=walls), np.array([0.05, -0.05])
    [point] = warm_up(density, transition, [start], tune=60, rng=rng, advance=int)[-1]
    moves = [transition(density, point, rng)]
    for _ in range(5000):
        moves.append(transition(density, moves[-1].point, rng))
    draws, exact = [m.point.vector[0] for m in moves], stats.truncnorm(-0.5, 2.5, 0.05, 0.1)
    assert not any(move.diverging for move in moves)
    assert stats.kstest(draws, exact.cdf).statistic < 0.05
    np.testing.assert_allclose(walls.soft(walls.hard(np.array([-0.1, 2]))), [-0.1, 2])
