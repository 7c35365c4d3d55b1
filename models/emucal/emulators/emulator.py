"""A fitted emulator, rebuilt from Step A's result. Nothing here needs PyMC."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import xarray as xr

from emucal.emulators.basis import Reduction
from emucal.emulators.columns import Columns, midpoint_variance
from emucal.emulators.draw import Draw
from emucal.emulators.plan import Plan, Values, typical
from emucal.emulators.scaling import Scaling
from emucal.errors import InputError
from emucal.storage import Result, load, settings_of
from emucal.tables.data import Runs

DEFAULT_DRAWS = 64
# The draws that are kept for reuse hold at most this many numbers (320 MB).
CACHE_SIZE = 4e7
# An input counts as outside the design when it is this share of the range beyond the runs.
MARGIN = 0.05

_recent: list[tuple[xr.DataTree, xr.DataTree, Emulator]] = []


def emulator_of(fit: Result) -> Emulator:
    """The emulator in a Step-A result, or in a later result that carries one."""
    for result, posterior, emulator in _recent:
        if result.children.get("posterior") is posterior and result is fit:
            return emulator
    result = load(fit)
    emulator = Emulator(load(result.children.get("emulator", result), stage="emulator"))
    _recent[:] = [(result, result.children.get("posterior"), emulator), *_recent[:1]]
    return emulator


class Emulator:
    """One interface to every kind of emulator. Get it from :func:`emulator_of`."""

    def __init__(self, fit: xr.DataTree) -> None:
        self.fit, self.settings = fit, settings_of(fit)
        self.runs = Runs.from_dataset(fit["runs"].to_dataset())
        self.plan = Plan(**self.settings["plan"])
        self.scaling = Scaling.of(self.runs, scale=self.plan.scale, log=self.plan.log)
        self.reduction = part = Reduction.from_dataset(fit["reduction"].to_dataset())
        self.u = self.scaling.inputs(self.runs.x)
        self.groups = self.plan.groups(len(part.basis))
        self.columns = Columns(
            part.offset,
            part.basis.T,
            part.truncation.T,
            part.doubt_basis.T,
            part.leftover,
            midpoint_variance(self.runs.outputs, part.offset + part.weights @ part.basis),
            self.scaling.log_outputs,
        )
        self._posterior = {}
        for name, variable in fit["posterior"].data_vars.items():
            values = (
                variable.values if "component" in variable.dims else variable.values[:, :, None]
            )
            self._posterior[name] = values.reshape(-1, *values.shape[2:])
        self._kept: dict[int, Draw] = {}

    def __len__(self) -> int:
        """The number of Step-A draws."""
        return len(self._posterior["beta"])

    def values(self, index: int | None) -> list[Values]:
        """Each GP's hyperparameters in one draw, or its :func:`typical` ones for ``None``."""
        chosen = self.settings["representative"] if index is None else [index] * len(self.groups)
        return [
            typical({name: values[:, k] for name, values in self._posterior.items()}, own)
            for k, own in enumerate(chosen)
        ]

    @property
    def needs_refit(self) -> bool:
        """Whether closed-form leave-one-out would flatter, so that validation must refit.

        Learned warps, uneven noise and filled-in outputs all remember the run that is left out.
        """
        learned = any(form.layer or form.uneven for form in self.plan.forms)
        return learned or bool(np.isnan(self.runs.y).any())

    def given(self, values: list[Values]) -> Draw:
        return Draw(self.plan, self.scaling, self.reduction, self.columns, self.u, values)

    @cached_property
    def median(self) -> Draw:
        """The draw that cases 1 and 2 hold fixed."""
        return self.given(self.values(None))

    @cached_property
    def _capacity(self) -> int:
        size = len(self.groups) * len(self.u) ** 2 + 2 * self.columns.basis.size
        return min(int(CACHE_SIZE / size), 4 * DEFAULT_DRAWS)

    def draw(self, index: int | None) -> Draw:
        """The emulator given Step A's draw ``index``, counted across chains, or the median."""
        if index is None:
            return self.median
        found = self._kept.pop(index, None) or self.given(self.values(index))
        self._kept[index] = found
        if len(self._kept) > max(self._capacity, 1):
            del self._kept[next(iter(self._kept))]
        return found

    def spread(self, count: int | None = None) -> list[int | None]:
        """The indices of ``count`` evenly spaced draws.

        By default as many as are cheap to hold. Where hardly any are, the runs are so many
        that the hyperparameters hardly vary, and the median stands for them all.
        """
        if count is None:
            count = min(DEFAULT_DRAWS, self._capacity, len(self))
            if self._capacity < 8:
                return [None]
        if not 1 <= count <= len(self):
            raise InputError(f"draws must be between 1 and {len(self)}, got {count}")
        return [k * len(self) // count for k in range(count)]

    def draws(self, count: int | None = None) -> Iterator[Draw]:
        return map(self.draw, self.spread(count))

    def features(self, x: np.ndarray) -> list[dict[str, np.ndarray]]:
        """For each GP, the part of its state at inputs (m, d) that is the same in every draw."""
        u = self.scaling.inputs(x)
        return [form.features(u) for form in self.plan.forms]

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and greatest value of each input among the runs."""
        return self.runs.x.min(axis=0), self.runs.x.max(axis=0)

    def outside(self, x: np.ndarray) -> np.ndarray:
        """The mask (..., d) of inputs at which the emulator would extrapolate."""
        lower, upper = self.bounds
        # A space-filling design stops about one spacing short of its box.
        margin = max(MARGIN, min(1.5 / len(self.runs), 0.25)) * (upper - lower)
        return (x < lower - margin) | (x > upper + margin)

    @cached_property
    def _run_at(self) -> dict[tuple[float, ...], int]:
        scatter = self.plan.noisy is None and self.plan.forms[0].nugget
        if self.plan.noisy or scatter:
            return {}
        return {tuple(x): row for row, x in enumerate(self.runs.x.tolist())}

    def known(self, x: np.ndarray) -> np.ndarray:
        """For each input (m, d), the run of a deterministic simulator made there, or -1."""
        return np.array([self._run_at.get(tuple(point), -1) for point in x.tolist()], dtype=int)
