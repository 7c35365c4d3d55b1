"""The posterior mode, and the normal approximation around it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

type LogDensity = Callable[[np.ndarray], tuple[float, np.ndarray]]

# Wide, because a nearly singular GP's gradient carries rounding noise.
STEP = 0.02
# No direction is given an sd above this, in the unconstrained (mostly logarithmic) space.
MAX_SD = 3.0


class Mode(NamedTuple):
    vector: np.ndarray
    log_density: float


def find_mode(density: LogDensity, starts: Iterable[np.ndarray], *, steps: int = 200) -> Mode:
    """The highest point that L-BFGS reaches from any of ``starts``."""

    def climb(start: np.ndarray) -> Mode:
        first, slope = density(start)
        if not len(start) or not np.isfinite(first):
            return Mode(start, first)

        def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = density(vector)
            # The line search gives up at an infinity, but backs away from a large number.
            drop = first - value if np.isfinite(value) else 1e3 + np.abs(slope).sum()
            return drop, -gradient

        options = {"maxiter": steps, "ftol": 1e-6, "gtol": 1e-2, "maxcor": 30, "maxls": 12}
        found = minimize(loss, start, jac=True, method="L-BFGS-B", options=options)
        return Mode(found.x, first - found.fun)

    return max(map(climb, starts), key=lambda mode: mode.log_density)


def covariance_root(density: LogDensity, mode: np.ndarray) -> np.ndarray:
    """A matrix whose product with its transpose is the inverse of the curvature at ``mode``."""
    steps = STEP * np.eye(len(mode))
    rows = [density(mode - step)[1] - density(mode + step)[1] for step in steps]
    curvature = np.reshape(rows, steps.shape) / (2 * STEP)
    values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
    return vectors / np.sqrt(np.maximum(np.abs(values), MAX_SD**-2))
