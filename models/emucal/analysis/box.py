"""A box of inputs, filled evenly on each input's own scale."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from scipy.stats import qmc

from emucal.emulators.emulator import Emulator
from emucal.emulators.warps import Logarithm
from emucal.errors import InputError
from emucal.findings import Finding

type Bounds = Mapping[str, Sequence[float]]


@dataclass(frozen=True, eq=False)
class Box:
    """An input whose two bounds are equal is held there."""

    names: tuple[str, ...]
    lower: np.ndarray
    upper: np.ndarray
    logged: np.ndarray  # a mask of the inputs that are uniform in their logarithm

    @classmethod
    def of(cls, bounds: Bounds, log: Collection[str] = ()) -> Box:
        ends = [_ends(name, pair, name in log) for name, pair in bounds.items()]
        if all(low == high for low, high in ends):
            raise InputError("no input is free to vary; give one a lower and a higher bound")
        lower, upper = np.array(ends).T
        return cls(tuple(bounds), lower, upper, np.array([name in log for name in bounds]))

    @classmethod
    def around(cls, emulator: Emulator, bounds: Bounds | None, usual: Bounds | None = None) -> Box:
        """The ``usual`` ranges, by default those of the runs, with ``bounds`` in place of some."""
        usual = ranges(emulator) if usual is None else usual
        for name in bounds or {}:
            if name not in usual:
                raise InputError(f"cannot bound {name!r}; expected one of {', '.join(usual)}")
        return cls.of({**usual, **(bounds or {})}, emulator.log)

    @property
    def free(self) -> np.ndarray:
        """The numbers of the inputs that vary."""
        return np.flatnonzero(self.lower < self.upper)

    @property
    def bounds(self) -> dict[str, list[float]]:
        return dict(zip(self.names, np.c_[self.lower, self.upper].tolist(), strict=True))

    def _even(self, x: np.ndarray) -> np.ndarray:
        return np.where(self.logged, np.log(np.where(self.logged, x, 1.0)), x)

    def points(self, unit: np.ndarray) -> np.ndarray:
        """The inputs (m, d) at points (m, free) of the unit cube."""
        low, high = self._even(self.lower), self._even(self.upper)
        even = np.tile(low, (len(unit), 1))
        even[:, self.free] += unit * (high - low)[self.free]
        return np.clip(Logarithm(self.logged).inverse(even), self.lower, self.upper)

    def unit(self, x: np.ndarray) -> np.ndarray:
        """The inverse of :meth:`points`. What lies outside the box is moved onto its faces."""
        low, high = self._even(self.lower), self._even(self.upper)
        even = self._even(np.clip(x, self.lower, self.upper))
        return (even - low)[:, self.free] / (high - low)[self.free]

    def fill(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.points(sobol_points(count, len(self.free), rng))

    def judge(self, emulator: Emulator) -> list[Finding]:
        """A failure if the box reaches beyond the emulator's runs."""
        ends = [self.bounds.get(name, usual) for name, usual in ranges(emulator).items()]
        outside = emulator.outside(np.transpose(ends)).any(axis=0)
        if not outside.any():
            return []
        names = ", ".join(np.array(emulator.runs.inputs)[outside])
        text = f"The bounds on {names} reach beyond the runs, where the emulator extrapolates."
        return [Finding("emulator", text, "Narrow them, or add runs there.")]


def ranges(emulator: Emulator) -> dict[str, Sequence[float]]:
    """Each input's least and greatest value among the runs."""
    return dict(zip(emulator.runs.inputs, np.transpose(emulator.bounds).tolist(), strict=True))


def sobol_points(count: int, dimensions: int, rng: np.random.Generator) -> np.ndarray:
    """The start of a scrambled Sobol sequence, which is most even at powers of two."""
    return qmc.Sobol(dimensions, rng=rng).random_base2(math.ceil(math.log2(count)))[:count]


def check_count(name: str, value: int, least: int, most: int) -> None:
    if not isinstance(value, Integral) or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, got {value!r}")


def _ends(name: str, pair: Sequence[float], logged: bool) -> tuple[float, float]:
    try:
        low, high = np.asarray(pair, dtype=float).reshape(2).tolist()
    except (TypeError, ValueError):
        raise InputError(f"the bounds on {name} must be two numbers, got {pair!r}") from None
    if not -np.inf < low <= high < np.inf:
        raise InputError(
            f"the bounds on {name} must be finite and in order, got {low:.12g}, {high:.12g}"
        )
    if logged and low <= 0:
        raise InputError(f"{name} is on a log scale, but has the lower bound {low:.12g}")
    return low, high
