"""Line up a table of outputs with the table of the inputs that produced them."""

import numpy as np

from emucal.errors import InputError
from emucal.tables.curves import group_rows
from emucal.tables.table import Table, listed


def shared_columns(first: Table, second: Table) -> list[str]:
    """The columns that both tables have, such as a run number."""
    return [name for name in first.columns if name in second.columns]


def run_labels(first: Table, second: Table) -> list[str]:
    """The shared columns that seem only to number the runs, and to be no setting of theirs."""
    shared = shared_columns(first, second)
    if len(shared) == len(first.columns):
        return []
    values = {name: first.lenient(name)[0] for name in shared}
    return [n for n, v in values.items() if (v % 1 == 0).all() and len(np.unique(v)) == len(v)]


def pair_rows(first: Table, second: Table, along: str | None) -> np.ndarray:
    """For each row of ``second``, the row of ``first`` that holds its inputs.

    ``along`` is the coordinate's column if ``second`` is a long table.
    """
    shared = [name for name in shared_columns(first, second) if name != along]
    if shared:
        return _by_key(first, second, shared)
    if len(second) == len(first):
        return np.arange(len(first))
    labels = [name for name in second.index if name != along]
    if along and labels:
        run = group_rows(np.column_stack([second.text(name) for name in labels]))
        if run.max() + 1 == len(first):
            return run
    # A failed run is often saved as a row of empty cells.
    if not along and len(second) + len(second.empty_rows) == len(first):
        return np.searchsorted(np.union1d(second.rows, second.empty_rows), second.rows)
    raise InputError(
        f"{first.where} has {len(first)} rows of inputs but {second.where} has "
        f"{len(second)} rows of outputs; if they match otherwise than row by row, give both "
        "a column that identifies the run"
    )


def _keys(table: Table, name: str, as_text: bool) -> np.ndarray:
    return table.text(name) if as_text else table.numbers(name).astype(object)


def _by_key(first: Table, second: Table, shared: list[str]) -> np.ndarray:
    columns = []
    for name in shared:
        as_text = any(table.lenient(name)[1].any() for table in (first, second))
        columns.append(np.concatenate([_keys(table, name, as_text) for table in (first, second)]))
    ours, theirs = np.split(group_rows(np.column_stack(columns)), [len(first)])
    if np.array_equal(ours, theirs):
        return np.arange(len(first))
    if ours.max() + 1 < len(first):
        raise InputError(
            f"{first.where} and {second.where} both have {listed(shared)}, which neither agrees "
            "row by row nor identifies each run; rename it in one of them"
        )
    if theirs.max() >= len(first):
        raise InputError(
            f"{second.place(int(np.argmax(theirs >= len(first))))}: no row of {first.where} "
            f"has the same {listed(shared)}"
        )
    return theirs
