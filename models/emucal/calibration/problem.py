"""What is to be calibrated, against what, under which priors. Nothing here needs PyMC."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from emucal.calibration.sites import Series, Sites
from emucal.emulators.emulator import Emulator, emulator_of
from emucal.errors import InputError
from emucal.priors import Prior, as_prior
from emucal.storage import settings_of
from emucal.tables.data import Observations
from emucal.tables.digits import span

MAX_OBSERVATIONS = 200_000
MAX_PARAMETERS = 60
# In sds of the runs.
MAX_GAP = 100
RESERVED = ("step_a_draw", "observations")


class Level(NamedTuple):
    """An unknown sd: the entries where ``unit`` is not zero have ``unit`` times the parameter."""

    name: str
    unit: np.ndarray


@dataclass(frozen=True, eq=False)
class Problem:
    emulator: Emulator
    observations: Observations
    experiment: np.ndarray  # (N,) each observation's experiment; "" if there is only one
    noise_covariance: np.ndarray | None
    discrepancy: bool
    sites: Sites
    site_of: np.ndarray  # (N,) replicates share a site
    priors: dict[str, Prior]  # every parameter, fixed ones included
    noise_levels: list[Level]  # over observations
    discrepancy_levels: dict[str, tuple[str, float]]  # by series: its parameter, and the unit
    lengths: dict[str, int]  # each discrepancy length's axis of ``sites.axes``

    @property
    def free(self) -> list[str]:
        return [name for name, prior in self.priors.items() if prior.family != "Fixed"]

    @property
    def calibrated(self) -> list[str]:
        """The simulator's inputs, and the position along its curves, that are unknown."""
        runs = self.emulator.runs
        return [name for name in self.free if name in (*runs.inputs, runs.outputs.coordinate)]

    def named(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Every parameter (B,), from rows (B, P) of the free ones."""
        fixed = self.priors.keys() - set(self.free)
        values = {name: np.full(len(rows), self.priors[name].parameters["value"]) for name in fixed}
        return values | dict(zip(self.free, rows.T, strict=True))

    def with_data(self, value: np.ndarray, emulator: Emulator | None = None) -> Problem:
        """The same layout and priors with other observed values (N,), and another emulator."""
        emulator = self.emulator if emulator is None else emulator
        sites = self.sites if emulator is self.emulator else replace(self.sites, emulator=emulator)
        observations = replace(self.observations, value=value)
        return replace(self, emulator=emulator, sites=sites, observations=observations)

    def to_dataset(self) -> xr.Dataset:
        stored = self.observations.to_dataset()
        stored["experiment"] = ("observation", self.experiment)
        if self.noise_covariance is not None:
            stored["noise_covariance"] = (("observation", "other"), self.noise_covariance)
        return stored


def problem_of(result: xr.DataTree) -> Problem:
    """The problem that a calibration solved."""
    stored, settings = result["observations"].to_dataset(), settings_of(result)
    return pose(
        emulator_of(result),
        Observations.from_dataset(stored),
        stored["experiment"].values.astype(str),
        settings["priors"],
        stored["noise_covariance"].values if "noise_covariance" in stored else None,
        settings["discrepancy"],
    )


def pose(
    emulator: Emulator,
    observations: Observations,
    experiment: np.ndarray,
    given: Mapping[str, Any],
    noise_covariance: np.ndarray | None,
    discrepancy: bool,
) -> Problem:
    if len(observations) > MAX_OBSERVATIONS:
        raise InputError(f"{len(observations)} observations: the limit is {MAX_OBSERVATIONS:,}")
    sites, site_of = _sites(emulator, observations)
    priors = _input_priors(emulator, observations)
    extra: dict[str, Prior] = {}
    unknown = np.isnan(observations.sd)
    if noise_covariance is not None:
        if not unknown.all():
            raise InputError("the noise is given twice, as sds and as a covariance; keep one")
        unknown[:] = False
    series, spread = sites.series_name[site_of], sites.spread[site_of]
    if not any("noise_sd" in name for name in given):
        _check_reach(emulator, observations, sites.places.left[site_of], unknown / spread)
    noise_levels = []
    for name in dict.fromkeys(experiment.tolist()):
        mine = unknown & (experiment == name)
        stem = f"noise_sd_{name}" if name else "noise_sd"
        noise_levels += _levels(stem, series, spread, mine, extra, 1.0)
    levels, lengths = {}, {}
    if discrepancy:
        names, everywhere = sites.series_name, np.ones(len(sites), dtype=bool)
        for level in _levels("discrepancy_sd", names, sites.spread, everywhere, extra, 0.5):
            for site in np.flatnonzero(level.unit):
                levels[str(names[site])] = level.name, float(level.unit[site])
        along = emulator.runs.outputs.coordinate or "series"
        for axis, label in enumerate([*sites.controls, along]):
            is_control = axis < len(sites.controls)
            if is_control or (sites.series.along.any() and along not in priors):
                lengths[f"discrepancy_length_{label}"] = axis
        # Between about a tenth of an axis and all of it: anything shorter is noise.
        extra |= dict.fromkeys(lengths, as_prior("InverseGamma(3, 1)"))
    if clash := sorted(priors.keys() & {*extra, *RESERVED}):
        raise InputError(f"the input {clash[0]} has a name that calibration needs; rename it")
    problem = Problem(
        emulator,
        observations,
        experiment,
        noise_covariance,
        discrepancy,
        sites,
        site_of,
        _override(priors | extra, given, observations),
        noise_levels,
        levels,
        lengths,
    )
    if not problem.free:
        raise InputError("nothing is left to calibrate: leave an input out of the observations")
    if len(problem.free) > MAX_PARAMETERS:
        raise InputError(f"{len(problem.free)} unknowns: the limit is {MAX_PARAMETERS}")
    return problem


def _check_reach(
    emulator: Emulator, seen: Observations, column: np.ndarray, weight: np.ndarray
) -> None:
    """Refuse values so far from every run that the prior on an unknown noise cannot bridge it."""
    outputs, y = emulator.runs.outputs, emulator.runs.y
    lower, upper = np.empty((2, len(outputs)))
    for columns in outputs.columns.values():
        lower[columns], upper[columns] = np.nanmin(y[:, columns]), np.nanmax(y[:, columns])
    gaps = np.maximum(lower[column] - seen.value, seen.value - upper[column]) * weight
    if gaps.max() > MAX_GAP:
        worst = gaps.argmax()
        raise InputError(
            f"no input reproduces {seen.output[worst]} = {seen.value[worst]:.12g}: the runs give "
            f"{span(lower[column[worst]], upper[column[worst]])}; check its units"
        )


def _sites(emulator: Emulator, seen: Observations) -> tuple[Sites, np.ndarray]:
    table = np.column_stack([np.zeros(len(seen)), *seen.controls.values()])
    settings, point = np.unique(table, axis=0, return_inverse=True)
    output = np.unique(seen.output, return_inverse=True)[1]
    position = table[:, 0] if seen.position is None else seen.position
    keys = np.column_stack([point, output, position])
    _, first, site_of = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    sites = Sites(
        emulator,
        Series.of(emulator),
        tuple(seen.controls),
        settings[:, 1:],
        point[first],
        seen.output[first],
        None if seen.position is None else seen.position[first],
    )
    return sites, site_of


def _input_priors(emulator: Emulator, observations: Observations) -> dict[str, Prior]:
    """Uniform over what the runs cover."""
    ranges = {
        name: (lower, upper)
        for name, lower, upper in zip(emulator.runs.inputs, *emulator.bounds, strict=True)
        if name not in observations.controls
    }
    outputs = emulator.runs.outputs
    if outputs.coordinate is not None and observations.position is None:
        ranges[outputs.coordinate] = common_range(emulator, observations.output)
    return {
        name: Prior(family="Uniform", parameters={"lower": lower, "upper": upper})
        if lower < upper
        else as_prior(float(lower))
        for name, (lower, upper) in ranges.items()
    }


def common_range(emulator: Emulator, names: np.ndarray) -> tuple[float, float]:
    """The positions at which all of these curves exist."""
    ends = np.array([emulator.runs.outputs.grid(name)[[0, -1]] for name in set(names.tolist())])
    if ends[:, 0].max() > ends[:, 1].min():
        raise InputError("the observed curves have no position in common")
    return float(ends[:, 0].max()), float(ends[:, 1].min())


def _levels(
    stem: str,
    series: np.ndarray,
    spread: np.ndarray,
    wanted: np.ndarray,
    priors: dict[str, Prior],
    size: float,
) -> list[Level]:
    """An sd for each series. Those too short to inform their own share one, relative to spread."""
    masks = {name: wanted & (series == name) for name in dict.fromkeys(series[wanted].tolist())}
    short = [name for name, mask in masks.items() if mask.sum() < 3]
    levels = []
    if len(short) > 1:
        levels.append(Level(f"relative_{stem}", spread * sum(masks.pop(name) for name in short)))
        priors[levels[0].name] = Prior(family="HalfNormal", parameters={"sigma": size})
    for name, mask in masks.items():
        alone = len(masks) == 1 and len(short) < 2
        levels.append(Level(stem if alone else f"{stem}_{name}", mask * 1.0))
        sigma = size * spread[mask][0]
        priors[levels[-1].name] = Prior(family="HalfNormal", parameters={"sigma": sigma})
    return levels


def _override(
    defaults: dict[str, Prior], given: Mapping[str, Any], observations: Observations
) -> dict[str, Prior]:
    priors = dict(defaults)
    for name, prior in given.items():
        matches = [name] if name in defaults else [k for k in defaults if k.lower() == name.lower()]
        if len(matches) != 1:
            why = "is given in the observations" if name in observations.controls else "is unknown"
            raise InputError(f"prior on {name}: it {why}; the parameters are {', '.join(defaults)}")
        try:
            priors[matches[0]] = as_prior(prior)
        except InputError as error:
            raise InputError(f"prior on {name}: {error}") from None
    return priors
