"""Whether the ranks of many truths are as a calibrated posterior would give them."""

import numpy as np
from scipy.special import ndtr, ndtri
from scipy.stats import rankdata

# A sound calibration fails the test at most this often. With the four checks of fit, at 0.005
# each, it is corrected or flagged at most one time in twenty.
LEVEL = 0.03
# A truth counts against the posterior once it is outside the central 80%, and counts more the
# further out it is. Past 99.8% it counts no more, so one freak run cannot decide the test.
NEAR, FAR = 0.2, 0.002
SIMULATIONS = 2000


def covered(ranks: np.ndarray, level: float = 0.95) -> np.ndarray:
    """Whether each truth is inside its central interval."""
    return np.abs(2 * ranks - 1) <= level


def _penalties(ranks: np.ndarray) -> np.ndarray:
    """From ranks (..., T, P): each parameter's mean penalty, then the mean of those."""
    tail = np.clip(1 - np.abs(2 * ranks - 1), FAR, NEAR)
    own = np.log(NEAR / tail).mean(axis=-2)
    return np.concatenate([own, own.mean(axis=-1, keepdims=True)], axis=-1)


def p_values(ranks: np.ndarray) -> np.ndarray:
    """For ranks (powers, T, P), the chance (powers,) of so many truths so far into the tails.

    The statistic is the worst of the standardised penalties. Its distribution is simulated from
    uniform ranks that are correlated between parameters as the first power's are.
    """
    _, count, dimension = ranks.shape
    scores = ndtri(rankdata(ranks[0], axis=0) / (count + 1))
    scores /= np.maximum(np.linalg.norm(scores, axis=0), 1e-12)
    root = np.linalg.qr(scores, mode="r")
    normals = np.random.default_rng(0).standard_normal((SIMULATIONS, count, len(root)))
    simulated = _penalties(ndtr(normals @ root).reshape(-1, count, dimension))
    centre, sd = simulated.mean(axis=0), np.maximum(simulated.std(axis=0), 1e-12)
    worst, seen = (((own - centre) / sd).max(axis=-1) for own in (simulated, _penalties(ranks)))
    return (1 + (worst >= seen[:, None]).sum(axis=1)) / (1 + SIMULATIONS)


def first_that_holds(ranks: np.ndarray, p: np.ndarray) -> int:
    """Given the ranks (powers, T, P) and p-values at falling powers, the place of the one to use.

    The first is kept unless it fails the test. Then merely passing is not enough, as a few dozen
    truths would pass with 88% coverage: the mean penalty must also fall to that of uniform ranks,
    or else the p-value must come near the best that any power reaches.
    """
    if p[0] >= LEVEL:
        return 0
    holds = (p >= LEVEL) & ((_penalties(ranks)[:, -1] <= NEAR - FAR) | (p >= p.max() / 2))
    return int(holds.argmax()) if holds.any() else len(p) - 1
