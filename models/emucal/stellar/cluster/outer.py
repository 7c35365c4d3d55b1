"""How many Step-A draws case 3 needs.

:mod:`emucal.sampling.cut` samples under each outer draw and compares the results. A cluster's
density costs too much for that, so each draw's effect is predicted from its gradient instead.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from emucal.sampling.cut import OUTER_ERROR
from emucal.sampling.laplace import LogDensity
from emucal.stellar.cluster.chains import Point
from emucal.stellar.cluster.emulated import FIRST_ROUND

# The effect of a Step-A draw is measured at this many points of the posterior.
PROBES = 12


class OuterDraws:
    """The effects of Step-A draws on a posterior with the covariance ``root @ root.T``.

    Parameters
    ----------
    given : callable
        The log density under a Step-A draw.
    probes : sequence of Point
        Drawn under the median. Without any, no draw has an effect.
    main : int
        The number of leading variables whose precision matters.
    """

    def __init__(
        self,
        given: Callable[[int], LogDensity],
        probes: Sequence[Point],
        root: np.ndarray,
        main: int,
    ) -> None:
        self._given, self._probes, self._root, self._main = given, probes, root, main
        self._shifts: dict[int, np.ndarray] = {}

    def shift(self, draw: int) -> np.ndarray:
        """(d,): how far a draw moves the posterior's mean, to first order."""
        if draw not in self._shifts:
            density, pull = self._given(draw), np.zeros(len(self._root))
            for point in self._probes:
                pull += (density(point.vector)[1] - point.gradient) / len(self._probes)
            self._shifts[draw] = self._root @ (pull @ self._root)
        return self._shifts[draw]

    def spread(self, draws: Sequence[int]) -> float:
        """The largest sd, among ``draws``, of a main variable's shift; in posterior sds."""
        if len(draws) < 2:
            return 0.0
        sd = np.std([self.shift(draw) for draw in draws], axis=0, ddof=1)
        return float((sd / np.linalg.norm(self._root, axis=1))[: self._main].max(initial=0))

    def choose(self, available: int, *, chains: int, most: int) -> np.ndarray:
        """(chains, ``most`` or fewer): enough draws to leave ``OUTER_ERROR`` in the means."""
        # The same order every time, so that a series of clusters shares the work of each draw.
        order = np.random.default_rng(0).permutation(available)
        wanted = max(FIRST_ROUND, (self.spread(order[:FIRST_ROUND].tolist()) / OUTER_ERROR) ** 2)
        each = min(math.ceil(wanted / chains), most, available // chains)
        return np.resize(order, (chains, max(each, 1)))
