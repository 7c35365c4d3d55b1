"""The simulator's outputs for given values of the emulator's errors, in NumPy or PyTensor."""

from typing import Any

import numpy as np

from emucal.emulators.columns import STENCIL, Places, locate
from emucal.emulators.emulator import Emulator
from emucal.emulators.interface import ConditionedEmulator
from emucal.emulators.readings import State, unlogged
from emucal.tables.data import Outputs


def realise(
    draw: ConditionedEmulator,
    state: State,
    point: np.ndarray,
    emulator: Emulator,
    names: np.ndarray,
    position: Any,
    errors: Any = None,
    leftover: Any = None,
    xp: Any = np,
) -> Any:
    """The outputs (..., N) at ``N`` rows, in the user's units. Only NumPy takes a batch axis.

    Parameters
    ----------
    state : State
        At ``m`` inputs. ``point`` (N,) says which of them each row has.
    names, position : (N,) and (..., N)
        Each row's output and its position along the curve, which is ``None`` without curves.
    errors : (..., m, Q), optional
        The values of the error processes, in the order of ``draw.factor_blocks``.
    leftover : (..., N), optional
        Standard normals for the error that no two outputs share.
    """
    outputs = emulator.runs.outputs
    if position is None or isinstance(position, np.ndarray):
        places = locate(outputs, names, position)
    else:
        places = _locate_tensor(outputs, names, position, xp)
    logged = emulator.logged[[outputs.columns[name][0] for name in names.tolist()]]
    reading = unlogged(draw.read(state, places, point, xp), logged, xp)
    if errors is None and leftover is None:
        return reading.centre
    if errors is None:
        errors = xp.zeros_like(state.rest)[..., None] * np.zeros(draw.rank)
    return reading.realised(errors, 0.0 if leftover is None else leftover)


def _locate_tensor(outputs: Outputs, names: np.ndarray, position: Any, xp: Any) -> Places:
    """:func:`locate` for a symbolic ``position`` (N,), with weights that are differentiable."""
    first, last = np.array([outputs.columns[name][[0, -1]] for name in names.tolist()]).T
    count = last - first + 1
    grid, offsets = xp.as_tensor(outputs.position), np.arange(STENCIL)
    at = xp.clip(position, grid[first], grid[last])
    before = sum(
        (names == name) * xp.searchsorted(outputs.grid(name), at, side="right")
        for name in np.unique(names).tolist()
    )
    before = xp.clip(before - 1, 0, np.maximum(count - 2, 0))
    # A curve with fewer points than the stencil leaves its last entries unused.
    used = offsets < count[:, None]
    start = xp.clip(before - 1, 0, np.maximum(count - STENCIL, 0))
    index = (first + start)[:, None] + offsets * used
    knots, others = grid[index], used[:, None, :] & used[:, :, None] & ~np.eye(STENCIL, dtype=bool)
    gaps = xp.where(others, knots[:, :, None] - knots[:, None, :], 1.0)
    factors = xp.where(others, (at[:, None, None] - knots[:, None, :]) / gaps, 1.0)
    weight = xp.mul(used, *(factors[:, :, k] for k in offsets))
    left = first + before
    share = (at - grid[left]) / (grid[left + (count > 1)] - grid[left] + (count == 1))
    return Places(index, weight, left, 4 * share * (1 - share))
