"""``y = eta(x, theta) + delta(x) + noise``, with the emulator's error and delta integrated out."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from emucal.calibration.gaussian import Gaussians
from emucal.calibration.problem import Problem, common_range
from emucal.calibration.response import Response, inputs_at
from emucal.calibration.sites import Sites
from emucal.emulators.draw import Draw
from emucal.emulators.many_runs import EXACT_RUNS
from emucal.errors import InputError
from emucal.gp.kernels import Kernel

type Case = Literal[1, 2, 3, "strict", "joint"]
type Values = Mapping[str, np.ndarray]

# The outer index of cases 1 and 2.
MEDIAN = -1
DISCREPANCY_KERNEL = Kernel.named("matern52")
MAX_DENSE = 3000
# Batches are cut so that their largest array has about this many numbers, and stays in cache.
CHUNK = 400_000


class Averages(NamedTuple):
    """Replicates reduced to one value for each site, which loses nothing."""

    value: np.ndarray  # (B, U)
    variance: np.ndarray  # (B, U)
    log_det: np.ndarray  # (B,) with the next, the density of the replicates around their value
    distance: np.ndarray  # (B,)
    matrix: np.ndarray | None = None  # (1, U, U), in place of the variance


class Likelihood:
    """A function of parameter rows (B, P) and an outer index, which picks Step A's draw.

    In the strict cut the index also seeds one drawn emulator function. That is drawn jointly
    at ``anchors``: parameter rows where the posterior lies. Calling it gives the log likelihood
    times ``power``; the distributions that its methods return are not affected by the power.
    """

    def __init__(
        self,
        problem: Problem,
        case: Case,
        *,
        power: float = 1.0,
        anchors: np.ndarray | None = None,
        seed: int = 0,
    ) -> None:
        self.power = power
        self.problem, self.case, self._anchors, self._seed = problem, case, anchors, seed
        sites, count = problem.sites, len(problem.site_of)
        self._sum = sparse.csr_array((np.ones(count), (np.arange(count), problem.site_of)))
        self._function = lru_cache(maxsize=1)(self._draw_function)
        self._known = None if problem.noise_levels else self._pool({})
        emulator, settings = problem.emulator, len(sites.settings)
        rank = settings * (emulator.median.columns.loadings.shape[1] + 1)
        self.integrates = case not in (1, "strict")
        self.dense = (
            problem.discrepancy
            or problem.noise_covariance is not None
            or (self.integrates and 2 * rank > len(sites))
        )
        width = len(sites) if self.dense else rank if self.integrates else 1
        if width > MAX_DENSE:
            raise InputError(
                f"{len(sites)} distinct observations at {settings} settings need too large a "
                f"covariance: the limit is {MAX_DENSE} correlated ones"
            )
        runs, processes = min(len(emulator.runs), EXACT_RUNS), len(emulator.groups)
        simple = settings == 1 and not self.dense and self._known is not None
        held = width**2 + len(sites) * (1 if simple else max(width, rank // settings))
        self._step = max(int(CHUNK / max(held, min(settings * runs, CHUNK / 64))), 1)
        # Rough seconds for one evaluation. It sets the number of particles, so it is no timing.
        self.cost = 5e-6 + 1e-8 * held + settings * processes * runs * (3e-8 + 3e-11 * runs)

    def draw(self, index: int) -> Draw:
        emulator = self.problem.emulator
        return emulator.draw(None if index == MEDIAN else index % len(emulator))

    def noise_variance(self, values: Values) -> np.ndarray:
        """(B, N)."""
        variance = np.nan_to_num(self.problem.observations.sd[None]) ** 2
        for name, unit in self.problem.noise_levels:
            variance = variance + (values[name][:, None] * unit) ** 2
        return variance

    def _pool(self, values: Values) -> Averages:
        y, site_of = self.problem.observations.value, self.problem.site_of
        full = self.problem.noise_covariance
        if full is None:
            precision = 1 / self.noise_variance(values)
            variance = 1 / (precision @ self._sum)
            value = (precision * y) @ self._sum * variance
            log_det = -np.log(precision).sum(axis=1) - np.log(variance).sum(axis=1)
            distance = (precision * (y - value[:, site_of]) ** 2).sum(axis=1)
            return Averages(value, variance, log_det, distance)
        weighted = np.linalg.solve(full, self._sum.toarray())
        matrix = np.linalg.inv(self._sum.T @ weighted)
        value = matrix @ (y @ weighted)
        scatter = y - value[site_of]
        log_det = np.linalg.slogdet(full)[1] - np.linalg.slogdet(matrix)[1]
        distance = scatter @ np.linalg.solve(full, scatter)
        return Averages(value[None], 0 * value[None], log_det, distance, matrix[None])

    def pooled(self, values: Values) -> Averages:
        return self._pool(values) if self._known is None else self._known

    def discrepancy_sd(self, values: Values, sites: Sites) -> np.ndarray:
        """(B, U). A series that was never observed has no discrepancy to report."""
        sd = np.zeros((len(next(iter(values.values()))), len(sites)))
        for series, (name, unit) in self.problem.discrepancy_levels.items():
            sd[:, sites.series_name == series] = unit * np.abs(values[name][:, None])
        return sd

    def discrepancy(self, values: Values, a: Sites, b: Sites) -> np.ndarray:
        """The covariance (B, U, U') of delta. Different series have independent ones."""
        distance = np.zeros((1, 1, 1))
        for name, axis in self.problem.lengths.items():
            gaps = (a.axes[:, axis, None] - b.axes[:, axis]) ** 2
            distance = distance + gaps / values[name][:, None, None] ** 2
        alike = a.series_name[:, None] == b.series_name
        variance = self.discrepancy_sd(values, a)[:, :, None] ** 2
        return variance * alike * DISCREPANCY_KERNEL.profile(distance)

    def _draw_function(self, index: int) -> tuple[Callable[[Any], np.ndarray], np.ndarray]:
        assert self._anchors is not None
        rng, sites = np.random.default_rng([self._seed, index]), self.problem.sites
        anchors = inputs_at(sites, self.problem.named(self._anchors))
        errors = self.draw(index).errors(np.unique(np.concatenate(anchors), axis=0), rng)
        return errors, rng.standard_normal(len(sites))

    def simulator(self, response: Response, index: int) -> np.ndarray:
        """The simulator's part (B, U) of the mean."""
        if self.case != "strict":
            return response.mean if self.integrates else response.plugged_in
        errors, leftover = self._function(index)
        return response.realised(errors(response.state), leftover[: len(response.sites)])

    def at_sites(self, values: Values, index: int, noise: Averages | None) -> Gaussians:
        """The distribution of the pooled observations, or without ``noise`` of the system."""
        sites = self.problem.sites
        response = Response(self.draw(index), sites, values)
        mean = self.simulator(response, index)
        diagonal = np.zeros((1, len(sites))) if noise is None else noise.variance
        matrices = [] if noise is None or noise.matrix is None else [noise.matrix]
        if self.problem.discrepancy:
            matrices.append(self.discrepancy(values, sites, sites))
        if self.integrates:
            diagonal = diagonal + response.leftover
            if not self.dense:
                # Woodbury's identity cancels catastrophically below this.
                floor = (1e-6 * sites.spread) ** 2
                return Gaussians(mean, np.maximum(diagonal, floor), None, *response.low_rank())
            matrices.append(response.covariance(response))
        return Gaussians(mean, diagonal, sum(matrices[1:], matrices[0]) if matrices else None)

    def __call__(self, rows: np.ndarray, index: int) -> np.ndarray:
        found = np.full(len(rows), -np.inf)
        possible = np.flatnonzero(self._possible(rows))
        constant = len(self.problem.site_of) * np.log(2 * np.pi)
        for start in range(0, len(possible), self._step):
            part = possible[start : start + self._step]
            values = self.problem.named(rows[part])
            noise = self.pooled(values)
            log_det, distance = self.at_sites(values, index, noise).terms(noise.value)
            found[part] = -(log_det + noise.log_det + distance + noise.distance + constant) / 2
        return self.power * found

    def _possible(self, rows: np.ndarray) -> np.ndarray:
        problem, emulator = self.problem, self.problem.emulator
        possible = (np.abs(rows) < 1e100).all(axis=1)
        for name, value in problem.named(rows).items():
            if name == emulator.runs.outputs.coordinate:
                lower, upper = common_range(emulator, problem.sites.output)
                possible &= (lower <= value) & (value <= upper)
            elif name in emulator.plan.log:
                possible &= value > 0
            elif name not in emulator.runs.inputs:
                possible &= value > 1e-100
        return possible
