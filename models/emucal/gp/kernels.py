"""Correlation functions, with one inverse squared length scale ``beta`` for each input.

Each is written once against an array namespace ``xp``: NumPy or ``pytensor.tensor``.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from emucal.errors import InputError

FAMILIES = ("power_exponential", "matern")
NAMED = {
    "squared_exponential": ("power_exponential", 2.0),
    "matern92": ("matern", 4.5),
    "matern52": ("matern", 2.5),
    "matern32": ("matern", 1.5),
    "matern12": ("matern", 0.5),
}
# Beyond this order the Bessel function overflows, and the kernel is squared exponential anyway.
MAX_ORDER = 20
# With more pairs of points than this in each member, a batch is quicker one member at a time.
LOOP_PAIRS = 1000


@dataclass(frozen=True)
class Kernel:
    """``exp(-sum(beta |d|^order))``, or the Matern function of ``sqrt(sum(beta d^2))``."""

    family: str
    order: float

    @classmethod
    def named(cls, name: str) -> "Kernel":
        """Read a name in ``NAMED``, ``"matern(3.2)"`` or ``"power_exponential(1.5)"``."""
        text = name.strip().lower().replace("-", "_")
        if text in NAMED:
            return cls(*NAMED[text])
        family, _, order = text.removesuffix(")").partition("(")
        if family not in FAMILIES or not order.replace(".", "", 1).isdecimal():
            raise InputError(
                f"no kernel {name!r}; expected {', '.join(NAMED)}, "
                "matern(ORDER) or power_exponential(POWER)"
            )
        limit = MAX_ORDER if family == "matern" else 2
        if not 0 < float(order) <= limit:
            raise InputError(f"the {family} kernel takes a value in (0, {limit}], got {order}")
        return cls(family, float(order))

    @property
    def code(self) -> np.ndarray:
        """The kernel as model data, so that one compiled model serves them all."""
        return np.array([FAMILIES.index(self.family), self.order])

    @classmethod
    def from_code(cls, code: np.ndarray) -> "Kernel":
        return cls(FAMILIES[int(code[0])], float(code[1]))

    @property
    def power(self) -> float:
        return 2.0 if self.family == "matern" else self.order

    def __call__(self, a: Any, b: Any, beta: Any, xp: Any = np) -> Any:
        """Correlations (..., m, n) between the points ``a`` (..., m, d) and ``b`` (..., n, d).

        A batch whose members all give the same matrix may come back with length one.
        """
        if xp is np:
            a, b = _first_if_shifted(a, b)
        return self.profile(self.distance(a, b, beta, xp), xp)

    def distance(self, a: Any, b: Any, beta: Any, xp: Any = np) -> Any:
        """``sum(beta |a - b|^power)``."""
        if xp is not np:
            return (beta * abs(a[..., :, None, :] - b[..., None, :, :]) ** self.power).sum(-1)
        if self.power == 2 and a.ndim == b.ndim == 2:
            return cdist(a * np.sqrt(beta), b * np.sqrt(beta), "sqeuclidean")
        if a.ndim == b.ndim == 3 and len(a) == len(b) and a.shape[1] * b.shape[1] > LOOP_PAIRS:
            return np.array([self.distance(*pair, beta) for pair in zip(a, b, strict=True)])
        return sum(
            weight * np.abs(a[..., :, None, k] - b[..., None, :, k]) ** self.power
            for k, weight in enumerate(beta)
        )

    def profile(self, distance: Any, xp: Any = np) -> Any:
        """The correlation at a given :meth:`distance`."""
        if self.family == "power_exponential":
            return xp.exp(-distance)
        return _matern(self.order, self._scaled(distance, xp), xp)

    def _scaled(self, distance: Any, xp: Any = np) -> Any:
        """The Matern function's argument, kept off zero, where a root has no derivative."""
        return xp.sqrt(2 * self.order * distance + 1e-26)

    def slope(self, distance: np.ndarray, correlation: np.ndarray) -> np.ndarray:
        """The derivative of :meth:`profile`, given its value."""
        if self.family == "power_exponential":
            return -correlation
        order, s = self.order, self._scaled(distance)
        if order > 1:
            # It is the Matern function of one order less, which shares the exponential if any.
            if order % 1 == 0.5:
                rougher = correlation / _polynomial(order, s) * _polynomial(order - 1, s)
            else:
                rougher = _matern(order - 1, s, np)
            return -order / (2 * order - 2) * rougher
        if order == 0.5:
            steep = correlation / s
        else:
            steep = (
                2 ** (1 - order) / math.gamma(order) * s ** (order - 1) * special.kv(order - 1, s)
            )
        # Rough kernels have no derivative where points coincide, and nothing to move there.
        return np.where(distance > 0, -order * steep, 0.0)

    def pullback(
        self, z: np.ndarray, beta: np.ndarray, by_distance: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Gradients in ``z`` (n, d) and ``beta``, from a symmetric one in ``distance(z, z)``."""
        if self.power == 2:
            z = z - z[0]
            pull = by_distance.sum(axis=1)[:, None] * z - by_distance @ z
        else:
            pull = np.empty_like(z)
            for k, column in enumerate(z.T):
                gap = column[:, None] - column
                size = np.where(gap == 0, 1.0, np.abs(gap))
                pull[:, k] = (by_distance * gap * size ** (self.power - 2)).sum(axis=1)
        return 2 * self.power * beta * pull, 2 * (z * pull).sum(axis=0)


def coincide(a: Any, b: Any, xp: Any = np) -> Any:
    """The mask (..., m, n) of the pairs of points that are equal; see :meth:`Kernel.__call__`."""
    if xp is np:
        a, b = _first_if_shifted(a, b)
    return Kernel.named("squared_exponential").distance(a, b, xp.ones(a.shape[-1]), xp) <= 0


def _first_if_shifted(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One member for a whole batch (B, m, d) of points paired with themselves, if that suffices.

    In calibration the members differ by their parameters, which move all their points alike.
    """
    if a is b and a.ndim == 3 and np.ptp(a - a[:, :1], axis=0).max(initial=0.0) < 1e-14:
        return a[:1], a[:1]
    return a, b


def _matern(order: float, s: Any, xp: Any) -> Any:
    if order % 1 != 0.5:
        bessel = special.kv if xp is np else xp.kv
        return 2 ** (1 - order) / math.gamma(order) * s**order * bessel(order, s)
    return _polynomial(order, s) * xp.exp(-s)


def _polynomial(order: float, s: Any) -> Any:
    """What multiplies ``exp(-s)`` at a half-integer order (Rasmussen and Williams 4.16)."""
    degree, total = int(order), 1.0
    if degree:
        total = 2**degree / math.perm(2 * degree, degree) * s
        # In place for arrays: fresh memory costs more than the arithmetic.
        for k in range(degree - 1, 0, -1):
            total += 2**k * math.comb(degree, k) / math.perm(2 * degree, k)
            total *= s
        total += 1
    return total
