"""The log marginal likelihood of a GP's runs, with its gradient in closed form."""

import math
from typing import Any

import numpy as np

from emucal.gp.exact import Exact, Points
from emucal.gp.kernels import Kernel
from emucal.gp.vecchia import Vecchia


def log_marginal(
    z: np.ndarray,
    beta: np.ndarray,
    nugget: np.ndarray,
    precision: np.ndarray,
    trend: np.ndarray,
    y: np.ndarray,
    kernel: np.ndarray,
    count: np.ndarray,
    *,
    solver: type[Exact | Vecchia] = Exact,
) -> tuple[float | np.ndarray, ...]:
    """The value, then its gradients in the first four arguments.

    Parameters
    ----------
    z : (n, d) array
    beta : (d,) array
    nugget : scalar or (n,) array
    precision : scalar or (2,) array
        The GP's precision (lambda), or the shape and rate of a gamma prior on it, under which
        it is integrated out.
    trend : (n, q) array
        The mean's regressors. Their coefficients are integrated out under a flat prior.
    y : (n, k) array
    kernel : array
        A :attr:`Kernel.code`.
    count : scalar
        How many independent functions the columns of ``y`` amount to.
    """
    try:
        gp = solver(Kernel.from_code(kernel), beta, Points(z, trend, nugget), y, keep=True)
    except np.linalg.LinAlgError:
        return -np.inf, *map(np.zeros_like, (z, beta, nugget, precision))
    log_det, quadratic, dof = gp.terms
    half = count * dof / 2
    value = -count * log_det / 2 - half * math.log(2 * math.pi)
    if precision.ndim:
        shape, rate = precision
        value += shape * math.log(rate) + math.lgamma(shape + half) - math.lgamma(shape)
        value -= (shape + half) * math.log(rate + quadratic / 2)
        by_quadratic, by_precision = -(shape + half) / (2 * rate + quadratic), np.zeros(2)
    else:
        value += half * np.log(precision) - precision * quadratic / 2
        by_quadratic, by_precision = -precision / 2, half / precision - quadratic / 2
    by_z, by_beta, by_nugget = gp.gradient(-count / 2, by_quadratic)
    return value, by_z, by_beta, by_nugget if nugget.ndim else by_nugget.sum(), by_precision


def vecchia_log_marginal(*arguments: Any) -> tuple[float | np.ndarray, ...]:
    """:func:`log_marginal` in Vecchia's approximation, for runs in ``vecchia_order``."""
    return log_marginal(*arguments, solver=Vecchia)
