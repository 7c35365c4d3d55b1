"""Read simulator runs: the table that an emulator is fitted to."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from emucal.errors import EmucalWarning, InputError
from emucal.tables.arrays import array_table, as_array
from emucal.tables.curves import group_rows, long_curves, long_runs, split_point, wide_curves
from emucal.tables.data import Outputs, Runs
from emucal.tables.noise import noise_columns
from emucal.tables.pairing import pair_rows, run_labels, shared_columns
from emucal.tables.sources import Source, has_names, read_table
from emucal.tables.table import Names, Table, as_names, listed, quoted

type Markers = str | float | Iterable[str | float] | None

_SAMPLE_DIMS = ("chain", "draw")
_PREDICTION_COLUMNS = ("row", "output", "mean", "sd", "lower", "upper")
_BAD_OUTPUT = (
    "; if that marks a failed run, name it in failed= (--failed), and if the column is no "
    "output, in ignore= (--ignore)"
)


def read_runs(
    source: Source,
    outputs_source: Source = None,
    *,
    inputs: str | Iterable[str] | None = None,
    outputs: str | Iterable[str] | None = None,
    coordinate: str | None = None,
    ignore: str | Iterable[str] = (),
    failed: Markers = None,
) -> Runs:
    """Read simulator runs from one table, or from one of inputs and one of outputs.

    Parameters
    ----------
    source : path, DataFrame, Dataset, dict, (n,) or (n, d) array, or Runs
        The inputs and, without ``outputs_source``, the outputs too.
    outputs_source : path, DataFrame, Dataset, dict, (n,) or (n, p) array, optional
        The outputs, matched to the inputs by the columns that both have, or else row by row.
    inputs : names, optional
        The input columns, or the names to give an array's columns (``x0``, ``x1``, ...).
        With two tables the default is every column of the first.
    outputs : names, optional
        The output columns or curves, or the names to give an array's columns (``y``, or
        ``y0``, ``y1``, ...). The default is every other column.
    coordinate : str, optional
        The axis of curves: a column of a long table, or else the name to give the numbers in
        columns called ``<output><number>``.
    ignore : names
        Columns to leave out, such as a run number.
    failed : str, float or several of them, optional
        What the simulator writes in place of an output that it could not compute.

    Returns
    -------
    Runs
        An empty or ``failed`` output is NaN. A run with no outputs at all is dropped.
    """
    if isinstance(source, Runs):
        given = (outputs_source, inputs, outputs, coordinate, failed)
        if any(option is not None for option in given) or as_names(ignore):
            raise InputError("these runs are already read; reading options cannot apply to them")
        return source
    input_names = None if inputs is None else as_names(inputs)
    output_names = None if outputs is None else as_names(outputs)
    if outputs_source is None and not has_names(source):
        raise InputError("an array of inputs needs its outputs: read_runs(x, y)")
    first = _as_table(source, input_names, "x")
    second = first if outputs_source is None else _as_table(outputs_source, output_names, "y")
    ignored = as_names(ignore)
    for name in ignored:
        if name in (input_names or []) + (output_names or []):
            raise InputError(f"{quoted(name)} is both asked for and ignored")
        if second.find(name) is None:
            first.require([name])
    runs = assemble(first, second, input_names, output_names, coordinate, ignored, failed)
    return _without_empty_outputs(drop_failed(runs, second.where), second.where)


def _as_table(source: Source, names: list[str] | None, letter: str) -> Table:
    if has_names(source):
        return read_table(source)
    where = "the array of " + {"x": "inputs", "y": "outputs"}[letter]
    array = as_array(source, where)
    width = array.shape[1] if array.ndim > 1 else 1
    default = ["y"] if (letter, width) == ("y", 1) else [f"{letter}{k}" for k in range(width)]
    return array_table(array, names or default, where)


def assemble(
    first: Table,
    second: Table,
    inputs: list[str] | None,
    outputs: list[str] | None,
    coordinate: str | None,
    ignore: Sequence[str],
    failed: Markers,
) -> Runs:
    """Every run of the two tables, which may be one and the same, failed runs included."""
    named = [*(inputs or []), *(outputs or []), *ignore, *([coordinate] if coordinate else [])]
    if inputs is None:
        inputs = _default_inputs(first, second, coordinate, ignore)
    _check_names(inputs, outputs or [], coordinate)
    input_columns = first.require(inputs, named)
    x = first.matrix(input_columns, complete=True)

    found = second.match(named)
    along = found.get(coordinate) if coordinate else None
    taken = {along, *(found.get(name) for name in ignore)}
    taken.update(input_columns if second is first else shared_columns(first, second))
    free = [column for column in second.columns if column not in taken]
    rows = np.arange(len(x)) if second is first else pair_rows(first, second, along)
    # A run that the table of outputs never mentions has failed.
    absent = np.setdiff1d(np.arange(len(x)), rows)

    stems = [point[0] for point in map(split_point, free) if point and coordinate and not along]
    offered = [column for column in free if column not in map(found.get, outputs or [])]
    noise = noise_columns(offered, [*free, *stems], second.where)
    free = [column for column in free if column not in noise.values()]
    if coordinate and not along:
        described, columns = _wide(second, free, outputs, coordinate)
    else:
        columns = second.require(outputs, named) if outputs else free
        columns = [column for column in columns if outputs or column not in second.index]
        described = Outputs(np.array(outputs or columns))
    if not columns:
        raise InputError(f"{second.where}: no column is left to be an output")
    _check_names(inputs, described.names, coordinate)
    y = second.matrix(columns, markers=_markers(failed), advice=_BAD_OUTPUT)
    sd = np.zeros(y.shape)
    for k, (column, name) in enumerate(zip(columns, described.name, strict=True)):
        if own := noise.get(column, noise.get(name)):
            given = second.matrix([own], markers=_markers(failed))[:, 0]
            sd[:, k] = np.where(np.isnan(y[:, k]), 0, np.nan_to_num(given))
            if (sd[:, k] < 0).any():
                place = second.place(int(sd[:, k].argmin()), own)
                raise InputError(f"{place}: a noise sd cannot be negative")
    sd[np.isnan(y)] = np.nan

    if coordinate and along:
        # A second table's key, or a Dataset's other dimensions, tell repeats of a setting apart.
        others = [second.text(n) for n in second.index if n != along and along in second.index]
        keys = np.column_stack([rows if _repeats(rows) else group_rows(x[rows]), *others])
        run, position = long_runs(second, keys, along)
        _, sd = long_curves(sd, described.names, run, position, coordinate, second.where)
        described, y = long_curves(y, described.names, run, position, coordinate, second.where)
        rows = rows[np.unique(run, return_index=True)[1]]
    elif len(second.index) > 1 and set(second.index) & set(free) and _repeats(x[rows]):
        raise InputError(
            f"{second.where}: has the dimensions {listed(second.index)}; name the curves' "
            "axis with coordinate= (--coordinate), or ignore those that only number the runs"
        )
    y = np.vstack([y, np.full((len(absent), y.shape[1]), np.nan)]) if len(absent) else y
    sd = np.vstack([np.nan_to_num(sd), np.zeros((len(absent), y.shape[1]))])
    rows = np.concatenate([rows, absent])
    order = np.argsort(rows, kind="stable")
    return Runs(tuple(inputs), x[rows[order]], described, y[order], sd[order] if sd.any() else None)


def _default_inputs(
    first: Table, second: Table, coordinate: str | None, ignore: Sequence[str]
) -> list[str]:
    """With a table of their own, the inputs are all of its columns."""
    if second is first:
        raise InputError(
            f"{first.where}: say which columns are inputs, with inputs= (--inputs); "
            f"it has {listed(first.columns)}"
        )
    shared_axis = [coordinate] if coordinate and second.find(coordinate) else []
    skipped = {*first.match([*ignore, *shared_axis]).values(), *first.index}
    inputs = [column for column in first.columns if column not in skipped]
    if labels := [name for name in run_labels(first, second) if name in inputs]:
        raise InputError(
            f"{first.where}: {listed(labels)} seems to number the runs; name it in ignore= "
            "(--ignore) or, if it is an input, list the inputs"
        )
    return inputs


def _markers(failed: Markers) -> list[str | float]:
    if failed is None:
        return []
    return (
        list(failed) if isinstance(failed, Iterable) and not isinstance(failed, str) else [failed]
    )


def _repeats(x: np.ndarray) -> bool:
    return len(np.unique(x, axis=0)) < len(x)


def _wide(
    table: Table, free: list[str], outputs: list[str] | None, coordinate: str
) -> tuple[Outputs, list[str]]:
    points = {column: split_point(column) for column in free if column not in table.index}
    if outputs:
        curves = Names(point[0] for point in points.values() if point)
        chosen = {}
        for name in outputs:
            if (curve := curves.find(name)) is None:
                (column,) = table.require([name])
                chosen[column] = points.get(column)
            else:
                chosen |= {c: (name, at[1]) for c, at in points.items() if at and at[0] == curve}
        points = chosen
    others = [column for column, point in points.items() if point is None]
    if others or not points:
        raise InputError(
            f"{table.where}: has no column {quoted(coordinate)}, so outputs must be named "
            "<output><number>, as B264" + (f"; rename or ignore {listed(others)}" if others else "")
        )
    valid = [point for point in points.values() if point]
    return wide_curves(valid, list(points), coordinate, table.where)


def _check_names(inputs: list[str], outputs: list[str], coordinate: str | None) -> None:
    if not inputs:
        raise InputError("at least one input is needed")
    # These become the names of variables and dimensions in results; outputs are only labels.
    variables = [*inputs, *([coordinate] if coordinate else [])]
    for name in variables:
        if "/" in name or not name.isprintable() or name in ("", "."):
            raise InputError(
                f"{quoted(name)} cannot name a variable in a NetCDF result, which forbids '/' "
                "and control characters; rename the column"
            )
        if name in _SAMPLE_DIMS or (name == coordinate and name in _PREDICTION_COLUMNS):
            raise InputError(f"results use the name {quoted(name)} themselves; choose another")
    name, count = Counter([*variables, *outputs]).most_common(1)[0]
    if count > 1:
        raise InputError(f"{quoted(name)} is named twice among the inputs, outputs and coordinate")


def drop_failed(runs: Runs, where: str) -> Runs:
    """Leave out, with a warning, the runs that gave no output at all."""
    failed = runs.missing.all(axis=1)
    if failed.all():
        raise InputError(f"{where}: no run has any output")
    if not failed.any():
        return runs
    first = ", ".join(f"{n}={v:g}" for n, v in zip(runs.inputs, runs.x[failed][0], strict=True))
    warnings.warn(
        f"{where}: dropped {failed.sum()} of {len(runs)} runs as failed, since they have no "
        f"outputs (the first is at {first})",
        EmucalWarning,
        stacklevel=3,
    )
    return runs.subset(~failed)


def _without_empty_outputs(runs: Runs, where: str) -> Runs:
    missing, outputs = runs.missing, runs.outputs
    if not missing.any():
        return runs
    used = ~missing.all(axis=0)
    message = f"{where}: {missing.sum():,} of {missing.size:,} output values are missing"
    if not used.all():
        names = listed(list(dict.fromkeys(outputs.name[~used])))
        message += f"; dropped {(~used).sum()} columns that have none, of {names}"
    warnings.warn(message, EmucalWarning, stacklevel=3)
    position = None if outputs.position is None else outputs.position[used]
    kept = Outputs(outputs.name[used], outputs.coordinate, position)
    sd = None if runs.sd is None else runs.sd[:, used]
    return Runs(runs.inputs, runs.x, kept, runs.y[:, used], sd)
