"""What a warp's own uncertainty adds to predictions, and whether it may be held at its mode."""

from collections.abc import Callable

import numpy as np

from emucal.emulators.plan import Form, Values
from emucal.emulators.step_a import posterior_mode
from emucal.gp.exact import JITTER
from emucal.sampling.density import Density
from emucal.sampling.laplace import STEP, covariance_root

# A warp is held only if its error adds at most this multiple of the variance given the warp.
# The first-order estimate runs low, so one function with few runs is allowed all of it.
MAX_DOUBT = 2.0
DIRECTIONS, POINTS = 16, 200


def spread_of(
    function: Callable[[Values], np.ndarray], density: Density, mode: np.ndarray
) -> np.ndarray:
    """(m,) the posterior variance of a ``function``'s (m, k) values, summed over k, to first order.

    Random directions stand in for all axes of the Laplace approximation.
    """
    normals = np.random.default_rng(0).standard_normal((DIRECTIONS, len(mode)))
    steps = STEP * normals @ covariance_root(density, mode).T
    centre = function(density.constrain(mode))
    slopes = np.array([function(density.constrain(mode + step)) - centre for step in steps]) / STEP
    return (slopes**2).sum(axis=2).mean(axis=0)


def hold_if_safe(
    form: Form, u: np.ndarray, weights: np.ndarray, start: Values | None
) -> tuple[Form, Values]:
    """``form``, with its warp held if the runs fix it well enough, and the unconstrained mode.

    Holding makes both steps several times quicker. A form that comes held stays held, at its new
    mode and with the allowance that it has.
    """
    rows, free = form.fitted_rows(u), form.but(held=None)
    u, weights = u[rows], weights[rows]
    density, mode = posterior_mode(free, u, weights, start)
    peak = density.unpack(mode)
    held = form.but(held=tuple(map(tuple, peak[form.layer_variable].tolist())))
    if form.held is not None:
        return held, peak
    doubt = 0.0 if form.pinned(u) else _doubt(free, density, mode, u, weights)
    if doubt > MAX_DOUBT:
        return form, peak
    allowance = MAX_DOUBT * min(1 / form.count, form.looseness(u))
    return held.but(widen=form.widen * (1 + max(doubt, allowance))), peak


def _doubt(
    form: Form, density: Density, mode: np.ndarray, u: np.ndarray, weights: np.ndarray
) -> float:
    """The variance of the mean over the variance at the mode, averaged across the unit cube."""
    new = np.random.default_rng(0).random((POINTS, u.shape[1]))

    def mean(values: Values) -> np.ndarray:
        return form.condition(values, u, weights).project(form.points(values, new)).mean

    values = density.constrain(mode)
    gp, points = form.condition(values, u, weights), form.points(values, new)
    relative = gp.project(points).variance + points.nugget + JITTER
    variance = relative * gp.terms.quadratic / gp.terms.dof
    return float((spread_of(mean, density, mode) / variance).mean())
