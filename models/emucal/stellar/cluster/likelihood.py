"""The density of a cluster's photometry and parallaxes given its parameters, with its gradient."""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.special import log_ndtr

from emucal.calibration.likelihood import MEDIAN
from emucal.emulators.emulator import Emulator, emulator_of
from emucal.stellar.bands import extinction_ratios
from emucal.stellar.cluster import cells as sheets
from emucal.stellar.cluster.cells import CENTRE, POGSON, RATIOS
from emucal.stellar.cluster.discrepancy import FIRST_DWARF
from emucal.stellar.cluster.lattice import (
    FIRST_SHAPE,
    LOG_MASS,
    LOG_WEIGHT,
    SCALE,
    Lattice,
    telling_points,
)
from emucal.stellar.cluster.mixture import Sheet, Stars, sum_out
from emucal.stellar.cluster.sample import Sample
from emucal.stellar.isochrones import Isochrones
from emucal.stellar.priors import SCATTER

RANK = 12
# Case 3 starts with this many Step-A draws, which are held in memory together.
FIRST_ROUND = 8
# Companions are taken to be no more evolved than this: twin giants are too rare to count.
LAST_COMPANION_EEP = 420
# The sharpest faint limit, in magnitudes.
LEAST_WIDTH = 0.1
# Every star keeps this chance of each kind, so that no single one can veto a cluster.
LEAST_CHANCE = 1e-9
STEP = 1e-7


class Parameters(NamedTuple):
    """The model's variables, for ``b`` bands; also the gradient in them."""

    log_age: Any
    feh: Any
    distance_modulus: Any
    av: Any
    binary_fraction: Any
    field_fraction: Any
    mass_slope: Any  # added to the mass function's exponent
    faint_limit: Any  # where half of the stars are detected
    faint_width: Any
    depth: Any  # the sd of the members' distances, in parsecs
    parallax_offset: Any
    parallax_noise: Any  # for parallaxes without an error
    dwarf_scatter: Any  # of cool dwarfs, in each column
    dwarf_spread: Any  # and in all of their magnitudes together
    scatter: Any  # (len(sample.levels),)
    discrepancy: Any  # (b, len(TERMS))
    emulator_error: Any  # (r,), the z of m + L z


class Source(NamedTuple):
    """The emulator under one Step-A draw. In case 1 its error is zero."""

    lattice: Lattice
    factor: np.ndarray  # (b, p, r)
    # What the factor leaves, for each segment. The first two go with the scale squared.
    common: np.ndarray  # (s,) in all bands alike
    rest: np.ndarray  # (s, k)
    floor: np.ndarray  # (s, k)


class Evaluated(NamedTuple):
    log_density: float
    gradient: Parameters
    magnitudes: np.ndarray  # (b, p) apparent, of single stars
    log_mass: np.ndarray  # (p,)
    moments: np.ndarray  # (n, 4); see sum_out
    pulls: np.ndarray  # (n, k) the expected residuals over their variances, times membership
    sheet: Sheet
    stars: Stars


@lru_cache(FIRST_ROUND + 1)
def _isochrones(emulator: Emulator, bands: tuple[str, ...], draw: int) -> list[Isochrones]:
    """For the bands' error, and for their mean beside what the discrepancy depends on."""
    index, names = None if draw == MEDIAN else draw, ([*bands], [*bands, "log_teff", "log_g"])
    return [Isochrones(emulator.fit, own, draw=index, rank=RANK) for own in names]


