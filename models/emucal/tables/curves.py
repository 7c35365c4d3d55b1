"""Curves in tables: wide, as columns named ``<output><number>``, or long, a row for each point."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from emucal.errors import InputError
from emucal.tables.data import Outputs
from emucal.tables.table import Table, check_size, listed, quoted

_POINT = re.compile(r"(.+?)[_ ]?(-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)")


def split_point(column: str) -> tuple[str, float] | None:
    """``"B264"`` as ``("B", 264.0)``; None if the name does not end in a number."""
    found = _POINT.fullmatch(column)
    return (found[1], float(found[2])) if found and not found[1].isdigit() else None


def wide_curves(
    points: Sequence[tuple[str, float]], columns: Sequence[str], coordinate: str, where: str
) -> tuple[Outputs, list[str]]:
    """The outputs that ``columns`` hold at their ``points``, and the columns in that order."""
    curves: dict[str, dict[float, str]] = {}
    for (name, position), column in zip(points, columns, strict=True):
        other = curves.setdefault(name, {}).setdefault(position, column)
        if other != column:
            raise InputError(
                f"{where}: the columns {listed([other, column])} are the same point of "
                f"{quoted(name)}"
            )
    order = [(name, position) for name, curve in curves.items() for position in sorted(curve)]
    names, positions = zip(*order, strict=True)
    outputs = Outputs(np.array(names), coordinate, np.array(positions))
    return outputs, [curves[name][position] for name, position in order]


def group_rows(keys: np.ndarray) -> np.ndarray:
    """Number the distinct rows of (n, k) ``keys`` in order of first appearance."""
    frame = pd.DataFrame(keys)
    return frame.groupby(list(frame.columns), sort=False, dropna=False).ngroup().to_numpy()


def long_runs(table: Table, keys: np.ndarray, column: str) -> tuple[np.ndarray, np.ndarray]:
    """The run (n,) that each row belongs to, and its position (n,) from ``column``.

    Rows with equal ``keys`` are one run; a position that comes again is a repeat of that run.
    """
    position = table.matrix([column], complete=True)[:, 0]
    setting = group_rows(keys)
    repeat = pd.Series(position).groupby([setting, position]).cumcount().to_numpy()
    return group_rows(np.column_stack([setting, repeat])), position


def long_curves(
    values: np.ndarray,
    names: Sequence[str],
    run: np.ndarray,
    position: np.ndarray,
    coordinate: str,
    where: str,
) -> tuple[Outputs, np.ndarray]:
    """Spread (n, k) ``values`` over a row for each run, on each output's own positions."""
    axis, step = np.unique(position, return_inverse=True)
    count = int(run.max()) + 1
    check_size(f"{where}, with its runs on a common grid", count, len(names) * len(axis))
    cube = np.full((count, len(names), len(axis)), np.nan)
    cube[run, :, step] = values
    y = cube.reshape(count, -1)
    used = ~np.isnan(y).all(axis=0)
    name, place = np.repeat(names, len(axis)), np.tile(axis, len(names))
    return Outputs(name[used], coordinate, place[used]), y[:, used]
