"""An emulator with every choice made: all that is needed to fit it again to other runs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from emucal.emulators.layers import NOISE_WAVES, Layer, Monotone, noise_features
from emucal.emulators.specs import Mean
from emucal.folds import some_rows
from emucal.gp.blocked import Blocked
from emucal.gp.exact import Exact, Points
from emucal.gp.kernels import Kernel
from emucal.gp.vecchia import vecchia_order
from emucal.priors import Prior
from emucal.spec import Spec

type Values = Mapping[str, Any]

# Hyperparameters are learned from at most this many runs, by the exact likelihood or by
# Vecchia's. Predictions use them all.
FIT_RUNS, VECCHIA_RUNS = 1000, 4096
# So many runs for each of its coefficients leave a gentle warp little freedom.
PINNING_RUNS = 10


class Approximation(Spec):
    neighbours: int
    beta: tuple[float, ...]  # a first estimate, which shapes the blocks


class Form(Spec):
    """The structure of one GP. ``Values`` are one setting of its hyperparameters."""

    kernel: str
    mean: Mean
    nugget: bool
    priors: dict[str, Prior]
    scaled: bool = True  # whether its weights are standardised
    widen: float = 1.0  # multiplies predictive variances that cross-validation found too small
    layer: Layer | None = None  # warps the inputs
    held: tuple[tuple[float, ...], ...] | None = None  # its coefficients, if they are not sampled
    uneven: bool = False  # whether the nugget depends on the inputs
    count: float = 1.0  # how many independent functions its weights amount to
    approximation: Approximation | None = None

    @property
    def flexible(self) -> bool:
        """Whether it samples whole functions of the inputs besides the output."""
        return (self.layer is not None and self.held is None) or self.uneven

    @property
    def deep(self) -> bool:
        """Whether its layer is so free that the posterior is far from normal."""
        return self.layer is not None and self.layer.style not in ("gentle", "turned", "ridge")

    @property
    def layer_variable(self) -> str:
        """The name of its layer's coefficients in the model and the posterior."""
        return f"{self.layer.style}_warp" if self.layer else ""

    def summary(self) -> dict[str, Any]:
        """Its choices, as a table of candidates lists them."""
        warp: str = self.layer.style if self.layer else "none"
        if getattr(self.layer, "knots", None) is not None:
            warp += ", over ranks"
        noise = {"nugget": self.nugget, "uneven_noise": self.uneven}
        return {"kernel": self.kernel, "mean": self.mean, **noise, "warp": warp}

    def functions(self, weights: np.ndarray) -> float:
        """Its ``count``, which some of its weights alone may not reach."""
        return min(self.count, float(weights.shape[1]))

    def over(self, u: np.ndarray) -> Form:
        """The same form for the runs at ``u``, on whose ranks its layer may depend."""
        if isinstance(self.layer, Monotone) and self.layer.knots is not None:
            return self.but(layer=self.layer.ranked(u))
        return self

    def looseness(self, u: np.ndarray) -> float:
        """The runs that its layer's coefficients need, over those at ``u``."""
        coefficients = math.prod(self.layer.shape(u.shape[1])) if self.layer else 0
        return PINNING_RUNS * coefficients / len(u)

    def pinned(self, u: np.ndarray) -> bool:
        """Whether the runs, counted once for each function, are many for its layer."""
        return self.looseness(u) <= self.count

    def fitted_rows(self, u: np.ndarray) -> np.ndarray:
        """The runs that Step A's likelihood sees, in its order."""
        if self.approximation is None:
            return some_rows(len(u), FIT_RUNS)
        return vecchia_order(u, np.array(self.approximation.beta), VECCHIA_RUNS)

    def trend(self, u: Any, xp: Any = np) -> Any:
        """The regressors of the mean at the scaled inputs ``u`` (m, d)."""
        ones = xp.ones_like(u[:, :1])
        if self.mean == "linear":
            return xp.concatenate([ones, u - 0.5], axis=1)
        return ones if self.mean == "constant" else u[:, :0]

    def coefficients(self, inputs: Any) -> dict[str, tuple[Any, int]]:
        """The shapes of the standard normal hyperparameters that :meth:`points` needs."""
        shapes = {"unevenness": (inputs, NOISE_WAVES)} if self.uneven else {}
        if self.layer and self.held is None:
            shapes[self.layer_variable] = self.layer.shape(inputs)
        return shapes

    def features(self, u: Any, xp: Any = np) -> dict[str, Any]:
        """The part of :meth:`points` that no hyperparameter changes."""
        found = {"noise_features": noise_features(u, xp)} if self.uneven else {}
        if self.layer is None:
            return found
        features = self.layer.features(u, xp)
        if self.held is None:
            return found | {"layer_features": features}
        return found | {"warped": self.layer.apply(np.array(self.held), u, features, xp)}

    def points(self, values: Values, u: Any, xp: Any = np, features: Any = None) -> Points:
        """What the kernel sees of ``u``. Step A's model and every prediction go through here."""
        features = features or self.features(u, xp)
        z, nugget = features.get("warped", u), values.get("nugget", 0.0)
        if self.layer and self.held is None:
            z = self.layer.apply(values[self.layer_variable], u, features["layer_features"], xp)
        if self.uneven:
            terms = features["noise_features"] * values["unevenness"]
            nugget = nugget * xp.exp(terms.sum(axis=(1, 2)))
        return Points(z, self.trend(u, xp), nugget)

    def condition(
        self, values: Values, u: np.ndarray, y: np.ndarray, features: Any = None
    ) -> Exact | Blocked:
        points = self.points(values, u, np, features)
        given = (Kernel.named(self.kernel), values["beta"], points, y)
        if self.approximation is None:
            return Exact(*given)
        return Blocked(*given, self.approximation.neighbours, np.array(self.approximation.beta))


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


def typical(draws: Mapping[str, np.ndarray], representative: int | None) -> Values:
    """What case 2 holds fixed: the medians of ``draws`` (draw, ...), or one of the draws.

    The median of sampled warps need not fit the runs, so a ``representative`` stands for it.
    """
    if representative is None:
        return {name: np.median(own, axis=0) for name, own in draws.items()}
    return {name: own[representative] for name, own in draws.items()}


def effective_count(weights: np.ndarray) -> float:
    """How many independent functions of equal variance these columns amount to.

    Counting a hundred minute components as a hundred replicates would pin the shared
    hyperparameters down falsely. This is Satterthwaite's number, for their sum of squares.
    """
    products = weights.T @ weights
    return float(products.trace() ** 2 / (products**2).sum()) if len(products) > 1 else 1.0
