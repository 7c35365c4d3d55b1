"""``y = eta(x, theta) + delta(x) + noise``, with the emulator's error and delta integrated out."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from emucal.calibration.autocorrelation import Autoregressive
from emucal.calibration.gaussian import Gaussians
from emucal.calibration.options import Case
from emucal.calibration.problem import Problem, common_range
from emucal.calibration.response import Response, inputs_at
from emucal.calibration.sites import Sites
from emucal.emulators.emulator import Emulator
from emucal.emulators.interface import ConditionedEmulator, root_of
from emucal.emulators.many_runs import EXACT_RUNS
from emucal.errors import InputError
from emucal.gp.kernels import Kernel
from emucal.sampling import CHUNK, MEDIAN

type Values = Mapping[str, np.ndarray]

DISCREPANCY_KERNEL = Kernel.named("matern52")
MAX_DENSE = 3000


def draw_of(emulator: Emulator, index: int) -> ConditionedEmulator:
    """Step A's draw for an outer index, which the strict cut counts beyond the draws."""
    return emulator.draw(None if index == MEDIAN else index % len(emulator))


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
        self._function: dict[int, tuple[Callable[[Any], np.ndarray], np.ndarray]] = {}
        self._known = None if problem.noise_levels or problem.curves else self._pool({})
        emulator, settings = problem.emulator, len(sites.settings)
        rank = settings * emulator.median.rank
        self.integrates = case not in (1, "strict")
        self.dense = (
            problem.discrepancy
            or problem.noise_covariance is not None
            or (self.integrates and 2 * rank > len(sites))
        )
        # Autocorrelated noise has a quick form, unless replicates share the emulator's error.
        self._banded = problem.curves is not None and not self.dense and count == len(sites)
        self.dense |= problem.curves is not None and not self._banded
        width = len(sites) if self.dense else rank if self.integrates else 1
        if width > MAX_DENSE:
            raise InputError(
                f"{len(sites)} distinct observations at {settings} settings need too large a "
                f"covariance: the limit is {MAX_DENSE} correlated ones"
            )
        runs = min(len(emulator.runs), EXACT_RUNS)
        simple = settings == 1 and not self.dense and self._known is not None
        simple = simple and (not self.integrates or self._shares_its_factor())
        held = width**2 + len(sites) * (1 if simple else max(width, rank // settings))
        self._step = max(int(CHUNK / max(held, min(settings * runs, CHUNK / 64))), 1)
        # Rough seconds for one evaluation. It sets the number of particles, so it is no timing.
        self.cost = 5e-6 + 1e-8 * held + settings * emulator.seconds
        self._correlated = problem.noise_covariance is not None or problem.curves is not None
        self.pointwise_cost = self.cost + 1e-10 * count**3 * (self._correlated and not self._banded)

    def _shares_its_factor(self) -> bool:
        """Whether the directions of the emulator's error are the same at every input."""
        emulator, sites = self.problem.emulator, self.problem.sites
        if emulator.runs.outputs.coordinate is not None and sites.position is None:
            return False
        values = dict(zip(emulator.runs.inputs, emulator.runs.x[:2].T, strict=True))
        return len(Response(emulator.median, sites, values).low_rank()[0]) == 1

    def __getstate__(self) -> dict[str, Any]:
        """A drawn function cannot be pickled, and is drawn again from its seed."""
        return self.__dict__ | {"_function": {}}

    def draw(self, index: int) -> ConditionedEmulator:
        return draw_of(self.problem.emulator, index)

    def noise_variance(self, values: Values) -> np.ndarray:
        return self.problem.noise_variance(values)

    def _pool(self, values: Values) -> Averages:
        y, site_of = self.problem.observations.value, self.problem.site_of
        full = self.problem.noise_covariance
        if self.problem.curves is not None:
            return self._pool_curves(values)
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

    def _whitener(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        assert self.problem.curves is not None
        return self.problem.curves.whitener(
            values["autocorrelation"], np.sqrt(self.noise_variance(values))
        )

    def _pool_curves(self, values: Values) -> Averages:
        """Generalised least squares, with the sparse precision of autocorrelated noise."""
        problem, size = self.problem, len(self.problem.sites)
        assert problem.curves is not None
        (own, before), previous, y = (
            self._whitener(values),
            problem.curves.previous,
            problem.observations.value,
        )
        entries = (own, problem.site_of), (before, problem.site_of[previous])
        precision, weighted = np.zeros((size, size, len(own))), np.zeros((size, len(own)))
        for a, rows in entries:
            np.add.at(weighted, rows, (a * (own * y + before * y[previous])).T)
            for b, columns in entries:
                np.add.at(precision, (rows, columns), (a * b).T)
        matrix = np.linalg.inv(precision.T)
        value = np.matvec(matrix, weighted.T)
        scatter = y - value[:, problem.site_of]
        distance = ((own * scatter + before * scatter[:, previous]) ** 2).sum(axis=1)
        log_det = -2 * np.log(own).sum(axis=1) - np.linalg.slogdet(matrix)[1]
        return Averages(value, 0 * value, log_det, distance, matrix)

    def _autoregressive(self, values: Values, index: int) -> Autoregressive:
        assert self.problem.curves is not None
        order, system = self.problem.curves.order, self.at_sites(values, index, None)
        site, own, before = self.problem.site_of[order], *self._whitener(values)
        residual = self.problem.observations.value[order] - system.mean[:, site]
        factor = np.zeros((*own.shape, 0)) if system.factor is None else system.scaled[:, site]
        factor = np.broadcast_to(factor, (*own.shape, factor.shape[2]))
        return Autoregressive(
            own[:, order], before[:, order], system.diagonal[:, site], factor, residual
        )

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
        rng, sites = np.random.default_rng([self._seed, index % 2**32]), self.problem.sites
        anchors = inputs_at(sites, self.problem.named(self._anchors))
        errors = self.draw(index).errors(np.unique(np.concatenate(anchors), axis=0), rng)
        return errors, rng.standard_normal(len(sites))

    def simulator(self, response: Response, index: int) -> np.ndarray:
        """The simulator's part (B, U) of the mean."""
        if self.case != "strict":
            return response.mean if self.integrates else response.plugged_in
        if index not in self._function:
            self._function = {index: self._draw_function(index)}
        errors, leftover = self._function[index]
        return response.realised(errors(response.state), leftover[: len(response.sites)])

    def at_sites(self, values: Values, index: int, noise: Averages | None) -> Gaussians:
        """The distribution of the pooled observations, or without ``noise`` of the system."""
        sites = self.problem.sites
        response = Response(self.draw(index), sites, values, noise=self.problem.choices.realisation)
        mean = self.simulator(response, index)
        diagonal = np.zeros((1, len(sites))) if noise is None else noise.variance
        matrices = [] if noise is None or noise.matrix is None else [noise.matrix]
        if self.problem.discrepancy:
            matrices.append(self.discrepancy(values, sites, sites))
        if self.integrates:
            diagonal = diagonal + response.leftover
            if not self.dense and not matrices:
                # Woodbury's identity cancels catastrophically below this.
                floor = (1e-6 * sites.spread) ** 2
                return Gaussians(mean, np.maximum(diagonal, floor), None, *response.low_rank())
            matrices.append(response.covariance(response))
        return Gaussians(mean, diagonal, sum(matrices[1:], matrices[0]) if matrices else None)

    def __call__(self, rows: np.ndarray, index: int, value: np.ndarray | None = None) -> np.ndarray:
        """(B,), for the problem's observed values or for another ``value`` (N,)."""
        if value is not None and not np.array_equal(value.ravel(), self.problem.observations.value):
            other = self.problem.with_data(value.ravel())
            return Likelihood(
                other, self.case, power=self.power, anchors=self._anchors, seed=self._seed
            )(rows, index)
        found = np.full(len(rows), -np.inf)
        constant = len(self.problem.site_of) * np.log(2 * np.pi)
        for part, values in self._parts(rows):
            if self._banded:
                terms = self._autoregressive(values, index).terms()
            else:
                noise = self.pooled(values)
                terms = (
                    *self.at_sites(values, index, noise).terms(noise.value),
                    noise.log_det,
                    noise.distance,
                )  # type: ignore[assignment]
            found[part] = -(sum(terms) + constant) / 2
        return self.power * found

    def _parts(
        self, rows: np.ndarray, step: int | None = None
    ) -> Iterator[tuple[np.ndarray, Values]]:
        """The possible rows, a batch at a time: their numbers, and every parameter there."""
        possible, step = np.flatnonzero(self._possible(rows)), step or self._step
        for start in range(0, len(possible), step):
            yield (
                possible[start : start + step],
                self.problem.named(rows[possible[start : start + step]]),
            )

    def draw_noise(self, values: Values, rng: np.random.Generator) -> np.ndarray:
        """One draw (B, N) of the noise for each set of parameters."""
        problem = self.problem
        normals = rng.standard_normal((len(next(iter(values.values()))), len(problem.site_of)))
        if problem.noise_covariance is not None:
            return normals @ self._noise_root.T
        if problem.curves is not None:
            normals = problem.curves.draw(values["autocorrelation"], normals)
        return normals * np.sqrt(self.noise_variance(values))

    @cached_property
    def _noise_root(self) -> np.ndarray:
        assert self.problem.noise_covariance is not None
        return root_of(self.problem.noise_covariance)

    def replicate(self, rows: np.ndarray, index: int, rng: np.random.Generator) -> np.ndarray:
        """Draws (B, N) of the observations; NaN for parameters that are impossible."""
        found = np.full((len(rows), len(self.problem.site_of)), np.nan)
        for part, values in self._parts(rows):
            system = self.at_sites(values, index, None).sample(rng)
            found[part] = system[:, self.problem.site_of] + self.draw_noise(values, rng)
        return found

    def pointwise(self, rows: np.ndarray, index: int) -> np.ndarray:
        """Each observation's log density (B, N) given all the others, without the power."""
        count = len(self.problem.site_of)
        found = np.full((len(rows), count), -np.inf)
        step = max(CHUNK // count**2, 1) if self._correlated and not self._banded else None
        for part, values in self._parts(rows, step):
            pull, precision = self.given_the_others(values, index)
            found[part] = (np.log(precision / (2 * np.pi)) - pull**2 / precision) / 2
        return found

    def given_the_others(self, values: Values, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The observations' inverse covariance times their residuals (B, N), and its diagonal.

        Predicted from the others, a value has the error ``pull / diagonal`` and the variance
        ``1 / diagonal``.
        """
        problem = self.problem
        site, y = problem.site_of, problem.observations.value
        if problem.curves is not None and self._banded:
            back = np.argsort(problem.curves.order)
            pull, diagonal = self._autoregressive(values, index).inverse()
            return pull[:, back], diagonal[:, back]
        if self._correlated:
            system = self.at_sites(values, index, None)
            precision = np.linalg.inv(
                system.dense()[:, site[:, None], site] + self._noise_matrix(values)
            )
            return np.matvec(precision, y - system.mean[:, site]), np.einsum("bii->bi", precision)
        noise, own = self.pooled(values), self.noise_variance(values)
        pull, diagonal = self.at_sites(values, index, noise).inverse(noise.value)
        # A replicate has this share in its site's pooled value, and is compared with the others.
        share, replicated = noise.variance[:, site] / own, np.bincount(site)[site] > 1
        pull = share * pull[:, site] + replicated * (y - noise.value[:, site]) / own
        return pull, share**2 * diagonal[:, site] + replicated * (1 - share) / own

    def _noise_matrix(self, values: Values) -> np.ndarray:
        """The covariance (B, N, N) of correlated noise."""
        if self.problem.curves is None:
            return np.asarray(self.problem.noise_covariance)
        own, before = self._whitener(values)
        identity = np.eye(own.shape[1])
        root = np.linalg.inv(
            own[..., None] * identity + before[..., None] * identity[self.problem.curves.previous]
        )
        return root @ root.mT

    def _possible(self, rows: np.ndarray) -> np.ndarray:
        problem, emulator = self.problem, self.problem.emulator
        scales = {*problem.lengths, *(level.name for level in problem.noise_levels)}
        scales |= {name for name, _ in problem.discrepancy_levels.values()}
        possible = (np.abs(rows) < 1e100).all(axis=1)
        for name, value in problem.named(rows).items():
            if name == emulator.runs.outputs.coordinate:
                lower, upper = common_range(emulator, problem.sites.output)
                possible &= (lower <= value) & (value <= upper)
            elif name in emulator.log:
                possible &= value > 0
            elif name == "autocorrelation" and problem.curves is not None:
                possible &= (value >= 0) & (value < 1)
            elif name in scales:
                possible &= value > 1e-100
            else:
                possible &= np.isfinite(value)
        return possible
