"""The simulator's outputs for given values of the emulator's errors, in NumPy or PyTensor."""

from typing import Any

import numpy as np

from emucal.emulators.columns import STENCIL, Places, locate
from emucal.emulators.draw import Draw, State
from emucal.tables.data import Outputs


def realise(
    draw: Draw,
    state: State,
    point: np.ndarray,
    outputs: Outputs,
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
    columns = draw.columns
    if position is None or isinstance(position, np.ndarray):
        places = locate(outputs, names, position)
    else:
        places = _locate_tensor(outputs, names, position, xp)

    def at_rows(table: Any) -> Any:
        table = table if xp is np else xp.as_tensor(table)
        return (places.weight[..., None] * table[places.index]).sum(axis=-2)

    def combine(coefficients: Any, table: Any) -> Any:
        rows = at_rows(table)
        if not point.any() and rows.ndim == 2:
            return coefficients[..., 0, :] @ rows.T
        return (coefficients[..., point, :] * rows).sum(axis=-1)

    value = at_rows(columns.offset[:, None])[..., 0] + combine(state.weights, columns.basis)
    if errors is not None:
        value = value + combine(state.scale * errors[..., :-1], columns.loadings)
        if columns.doubt.size:
            value = value + combine(state.doubt * errors[..., -1:], columns.doubt)
    if leftover is not None:
        midpoint = columns.midpoint if xp is np else xp.as_tensor(columns.midpoint)
        variance = abs(at_rows(columns.leftover[:, None])[..., 0])
        variance = variance + places.between**2 * midpoint[places.left]
        # The root has no derivative at zero.
        value = value + xp.sqrt(variance + 1e-300) * leftover
    logged = columns.logged[[outputs.columns[name][0] for name in names.tolist()]]
    return xp.where(logged, xp.exp(value * logged), value) if logged.any() else value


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
