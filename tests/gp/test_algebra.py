"""Kernels, conditioning and the marginal likelihood against textbook formulas."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import integrate, stats
from sklearn.gaussian_process.kernels import RBF, Matern, RationalQuadratic

from emucal.errors import InputError
from emucal.gp.exact import JITTER, Exact, Points
from emucal.gp.kernels import NAMED, Additive, Kernel, coincide
from emucal.gp.marginal import Marginal


@dataclass(frozen=True)
class Cauchy(Kernel):
    """A user's own kernel, which gives no slope."""

    alpha: float

    def profile(self, distance, xp=np):
        return (1 + distance / self.alpha) ** -self.alpha


KERNELS = [*NAMED, "matern(0.8)", "matern(3.2)", "power_exponential(1.4)", "cauchy(2)"]
RNG = np.random.default_rng(0)
Z, NEW, Y = RNG.random((12, 2)), RNG.random((4, 2)), RNG.standard_normal((12, 2))
BETA = np.array([3.0, 11.0])


def linear(z):
    return np.column_stack([np.ones(len(z)), z])


@pytest.mark.parametrize("order", [0.5, 0.8, 1.5, 2.5, 3.2, 4.5])
def test_matern_agrees_with_scikit_learn(order):
    found = Kernel.named(f"matern({order})")(Z, NEW, BETA)
    np.testing.assert_allclose(found, Matern(BETA**-0.5, nu=order)(Z, NEW), atol=1e-10)


def test_the_exponential_family():
    found = Kernel.named("squared_exponential")(Z, NEW, BETA)
    np.testing.assert_allclose(found, RBF((2 * BETA) ** -0.5)(Z, NEW))
    found = Kernel.named("power_exponential(1.4)")(Z, NEW, BETA)
    assert found[2, 3] == pytest.approx(np.exp(-BETA @ np.abs(Z[2] - NEW[3]) ** 1.4))


@pytest.mark.parametrize("points", [4, 40])
@pytest.mark.parametrize("stray", [0.0, 1e-6, 1.0])
def test_a_batch_equals_its_members_whether_or_not_they_are_shifted_copies(points, stray):
    rng, kernel = np.random.default_rng(1), Kernel.named("matern52")
    batch = rng.random((points, 2)) + rng.random((3, 1, 2))
    batch[:, 1] = batch[:, 0]
    batch[2, 1] += stray
    each = np.array([kernel(own, own, BETA) for own in batch])
    np.testing.assert_allclose(kernel(batch, batch, BETA) - each, 0, atol=1e-13)
    equal = (batch[:, :, None] == batch[:, None]).all(axis=-1)
    assert (coincide(batch, batch) == equal).all()


@pytest.mark.parametrize("name", ["cubic", "matern(0)", "power_exponential(2.5)", "matern(x)"])
def test_a_wrong_kernel_is_refused(name):
    with pytest.raises(InputError, match="kernel"):
        Kernel.named(name)


@pytest.mark.parametrize("nugget", [0.0, 2.0])
def test_conditioning_is_the_limit_of_a_vague_prior_on_the_mean(nugget):
    kernel = Kernel.named("matern32")
    gp = Exact(kernel, BETA, Points(Z, linear(Z), nugget), Y)

    def prior(a, b):
        return kernel(a, b, BETA) + 1e7 * linear(a) @ linear(b).T

    gain = np.linalg.solve(prior(Z, Z) + nugget * np.eye(12), prior(Z, NEW)).T
    found = gp.project(Points(NEW, linear(NEW), nugget))
    covariance = prior(NEW, NEW) - gain @ prior(Z, NEW)
    np.testing.assert_allclose(found.mean, gain @ Y, atol=1e-5)
    np.testing.assert_allclose(found.variance, np.diag(covariance), atol=1e-5)
    np.testing.assert_allclose(gp.covariance(found, found), covariance, atol=1e-5)


@pytest.mark.parametrize("nugget", [0.0, 2.0])
def test_leave_one_out_equals_leaving_one_out(nugget):
    kernel = Kernel.named("matern52")
    errors, variances = Exact(kernel, BETA, Points(Z, linear(Z), nugget), Y).leave_one_out()
    for row in range(12):
        rest = np.arange(12) != row
        gp = Exact(kernel, BETA, Points(Z[rest], linear(Z[rest]), nugget), Y[rest])
        found = gp.project(Points(Z[~rest], linear(Z[~rest]), nugget))
        np.testing.assert_allclose(errors[row], Y[row] - found.mean[0], atol=1e-8)
        assert variances[row] == pytest.approx(found.variance[0] + nugget + JITTER)


def test_a_kernel_of_one_s_own_is_found_again_by_its_name():
    found = Kernel.named(Cauchy(2.5).name)(Z, NEW, np.full(2, 3.0))
    np.testing.assert_allclose(found, RationalQuadratic(6**-0.5, 2.5)(Z, NEW))


def test_the_additive_kernel_is_a_sum_over_inputs():
    beta = np.array([BETA, [2.0, 7.0], [0.5, 4.0]])
    alone = [Matern(beta[1, k] ** -0.5, nu=2.5)(Z[:, [k]]) * beta[2, k] for k in range(2)]
    expected = (Matern(BETA**-0.5, nu=2.5)(Z) + sum(alone)) / 5.5
    kernel = Additive(Kernel.named("matern52"))
    np.testing.assert_allclose(kernel(Z, Z, beta), expected)
    for own in (kernel, kernel.fixing(Z, beta)):
        np.testing.assert_allclose(own.among(Z, beta)[0], expected[np.triu_indices(12, 1)])


def marginal(name, precision):
    gamma = tuple(precision) if np.ndim(precision) else None
    density = Marginal(Kernel.named(name), 2.0, gamma)
    return density(Z, BETA, np.full(12, 0.1), Z[:, :0], Y, np.mean(precision))


def test_the_marginal_is_a_normal_density():
    matrix = Kernel.named("matern52")(Z, Z, BETA) + 0.1 * np.eye(12)
    expected = stats.multivariate_normal(cov=matrix / 0.7).logpdf(Y.T).sum()
    assert marginal("matern52", 0.7)[0] == pytest.approx(expected)


def test_the_precision_integrates_out():
    found = marginal("matern52", [5.0, 3.0])[0]

    def integrand(precision):
        prior = stats.gamma(5, scale=1 / 3).pdf(precision)
        return np.exp(marginal("matern52", precision)[0] - found) * prior

    assert integrate.quad(integrand, 1e-6, 10, points=[0.3, 1])[0] == pytest.approx(1)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("gamma", "additive"), [(None, False), ((2.0, 1.0), True)])
def test_gradients_match_differences(name, gamma, additive):
    rng, kernel = np.random.default_rng(1), Kernel.named(name)
    additive &= kernel.power == 2
    density = Marginal(Additive(kernel) if additive else kernel, 2.0, gamma)
    beta = np.array([BETA, BETA[::-1], [0.5, 2.0]]) if additive else BETA
    at = [Z, beta, 0.1 + rng.random(12), linear(Z), Y, np.array(0.7)]
    for k, gradient in enumerate(density(*at)[1:]):
        step = 1e-6 * rng.standard_normal(at[k].shape)
        up, down = (density(*at[:k], at[k] + s, *at[k + 1 :])[0] for s in (step, -step))
        assert (up - down) / 2 == pytest.approx((gradient * step).sum(), rel=1e-4)