class Likelihood:
    def __init__(
        self,
        sample: Sample,
        fit: xr.DataTree,
        case: int,
        extinction: Mapping[str, float] | None = None,
    ) -> None:
        self.sample, self.fit, self.case = sample, fit, case
        self.bands, self.matrix = sample.photometry.bands, sample.photometry.matrix
        self.extinction = extinction_ratios(self.bands, extinction)
        self.source = lru_cache(FIRST_ROUND + 1)(self._source)
        stages = Isochrones(fit, ["eep"])
        self.bounds = stages.bounds
        eep = stages(np.mean(self.bounds["feh"]), np.mean(self.bounds["log_age"])).values[0, :, 0]
        self.points = telling_points(_isochrones(emulator_of(fit), tuple(self.bands), MEDIAN)[0])
        self.last_companion = int(np.abs(eep[self.points] - LAST_COMPANION_EEP).argmin())
        self._grey, seen = sample.grey, sample.seen[:, sample.reference]
        # The typical star's noise blurs the faint limit: its stated part, and each scatter's share.
        self._stated = np.median(sample.variance[seen, sample.reference])
        levels = sample.level[seen, sample.reference]
        self._levels = np.bincount(levels, minlength=len(sample.levels)) / len(levels)
        self._measured = np.isfinite(sample.parallax[0])

    def _source(self, draw: int) -> Source:
        isochrones, described = _isochrones(emulator_of(self.fit), tuple(self.bands), draw)
        middles = (self.points[1:] + self.points[:-1]) // 2
        rest, factor = isochrones.rest[middles], isochrones.factor[self.points].transpose(1, 0, 2)
        common = rest.min(axis=(1, 2)).clip(min=0)
        own = self.matrix @ (rest - common[:, None, None]) @ self.matrix.T
        floor = isochrones.floor[middles] @ (self.matrix**2).T
        parts = [factor, common, np.abs(own.diagonal(0, 1, 2)), floor]
        parts = [np.ascontiguousarray(part * (self.case > 1)) for part in parts]
        return Source(Lattice(described, self.points), *parts)

    @cached_property
    def rank(self) -> int:
        return self.source(MEDIAN).factor.shape[2]

    def parameters(self, values: Mapping[str, Any]) -> Parameters:
        """From a model's variables, which leave out those that would have no effect."""
        idle = {
            "parallax_offset": 0.0,
            "parallax_noise": 1.0,
            "emulator_error": np.zeros(self.rank),
        }
        return Parameters(*(values.get(name, idle.get(name)) for name in Parameters._fields))

    def cluster(self, *arguments: Any) -> tuple[Any, ...]:
        """For ``WithGradient``: the arguments are the :class:`Parameters`, then the Step-A draw."""
        if not np.isfinite(np.concatenate(arguments, axis=None)).all():
            return -np.inf, *map(np.zeros_like, arguments[:-1])
        given = Parameters(*(x[()] for x in arguments[:-1]))
        found = self(given, int(arguments[-1]))
        return found.log_density, *found.gradient

    def distances(self, modulus: Any, depth: Any, offset: Any, noise: Any) -> np.ndarray:
        """(3, m, n), from arguments (m, 1): what its parallax says of each member.

        That is the parallax's log density, then the mean and variance of the star's modulus less
        the cluster's. The members' true parallaxes are normal about the cluster's.
        """
        centre = 10 ** (2 - modulus / 5)
        relative, known = (depth * centre / 1000) ** 2, self._measured
        found = np.zeros((3, len(centre), len(known)))
        found[2] = (2 * POGSON) ** 2 * relative
        if known.any():
            value, sd = self.sample.parallax[:, known]
            total = relative * centre**2 + np.where(np.isnan(sd), noise, sd) ** 2
            gap, trust = value - offset - centre, relative * centre**2 / total
            ratio = np.maximum(1 + trust * gap / centre, 0.2)
            found[0][:, known] = -(gap**2 / total + np.log(2 * np.pi * total)) / 2
            found[1][:, known] = -5 * np.log10(ratio)
            found[2][:, known] *= (1 - trust) / ratio**2
        return found

    def __call__(self, at: Parameters, draw: int) -> Evaluated:
        sample, source, grey = self.sample, self.source(draw), self._grey

        # The single stars' isochrone: m + L z, the discrepancy, distance and dust.
        tables = source.lattice(at.feh, at.log_age)
        mean, extra = tables[0, : len(self.bands)], tables[0, len(self.bands) :]
        log_mass, scale, shapes = extra[LOG_MASS], extra[SCALE, 0], extra[FIRST_SHAPE:]
        error = source.factor @ at.emulator_error
        shift = at.distance_modulus + at.av * self.extinction
        magnitudes = mean + scale * error + at.discrepancy @ shapes + shift[:, None]

        # The sheet of single stars and binaries.
        flux = np.exp(magnitudes / -POGSON)
        light, *companions = sheets.add_companions(flux, log_mass, self.last_companion)
        corners = (-POGSON * self.matrix) @ np.log(light).reshape(len(light), -1)
        cells = sheets.cells_of(corners.reshape(-1, *light.shape[1:]))
        middle = (log_mass[1:] + log_mass[:-1]) * (np.log(10) / 2)
        dwarf = shapes[FIRST_DWARF:, :-1].sum(axis=0) / 2
        binaries = min(max(at.binary_fraction, LEAST_CHANCE), 1 - LEAST_CHANCE)
        strips = np.append(1 - binaries, binaries * (RATIOS[1:] - RATIOS[:-1]))
        weights = np.exp(extra[LOG_WEIGHT, :-1] + at.mass_slope * middle)[:, None] * strips
        scatter = scale**2 * source.rest + source.floor + SCATTER**2
        scatter += (at.dwarf_scatter * dwarf[:, None]) ** 2
        common = scale**2 * source.common + (at.dwarf_spread * dwarf) ** 2
        sheet = Sheet(cells, weights, scatter, common)

        # Each star's distance, its chance of detection and its chance of membership.
        geometry = [at.distance_modulus, at.depth, at.parallax_offset, at.parallax_noise]
        nudged = self.distances(*(geometry + STEP * np.eye(5, 4, -1)).T[..., None])
        log_parallax, nearer, depth = nudged[:, 0]
        per_parsec = (2 * POGSON * 10 ** (-1 - at.distance_modulus / 5)) ** 2
        deep, width = per_parsec * at.depth**2, np.hypot(at.faint_width, LEAST_WIDTH)
        blurs = sheet.scatter[:, sample.reference] + sheet.depth + self._levels @ at.scatter**2
        blurs += width**2 + deep + self._stated
        share, slopes = sheets.detected(cells, sample.reference, at.faint_limit, blurs)
        found = np.vdot(weights, share) + 1e-30
        margin = (at.faint_limit - sample.brightness) / width
        log_seen = log_ndtr(margin)
        offered = sample.membership * (1 - 2 * LEAST_CHANCE)
        chance = LEAST_CHANCE + offered * (1 - at.field_fraction)
        log_field = np.log1p(-chance) + sample.log_field
        stars = Stars(
            sample.values - nearer[:, None] * grey,
            sample.variance + at.scatter[sample.level] ** 2,
            depth,
            np.log(chance / found) + log_seen + log_parallax - log_field,
        )
        total, by_stars, by_sheet, moments = sum_out(stars, sample.seen, sheet, grey)

        # The same steps backwards, for the gradient.
        member = by_stars.log_odds
        by_found = -member.sum() / found * weights
        by_limit, by_blur = by_found * slopes[..., 0], by_found * slopes[..., 1]
        by_cells, blur = by_sheet.cells[:, :, sample.reference], by_blur.sum()
        by_blurs = by_blur @ np.ones(len(strips))
        by_sheet.scatter[:, sample.reference] += by_blurs
        by_sheet.depth[:] += by_blurs
        by_cells[..., CENTRE] -= by_limit
        by_cells[..., 1:] += 2 * by_blur[..., None] * cells[:, :, sample.reference, 1:]
        by_margin = member * np.exp(-(margin**2) / 2 - log_seen) / (np.sqrt(2 * np.pi) * width)
        by_nudged = np.array([member, -by_stars.values @ grey, by_stars.depth])
        by_geometry = ((nudged[:, 1:] - nudged[:, :1]) @ by_nudged[..., None]).sum(axis=(0, 2))
        by_geometry /= STEP
        by_weights = by_sheet.weights + by_found * share
        by_segment, by_single = by_weights @ np.ones(len(strips)), by_weights[:, 0].sum()
        by_corners = sheets.corners_gradient(by_sheet.cells).reshape(len(grey), -1)
        by_light = ((-POGSON * self.matrix.T) @ by_corners).reshape(light.shape) / light
        by_flux, by_mass = sheets.companions_gradient(by_light, flux, log_mass, *companions)
        by_table = np.zeros(tables.shape[1:])
        by_mean, by_extra = by_table[: len(mean)], by_table[len(mean) :]
        by_mean += by_flux * flux / -POGSON
        by_shift = by_mean.sum(axis=1)
        by_scatter, by_spread = by_sheet.scatter.sum(axis=1) * dwarf, by_sheet.depth * dwarf
        tilt = at.mass_slope * np.log(10) / 2 * by_segment
        by_mass[1:] += tilt
        by_mass[:-1] += tilt
        by_extra[LOG_MASS], by_extra[LOG_WEIGHT, :-1] = by_mass, by_segment
        by_rest = np.vdot(by_sheet.scatter, source.rest) + by_sheet.depth @ source.common
        by_extra[SCALE, 0] = np.vdot(by_mean, error) + 2 * scale * by_rest
        by_extra[FIRST_SHAPE:] = at.discrepancy.T @ by_mean
        by_dwarf = at.dwarf_scatter**2 * by_scatter + at.dwarf_spread**2 * by_spread
        by_extra[FIRST_SHAPE + FIRST_DWARF :, :-1] += by_dwarf
        by_feh, by_age = tables[1:].reshape(2, -1) @ by_table.ravel()
        by_noise = np.bincount(sample.level.ravel(), by_stars.noise.ravel(), len(at.scatter))
        gradient = Parameters(
            log_age=by_age,
            feh=by_feh,
            distance_modulus=by_shift.sum() + by_geometry[0] - blur * deep / POGSON,
            av=by_shift @ self.extinction,
            binary_fraction=(by_segment.sum() - by_single) / binaries - by_single / (1 - binaries),
            field_fraction=offered @ ((1 - member) / (1 - chance) - member / chance),
            mass_slope=by_segment @ middle,
            faint_limit=by_margin.sum() + by_limit.sum(),
            faint_width=(2 * blur - by_margin @ margin / width) * at.faint_width,
            depth=by_geometry[1] + 2 * blur * per_parsec * at.depth,
            parallax_offset=by_geometry[2],
            parallax_noise=by_geometry[3],
            dwarf_scatter=2 * at.dwarf_scatter * by_scatter @ dwarf,
            dwarf_spread=2 * at.dwarf_spread * by_spread @ dwarf,
            scatter=2 * at.scatter * (by_noise + blur * self._levels),
            discrepancy=by_mean @ shapes.T,
            emulator_error=scale * (by_mean.ravel() @ source.factor.reshape(by_mean.size, -1)),
        )
        total += log_field.sum()
        pulls = -by_stars.values
        return Evaluated(total, gradient, magnitudes, log_mass, moments, pulls, sheet, stars)
