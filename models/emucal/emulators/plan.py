"""An emulator with every choice made: all that is needed to fit it again to other runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from emucal.emulators.specs import Mean
from emucal.gp.exact import Exact, Points
from emucal.gp.kernels import Kernel
from emucal.priors import Prior
from emucal.spec import Spec

type Values = Mapping[str, Any]


class Form(Spec):
    """The structure of one GP. ``Values`` are one setting of its hyperparameters."""

    kernel: str
    mean: Mean
    nugget: bool
    priors: dict[str, Prior]
    scaled: bool = True  # whether its weights are standardised
    widen: float = 1.0  # multiplies predictive variances that cross-validation found too small

    def trend(self, u: Any, xp: Any = np) -> Any:
        """The regressors of the mean at the scaled inputs ``u`` (m, d)."""
        ones = xp.ones_like(u[:, :1])
        if self.mean == "linear":
            return xp.concatenate([ones, u - 0.5], axis=1)
        return ones if self.mean == "constant" else u[:, :0]

    def points(self, values: Values, u: Any, xp: Any = np) -> Points:
        """What the kernel sees of ``u``. Step A's model and every prediction go through here."""
        return Points(u, self.trend(u, xp), values.get("nugget", 0.0))

    def condition(self, values: Values, u: np.ndarray, y: np.ndarray) -> Exact:
        return Exact(Kernel.named(self.kernel), values["beta"], self.points(values, u), y)


class Plan(Spec):
    """
    Attributes
    ----------
    basis : {"outputs", "joint", "by_output"}
        The weights are the outputs themselves, or principal components.
    components : int
        The number of weights.
    forms : tuple of Form
        One for each of the first weights; the last is shared by all that remain.
    """

    basis: Literal["outputs", "joint", "by_output"]
    components: int
    forms: tuple[Form, ...]
    noisy: bool | None
    scale: bool
    log: tuple[str, ...]

    def groups(self, components: int) -> list[slice]:
        """The weights that each GP models, when the runs support ``components`` of them."""
        starts = list(range(min(len(self.forms), components)))
        return [slice(*pair) for pair in zip(starts, [*starts[1:], components], strict=True)]


def effective_count(weights: np.ndarray) -> float:
    """How many independent functions of equal variance these orthogonal weights amount to.

    Counting a hundred minute components as a hundred replicates would pin the shared
    hyperparameters down falsely.
    """
    power = (weights**2).sum(axis=0)
    return float(power.sum() ** 2 / (power**2).sum()) if len(power) > 1 else 1.0
