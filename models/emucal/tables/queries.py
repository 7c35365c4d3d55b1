"""Read tables against existing runs: new inputs to predict at, and runs held out for a test."""

import numpy as np
import pandas as pd

from emucal.errors import InputError
from emucal.tables.arrays import array_table, as_array, is_masked
from emucal.tables.curves import long_runs, split_point
from emucal.tables.data import Outputs, Runs
from emucal.tables.runs import Markers, assemble, drop_failed
from emucal.tables.sources import Source, has_names, read_table
from emucal.tables.table import Names, Table, listed, quoted


def read_inputs(source: Source, runs: Runs) -> np.ndarray:
    """New settings of the runs' inputs, as an (m, d) array in the runs' order.

    Parameters
    ----------
    source : path, DataFrame, Dataset, dict, Runs or array
        Columns are matched by name, and others are passed over. An array is (m, d), or (d,) for
        one point, or (m,) if there is one input.
    """
    if isinstance(source, Runs):
        source = dict(zip(source.inputs, source.x.T, strict=True))
    if (x := _clean_array(source, runs.inputs)) is not None:
        return x
    if not has_names(source):
        array = as_array(source, "the new inputs")
        array = array.reshape(1, -1) if array.ndim == 0 or _is_point(array, runs.inputs) else array
        where = f"the new inputs ({listed(runs.inputs)})"
        return array_table(array, runs.inputs, where).matrix(runs.inputs, complete=True)
    table = read_table(source)
    outputs, coordinate = runs.outputs.names, runs.outputs.coordinate
    x = table.matrix(table.require(runs.inputs, outputs), complete=True)
    found = table.match([*runs.inputs, *outputs, coordinate]) if coordinate else {}
    if coordinate is None or coordinate not in found:
        return x
    if not any(name in found for name in outputs):
        raise InputError(
            f"{table.where}: predictions are whole curves, so remove the column "
            f"{quoted(found[coordinate])} and select from the result"
        )
    run, _ = long_runs(table, x, found[coordinate])
    return x[np.unique(run, return_index=True)[1]]


def _is_point(array: np.ndarray, inputs: tuple[str, ...]) -> bool:
    return len(inputs) > 1 and array.shape == (len(inputs),)


def _clean_array(source: Source, inputs: tuple[str, ...]) -> np.ndarray | None:
    """A shortcut for predictions in a loop. None leaves the source to the full reader."""
    if type(source) is dict and source.keys() == set(inputs):
        columns = [source[name] for name in inputs]
        if any(is_masked(column) or isinstance(column, pd.Series) for column in columns):
            return None
        try:
            x = np.array(columns).T
        except ValueError:
            return None
    elif type(source) is np.ndarray:
        x = source
    else:
        return None
    x = x[None] if x.shape == (len(inputs),) else x
    if x.dtype.kind in "fi" and x.shape[1:] == (len(inputs),) and x.size and np.isfinite(x).all():
        return np.array(x, dtype=float, order="C")
    return None


def read_like(
    source: Source, runs: Runs, outputs_source: Source = None, *, failed: Markers = None
) -> Runs:
    """Read further runs, with the inputs and output columns of ``runs``; absent outputs are NaN.

    Parameters
    ----------
    source : path, DataFrame, Dataset, dict or Runs
        Columns that ``runs`` does not have are passed over.
    outputs_source, failed : optional
        As in :func:`read_runs`. An array of outputs is (m, p), in the order of ``runs``.
    """
    if isinstance(source, Runs):
        test = Runs(runs.inputs, read_inputs(source, runs), source.outputs, source.y, source.sd)
        return drop_failed(_aligned(test, runs.outputs, "the given runs"), "the given runs")
    if outputs_source is None:
        first = second = read_table(source)
    else:
        first = _named(source, list(runs.inputs), "the array of inputs")
        second = _named(outputs_source, _column_names(runs.outputs), "the array of outputs")
    coordinate, names = runs.outputs.coordinate, runs.outputs.names
    found = second.match([*runs.inputs, *names, *([coordinate] if coordinate else [])])
    if coordinate and coordinate not in found:
        curves = Names(point[0] for point in map(split_point, second.columns) if point)
        spelt = {name: curves.find(name) for name in names}
        present = [name for name, at in spelt.items() if at == name or (at and at not in spelt)]
    else:
        present = [name for name in names if name in found]
    if not present:
        raise InputError(f"{second.where}: has none of the outputs {listed(names)}")
    test = assemble(first, second, list(runs.inputs), present, coordinate, (), failed)
    return drop_failed(_aligned(test, runs.outputs, second.where), second.where)


def _named(source: Source, names: list[str], where: str) -> Table:
    if has_names(source):
        return read_table(source)
    return array_table(as_array(source, where), names, where)


def _points(outputs: Outputs) -> list[tuple[str, float | None]]:
    positions = [None] * len(outputs) if outputs.position is None else outputs.position.tolist()
    return list(zip(outputs.name.tolist(), positions, strict=True))


def _column_names(outputs: Outputs) -> list[str]:
    return [name if at is None else f"{name}_{at!r}" for name, at in _points(outputs)]


def _aligned(test: Runs, outputs: Outputs, where: str) -> Runs:
    theirs = {point: k for k, point in enumerate(_points(test.outputs))}
    columns = np.array([theirs.get(point, -1) for point in _points(outputs)])
    if (columns < 0).all():
        raise InputError(f"{where}: shares no output column with the emulator's runs")
    y = np.where(columns < 0, np.nan, test.y[:, columns])
    sd = None if test.sd is None else np.where(columns < 0, 0.0, test.sd[:, columns])
    return Runs(test.inputs, test.x, outputs, y, sd)
