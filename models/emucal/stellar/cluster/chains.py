"""Hamiltonian Monte Carlo that keeps its tuning when the density changes, and jumps between modes.

Case 3 needs a chain under each of many Step-A draws. Their posteriors are alike, so one warm-up
serves them all, which a library's NUTS cannot offer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emucal.sampling.laplace import LogDensity
from emucal.stellar.cluster.bounds import Walls

TARGET_ACCEPT = 0.82
# A trajectory's mean length, in sds. Past a quarter of an orbit, draws are uncorrelated.
LENGTH, MOST_STEPS = 2.0, 24
# The metric is estimated again when these shares of the warm-up are done.
WINDOWS = (0.25, 0.5, 0.8)
DIVERGENT = 1000.0
# The main variables have the least normal posteriors, so they are moved this much further.
STRETCH = 1.6
# This share of transitions ends in a normal jump along the first variable, of this many sds.
RIDGE_SHARE, RIDGE_SDS = 0.3, 2.5
# And each in a jump for every other mode, up to this many.
MOST_JUMPS = 3


class Point(NamedTuple):
    vector: np.ndarray
    log_density: float
    gradient: np.ndarray

    @classmethod
    def at(cls, density: LogDensity, vector: np.ndarray) -> "Point":
        return cls(vector, *density(vector))


class Move(NamedTuple):
    point: Point
    acceptance_rate: float
    diverging: bool
    n_steps: int


@dataclass
class Transition:
    """A trajectory and perhaps jumps, which leave any density unchanged."""

    root: np.ndarray  # (d, d), of the posterior's covariance
    modes: np.ndarray  # (m, d)
    walls: Walls  # of the first variables, which are the main ones
    step: float = 0.4

    def _stretched(self) -> np.ndarray:
        axes = np.linalg.qr(self.root[: self.walls.count].T)[0]
        return self.root + (STRETCH - 1) * self.root @ axes @ axes.T

    def __call__(self, density: LogDensity, point: Point, rng: np.random.Generator) -> Move:
        # Some steps are much shorter, so that the narrow parts of the posterior are reached too.
        step = self.step * (rng.uniform(0.8, 1.2) if rng.random() < 0.85 else 0.4)
        count = int(np.clip(np.ceil(LENGTH * rng.uniform(0.3, 1.3) / self.step), 1, MOST_STEPS))
        momentum, root = rng.standard_normal(len(self.root)), self._stretched()
        start, end = point.log_density - momentum @ momentum / 2, point
        for _ in range(count):
            momentum = momentum + step / 2 * end.gradient @ root
            vector, momentum = self.walls.drift(end.vector, momentum, root, step)
            end = Point.at(density, vector)
            momentum = momentum + step / 2 * end.gradient @ root
            gain = end.log_density - momentum @ momentum / 2 - start
            if diverging := not gain > -DIVERGENT:
                break
        chance = 0.0 if diverging else float(np.exp(min(gain, 0)))
        point = end if rng.random() < chance else point
        if rng.random() < RIDGE_SHARE:
            point = _metropolis(density, point, self._along_ridge(point.vector, rng), rng)
        for _ in range(min(len(self.modes) - 1, MOST_JUMPS)):
            if (there := self._at_another_mode(point.vector, rng)) is not None:
                point = _metropolis(density, point, there, rng)
        return Move(point, chance, diverging, count)

    def _along_ridge(self, vector: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # How every variable moves, on average, when the first moves by one sd.
        ridge = self.root @ self.root[0] / np.linalg.norm(self.root[0])
        return vector + RIDGE_SDS * rng.standard_normal() * ridge

    def _at_another_mode(self, vector: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
        """The same offset from another mode as from the nearest; ``None`` if no jump leads back."""
        here = self._nearest_mode(vector)
        other = (here + rng.integers(1, len(self.modes))) % len(self.modes)
        there = vector + self.modes[other] - self.modes[here]
        return there if self._nearest_mode(there) == other else None

    def _nearest_mode(self, vector: np.ndarray) -> int:
        return int((np.linalg.solve(self.root, (vector - self.modes).T) ** 2).sum(axis=0).argmin())


def _metropolis(
    density: LogDensity, point: Point, proposal: np.ndarray, rng: np.random.Generator
) -> Point:
    other = Point.at(density, proposal)
    return other if np.log(rng.random()) < other.log_density - point.log_density else point


def warm_up(
    density: LogDensity,
    modes: np.ndarray,
    root: np.ndarray,
    walls: Walls,
    *,
    tune: int,
    chains: int,
    rng: np.random.Generator,
    advance: Callable[[], None],
) -> tuple[Transition, list[Point]]:
    """Tune one transition on all chains together. They start from different modes, if any."""
    transition = Transition(root, modes, walls)
    points = [Point.at(density, modes[chain % len(modes)]) for chain in range(chains)]
    visited: list[Point] = []
    ends, steps = [int(share * tune) for share in WINDOWS], list[float]()
    for turn in range(1, tune + 1):
        for chain in range(chains):
            move = transition(density, points[chain], rng)
            points[chain] = move.point
            gain = 2 / (len(steps) + 9) ** 0.7
            transition.step *= np.exp(gain * (move.acceptance_rate - TARGET_ACCEPT))
            steps.append(transition.step)
            advance()
        visited += points
        if turn in ends:
            transition.root = _metric(transition.root, visited[len(visited) // 4 :])
            steps = steps[-1:]
    transition.step = float(np.median(steps[len(steps) // 3 :] or [transition.step]))
    return transition, points


def _metric(root: np.ndarray, visited: list[Point]) -> np.ndarray:
    """The geometric mean of the draws' covariance and the inverse of their gradients'.

    For a normal density it is exact from very few draws (Seyboldt, Carlson and Carpenter's
    Fisher divergence, as in nutpie). Both are shrunk towards the present metric.
    """

    def power(matrix: np.ndarray, exponent: float) -> np.ndarray:
        values, vectors = np.linalg.eigh(matrix)
        return vectors * values**exponent @ vectors.T

    def scatter(rows: np.ndarray) -> np.ndarray:
        centred = rows - rows.mean(axis=0)
        return centred.T @ centred + len(root) / 2 * np.eye(len(root))

    draws = scatter(np.linalg.solve(root, np.transpose([point.vector for point in visited])).T)
    slopes = scatter(np.array([point.gradient for point in visited]) @ root)
    half = power(slopes, 0.5)
    return root @ power(slopes, -0.5) @ power(half @ draws @ half, 0.25)
