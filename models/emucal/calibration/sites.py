"""Where a system is observed or predicted: settings of the controls, and places along outputs."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from emucal.emulators.columns import Places, locate
from emucal.emulators.emulator import Emulator

# So many outputs with one stem and similar spreads (y0, y1, ...) are taken to be one series.
NUMBERED = 10


@dataclass(frozen=True, eq=False)
class Series:
    """The emulator's columns, grouped into series that share a noise level and a discrepancy."""

    name: np.ndarray  # (p,)
    along: np.ndarray  # (p,) place in the series, from 0 to 1
    spread: np.ndarray  # (p,) the series' typical sd between runs

    @classmethod
    def of(cls, emulator: Emulator) -> "Series":
        outputs, y = emulator.runs.outputs, emulator.runs.y
        spread, name = np.nanstd(y, axis=0), outputs.name.astype(object)
        if outputs.coordinate is None:
            stems = np.array([re.sub(r"[_ ]?[\d.]+$", "", text) or "y" for text in outputs.names])
            for stem in np.unique(stems).tolist():
                mine = stems == stem
                low, high = np.quantile(spread[mine], [0.1, 0.9])
                if mine.sum() >= NUMBERED and high < 20 * low:
                    name[mine] = stem
        position = np.arange(len(name)) if outputs.position is None else outputs.position
        along = np.zeros(len(name))
        for mine in (name == series for series in set(name)):
            along[mine] = (position[mine] - position[mine].min()) / (np.ptp(position[mine]) or 1)
            spread[mine] = np.sqrt((spread[mine] ** 2).mean()) or np.nanmax(np.abs(y[:, mine])) or 1
        return cls(name.astype(str), along, spread)


@dataclass(frozen=True, eq=False)
class Sites:
    """``U`` distinct sites at ``m`` distinct settings of the ``c`` controls."""

    emulator: Emulator
    series: Series
    controls: tuple[str, ...]
    settings: np.ndarray  # (m, c)
    point: np.ndarray  # (U,) each site's row of settings
    output: np.ndarray  # (U,)
    position: np.ndarray | None  # (U,); None without curves, or when it is calibrated
    group_of: np.ndarray  # (m,) each setting's group; groups may repeat one another's settings

    def __len__(self) -> int:
        return len(self.point)

    @cached_property
    def places(self) -> Places:
        """For a calibrated position, each curve's start."""
        return locate(self.emulator.runs.outputs, self.output, self.position)

    @cached_property
    def series_name(self) -> np.ndarray:
        return self.series.name[self.places.left]

    @cached_property
    def spread(self) -> np.ndarray:
        return self.series.spread[self.places.left]

    @cached_property
    def axes(self) -> np.ndarray:
        """(U, c + 1) each control, then the place along the series, all scaled to unit range."""
        columns = [self.emulator.runs.inputs.index(name) for name in self.controls]
        lower, upper = (bound[columns] for bound in self.emulator.bounds)
        unit = (self.settings - lower) / np.where(upper > lower, upper - lower, 1.0)
        return np.hstack([unit[self.point], self.places.take(self.series.along[:, None])])
