"""Rows of cells, from text or a spreadsheet, as tables of named columns."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emucal.errors import InputError
from emucal.tables.cells import parse_cells
from emucal.tables.export import unprotected
from emucal.tables.header import HEAD_ROWS, Row, find_header, has_number, is_comment, is_empty
from emucal.tables.table import PANDAS_INDEX, Table, check_size, quoted

_SUMMARIES = {"total", "totals", "sum", "mean", "average"}
# Cells are packed into an array, which takes far less memory, once they are this many.
_BLOCK_CELLS = 200_000


def row_tables(
    source: Iterator[Row],
    where: str,
    *,
    rows: int | None,
    header_optional: bool,
    separator: str = ",",
    length: int = 0,
    lenient: bool = False,
) -> Iterator[Table]:
    """Read numbered rows of cells, in chunks of ``rows`` rows or whole.

    ``length`` is the number of rows, or 0 if unknown; it lets too large a table be refused early.
    """
    head = _head(source)
    place, names = _names(head, where, separator, header_optional)
    check_size(where, length - len(head), len(names))
    chunk, last = _Chunk(names, where, separator), []
    for number, cells in chain(head[place + 1 :], source):
        if is_empty(cells):
            if len(cells) == len(names):
                chunk.empty_rows.append(number)
        elif not is_comment(cells):
            last = cells
            if len(cells) != len(names):
                last = _to_width(cells, names, f"{where}, row {number}", lenient)
            if len(chunk.rows) == rows:
                yield chunk.table()
                chunk = _Chunk(names, where, separator)
            chunk.add(number, last)
    if not last:
        raise InputError(f"{where}: has a header but no rows of data")
    label = next(cell for cell in last if cell.strip())
    if label.strip(" :").casefold() in _SUMMARIES:
        raise InputError(
            f"{where}, row {chunk.rows[-1]}: {quoted(label)} is not data; remove the row"
        )
    yield chunk.table()


def _head(source: Iterator[Row]) -> list[Row]:
    """Take enough rows from the top to find the header in."""
    head, size, numeric = [], 0, 0
    for number, cells in source:
        head.append((number, cells))
        size += len(cells)
        numeric += not is_comment(cells) and has_number(cells)
        if len(head) >= HEAD_ROWS or numeric >= 50 or (size > _BLOCK_CELLS and numeric > 2):
            break
    return head


def _names(
    head: list[Row], where: str, separator: str, header_optional: bool
) -> tuple[int, list[str]]:
    """The header's place in ``head``, -1 if there is none, and the columns' names."""
    body = [cells for _, cells in head if not is_empty(cells) and not is_comment(cells)]
    if not body:
        raise InputError(f"{where}: has no rows of data")
    place, names = find_header(head, separator) or (-1, [])
    if header_optional and len(names) != len(body[-1]):
        return place, [f"column {k}" if cell.strip() else "" for k, cell in enumerate(body[-1], 1)]
    if not names:
        raise InputError(f"{where}: found no header row; name each column, not with a number")
    return place, unprotected(pa.array([" ".join(name.split()) for name in names])).to_pylist()


def _to_width(cells: list[str], names: list[str], place: str, lenient: bool) -> list[str]:
    """Even out trailing separators. Any other difference in length would shift or lose cells."""
    if not (is_empty(cells[len(names) :]) and is_empty(names[len(cells) :])):
        if lenient:
            fault = f"a row of {len(cells)} cells, not {len(names)}"
            return [fault if name else "" for name in names]
        raise InputError(
            f"{place}: has {len(cells)} cells where the header has {len(names)}; "
            "is the file cut off, or a separator missing or misplaced?"
        )
    return (cells + [""] * len(names))[: len(names)]


class _Chunk:
    """Gathers the rows of one table."""

    def __init__(self, names: list[str], where: str, separator: str) -> None:
        self.names, self.where, self.separator = names, where, separator
        self.rows: list[int] = []
        self.empty_rows: list[int] = []
        self._packed: list[pa.Array] = []
        self._loose: list[str] = []

    def add(self, number: int, cells: list[str]) -> None:
        self.rows.append(number)
        self._loose += cells
        if len(self._loose) >= _BLOCK_CELLS:
            self._pack()

    def _pack(self) -> None:
        self._packed.append(pc.utf8_trim_whitespace(pa.array(self._loose, pa.large_string())))
        self._loose.clear()
        check_size(self.where, len(self.rows), len(self.names))

    def table(self) -> Table:
        self._pack()
        cells, width = pa.concat_arrays(self._packed), len(self.names)
        self._packed.clear()
        values, bad = parse_cells(cells, semicolons=self.separator == ";")
        values, bad = values.reshape(-1, width), bad.reshape(-1, width)
        keep = [k for k, name in enumerate(self.names) if name and name != PANDAS_INDEX]
        if len(keep) < width:
            _check_unnamed(values, bad, keep, self.where)
            values, bad = values[:, keep], bad[:, keep]

        def written(column: int) -> np.ndarray:
            chosen = cells.take(np.arange(keep[column], len(cells), width))
            return unprotected(chosen).to_numpy(zero_copy_only=False)

        return Table(
            self.where,
            tuple(self.names[k] for k in keep),
            values,
            bad,
            written,
            np.array(self.rows),
            from_one=True,
            empty_rows=tuple(self.empty_rows),
        ).without_repeats()


def _check_unnamed(values: np.ndarray, bad: np.ndarray, named: list[int], where: str) -> None:
    """A column without a name may be empty, or label the rows from the left."""
    for k in sorted(set(range(values.shape[1])) - set(named)):
        is_index = named and k < named[0] and not (values[:, k] % 1 > 0).any()
        if not is_index and (bad[:, k] | ~np.isnan(values[:, k])).any():
            raise InputError(f"{where}: column {k + 1} has values but no name in the header")
