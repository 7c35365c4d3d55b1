"""An emulator's outputs as linear maps, at its own columns or between them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from emucal.errors import InputError
from emucal.tables.data import Outputs

STENCIL = 4


class Places(NamedTuple):
    """Places along curves, each a cubic combination of the four nearest columns."""

    index: np.ndarray  # type: ignore[assignment]  # (..., STENCIL)
    weight: np.ndarray  # (..., STENCIL)
    left: np.ndarray  # (...) the column at or before the place
    between: np.ndarray  # (...) zero on a grid point, and one midway

    def take(self, table: Any, xp: Any = np) -> Any:
        """Interpolate the rows of ``table`` (p, r), giving (..., r)."""
        if xp is not np:
            return (self.weight[..., None] * xp.take(table, self.index, axis=0)).sum(axis=-2)
        return (self.weight[..., None, :] @ table[self.index])[..., 0, :]


def locate(outputs: Outputs, names: np.ndarray, positions: np.ndarray | None = None) -> Places:
    """The places of outputs ``names`` (N,) at ``positions`` (..., N), held inside their grids."""
    shape = names.shape if positions is None else positions.shape
    index, weight = np.zeros((*shape, STENCIL), dtype=int), np.zeros((*shape, STENCIL))
    left, between = np.zeros(shape, dtype=int), np.zeros(shape)
    if positions is None:
        left[:] = index[:, 0] = [outputs.columns[name][0] for name in names.tolist()]
        weight[:, 0] = 1.0
        return Places(index, weight, left, between)
    for name in np.unique(names).tolist():
        mine, grid, first = names == name, outputs.grid(name), outputs.columns[name][0]
        at, size = np.clip(positions[..., mine], grid[0], grid[-1]), min(STENCIL, len(grid))
        before = np.clip(np.searchsorted(grid, at, side="right") - 1, 0, max(len(grid) - 2, 0))
        nodes = np.clip(before - 1, 0, len(grid) - size)[..., None] + np.arange(size)
        knots, lagrange = grid[nodes], np.ones(nodes.shape)
        for shift in range(1, size):
            other = np.roll(knots, shift, axis=-1)
            lagrange *= (at[..., None] - other) / (knots - other)
        index[..., mine, :size], weight[..., mine, :size] = first + nodes, lagrange
        left[..., mine] = first + before
        if size > 1:
            share = (at - grid[before]) / (grid[before + 1] - grid[before])
            between[..., mine] = 4 * share * (1 - share)
    return Places(index, weight, left, between)


def check_positions(outputs: Outputs, positions: np.ndarray) -> None:
    """Refuse positions at which some curve was never simulated."""
    if outputs.coordinate is None:
        raise InputError("these outputs are not curves; fit the emulator with a coordinate")
    for name in outputs.names:
        first, last = outputs.grid(name)[[0, -1]]
        if not ((first <= positions) & (positions <= last)).all():
            raise InputError(
                f"{name} runs from {outputs.coordinate} {first:.12g} to {last:.12g} only"
            )


def midpoint_variance(outputs: Outputs, y: np.ndarray) -> np.ndarray:
    """(p,) a cautious variance of interpolating midway to the next column.

    It is the mean square of a straight line's error there, from the runs' curvature.
    """
    variance = np.zeros(len(outputs))
    for name, columns in outputs.columns.items():
        if len(columns) > 2:
            steps = np.diff(outputs.grid(name))
            curvature = 2 * np.diff(np.diff(y[:, columns]) / steps) / (steps[1:] + steps[:-1])
            power = np.pad((curvature**2).mean(axis=0), 1, mode="edge")
            variance[columns[:-1]] = np.maximum(power[1:], power[:-1]) * (steps**2 / 8) ** 2
    return variance


@dataclass(frozen=True, eq=False)
class Columns:
    """What turns an emulator's state into its ``P`` latent columns, which are the leading axes."""

    offset: np.ndarray  # (P,)
    basis: np.ndarray  # (P, K)
    loadings: np.ndarray  # (P, Q) directions of the emulator's error
    imputation: np.ndarray  # (P, G) directions of the error of imputed runs
    leftover: np.ndarray  # (P,) error variance that no two columns share
    midpoint: np.ndarray  # (P,) see :func:`midpoint_variance`

    @classmethod
    def plain(cls, offset: np.ndarray, basis: np.ndarray, loadings: np.ndarray) -> "Columns":
        """Columns whose only error is that of their ``loadings``."""
        return cls(offset, basis, loadings, basis[:, :0], 0 * offset, 0 * offset)

    def at(self, places: Places, xp: Any = np) -> "Columns":
        vectors = places.take(xp.stack([self.offset, self.leftover], axis=1), xp)
        midpoint = xp.take(self.midpoint, places.left)
        return Columns(
            vectors[..., 0],
            places.take(self.basis, xp),
            places.take(self.loadings, xp),
            places.take(self.imputation, xp),
            abs(vectors[..., 1]) + places.between**2 * midpoint,
            midpoint,
        )
