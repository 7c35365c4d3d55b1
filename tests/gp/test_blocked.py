import numpy as np
import pytest

from emucal.gp.blocked import Blocked
from emucal.gp.exact import JITTER, Exact, Points
from emucal.gp.kernels import Kernel
from emucal.gp.partition import Partition
from emucal.simulators import design

BETA = np.array([9.0, 2.0])


def points(z, nugget=0.0):
    return Points(z, np.column_stack([np.ones(len(z)), z[:, 0]]), nugget)


class BlockedKernel:
    """The prior that the approximation conditions, written out densely for :class:`Exact`."""

    def __init__(self, gp):
        self.gp = gp

    def __call__(self, a, b, beta, xp=np):
        kernel, anchors, find = self.gp.kernel, self.gp._anchors, self.gp.partition.find
        solved = np.linalg.solve(kernel(anchors, anchors, beta), kernel(anchors, b, beta))
        spanned = kernel(a, anchors, beta) @ solved
        return np.where(find(a)[:, None] == find(b), kernel(a, b, beta), spanned)

    def among(self, z, beta):
        return self(z, z, beta)[np.triu_indices(len(z), 1)], None


@pytest.mark.parametrize("nugget", [0.0, np.linspace(0.1, 0.6, 61)])
def test_it_equals_dense_algebra_under_its_own_prior(nugget):
    z, new = design(61, 2, seed=1), points(design(30, 2, seed=2))
    y = np.sin(z @ [[5, 1], [2, 7]])
    gp = Blocked(Kernel.named("matern32"), BETA, points(z, nugget), y, 5, BETA)
    dense = Exact(BlockedKernel(gp), BETA, points(z, nugget), y)
    found, expected = gp.project(new), dense.project(new)
    # An anchor's residual is divided by the jitter, and its rounding error with it.
    rounding = np.finfo(float).eps / (JITTER + np.min(nugget)) * np.abs(dense.alpha).max()
    errors, variances = gp.leave_one_out()
    for alpha in (gp.alpha, errors / variances[:, None]):
        np.testing.assert_allclose(alpha, dense.alpha, rtol=1e-4, atol=rounding)
    for a, b in [
        (gp.terms, dense.terms),
        (found.mean, expected.mean),
        (found.variance, expected.variance),
        (gp.covariance(found, found), dense.covariance(expected, expected)),
        (variances, dense.leave_one_out()[1]),
    ]:
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("kernel", ["squared_exponential", "matern12"])
def test_on_a_grid_it_interpolates_and_stays_positive(kernel):
    z = np.stack(np.meshgrid(*[np.linspace(0, 1, 25)] * 2), axis=-1).reshape(-1, 2)
    y = np.sin(4 * z[:, :1] + z[:, 1:])
    gp = Blocked(Kernel.named(kernel), BETA, points(z), y, 20, BETA)
    found = gp.project(points(np.vstack([z, 0.5 + 0.05 * design(300, 2, seed=1)])))
    np.testing.assert_allclose(found.mean[: len(z)], y, atol=1e-5)
    assert found.variance[: len(z)].max() < 2 * JITTER
    assert np.linalg.eigvalsh(gp.covariance(found, found)).min() > -JITTER / 10


def test_with_noise_every_run_counts():
    z, new = design(1500, 2, seed=1), points(design(200, 2, seed=2))
    y = np.sin(4 * z[:, :1]) + np.random.default_rng(0).normal(0, 0.3, (1500, 1))
    given = (Kernel.named("squared_exponential"), BETA, points(z, 0.09), y)
    found, exact = Blocked(*given, 20, BETA).project(new), Exact(*given).project(new)
    assert (np.abs(found.mean - exact.mean)[:, 0] < 0.05 * np.sqrt(exact.variance)).all()
    np.testing.assert_allclose(found.variance, exact.variance, rtol=0.02)


def test_the_mean_moves_little_from_draw_to_draw():
    z, new, kernel = design(400, 2, seed=1), design(200, 2, seed=2), Kernel.named("matern32")
    y, true = (np.abs(x - 0.4).sum(axis=1, keepdims=True) for x in (z, new))
    a, b = (
        Blocked(kernel, np.array(beta), points(z), y, 20, np.ones(2)).project(points(new)).mean
        for beta in ([1.0, 1.1], [1.1, 1.0])
    )
    assert np.std(a - b) < 0.2 * np.std(a - true)


def test_blocks_are_even_and_follow_the_length_scales():
    z = design(103, 2, seed=1)
    partition = Partition(z, np.array([1.0, 1e-9]), 10)
    assert sorted(np.concatenate(partition.blocks)) == list(range(103))
    for k, rows in enumerate(partition.blocks):
        assert len(rows) in (9, 10)
        assert np.ptp(z[rows, 0]) < 0.1
        assert (partition.find(z[rows]) == k).all()
