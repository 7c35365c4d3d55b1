"""Tables as people lay them out in text files and spreadsheets: find the header, read the rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from emucal.errors import InputError
from emucal.tables.cells import NUMBER, parse_cells
from emucal.tables.table import Table, check_size, quoted

MAX_LINE = 20_000_000

type Row = tuple[int, list[str]]

_NUMERIC = re.compile(NUMBER.replace(r"\.", "[.,]"))
# A spreadsheet's error values start with "#" too, and their rows must not vanish.
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?]|#+\s*$)")
_WORD = re.compile(r'"([^"]*)"|(\S+)')
_SUMMARIES = {"total", "totals", "sum", "mean", "average"}
_HEAD_ROWS, _HEAD_SIZE, _BLOCK_CELLS = 1000, 2_000_000, 200_000


def text_tables(
    stream: TextIO, where: str, rows: int | None, named: bool, length: int, lenient: bool
) -> Iterator[Table]:
    """Read delimited text, in chunks of ``rows`` rows or whole.

    ``length`` is the number of lines, or 0 if unknown; it lets too large a table be refused early.
    """
    lines = _lines(stream, where)
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) >= _HEAD_ROWS or (size > _HEAD_SIZE and len(head) > 20):
            break
    if head and (stated := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):
        separator, head[0] = stated[1], "\n"
    else:
        separator = _separator(head)
    split = _split(chain(head, lines), separator, where)
    return row_tables(
        split, where, rows, named, separator=separator, length=length, lenient=lenient
    )


def _lines(stream: TextIO, where: str) -> Iterator[str]:
    while line := stream.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise InputError(f"{where}: has a line over the limit of {MAX_LINE:,} characters")
        yield line


def _separator(head: list[str]) -> str:
    """The separator that splits most lines alike: " " for any whitespace, "" for one column."""
    lines = [re.sub(r'"[^"]*"', "_", line) for line in head if line.strip()]
    lines = [line for line in lines if not _COMMENT.match(line)]

    def agreeing(separator: str) -> int:
        counts = Counter(line.count(separator) for line in lines if separator in line)
        return max(counts.values(), default=0)

    best = max(";\t,", key=agreeing)
    if 2 * sum(best in line for line in lines) >= len(lines):
        return best
    return " " if lines and len(lines[-1].split()) > 1 else ""


def _split(lines: Iterable[str], separator: str, where: str) -> Iterator[Row]:
    if separator in ("", " "):
        for number, line in enumerate(lines, 1):
            if not separator:
                yield number, [line.strip().strip('"')] if line.strip() else []
            elif '"' in line:
                yield number, [inside or word for inside, word in _WORD.findall(line)]
            else:
                yield number, line.split()
        return
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            if reader.line_num > start and _swallowed_rows(cells, separator):
                raise csv.Error("a quotation mark is not closed")
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{where}, row {start}: cannot be split into cells: {error}") from error


def _swallowed_rows(cells: list[str], separator: str) -> bool:
    """Whether a quoted cell that spans lines holds what looks like further rows."""
    later = (line for cell in cells for line in cell.splitlines()[1:])
    return any(
        line.count(separator) >= max(len(cells) - 1, 1)
        and any(_NUMERIC.match(part.strip()) for part in line.split(separator))
        for line in later
    )


def _is_comment(cells: list[str]) -> bool:
    return bool(cells) and "#" in cells[0] and bool(_COMMENT.match(cells[0]))


def _is_empty(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def _filled(cells: list[str]) -> set[int]:
    return {k for k, cell in enumerate(cells) if cell.strip()}


def has_number(cells: list[str]) -> bool:
    return any(_NUMERIC.match(cell.strip()) or cell.lower() == "nan" for cell in cells)


def _header(head: list[Row], separator: str) -> tuple[int, list[str]] | None:
    """The place in ``head`` and the cells of the row of words that names the data's columns."""
    body = [cells for _, cells in head if not _is_comment(cells) and not _is_empty(cells)]
    data = [cells for cells in body if has_number(cells)] or body
    if not data:
        return None
    width = Counter(map(len, reversed(data))).most_common(1)[0][0]
    used = set().union(*(_filled(cells) for cells in data if len(cells) == width))
    # The first column may be an unnamed index.
    needed = used - {min(used)} or used
    found = commented = partial = None
    apart = False
    for place, (_, cells) in enumerate(head):
        if _is_empty(cells):
            apart = True
        elif _is_comment(cells):
            names = [cells[0].strip().lstrip("#"), *cells[1:]]
            names = names[1:] if separator == " " and not names[0] else names
            if len(names) == width and _filled(names) and not has_number(names):
                commented = place, names
        elif has_number(cells):
            # Otherwise this is a line of metadata, such as "Seed,42".
            is_data = len(cells) == width and (
                commented or all(has_number([cells[k]]) for k in used)
            )
            if found or is_data:
                break
        elif not _filled(cells) >= needed:
            partial = place, cells
        else:
            # A title can have as many words as the table has columns; the header follows it.
            follows = apart or separator in ("", " ")
            distinct = len({cells[k] for k in _filled(cells)}) == len(_filled(cells))
            if not found or (follows and distinct and data is not body):
                found, apart = (place, cells), False
    return found or commented or partial


def row_tables(
    source: Iterator[Row],
    where: str,
    rows: int | None,
    named: bool,
    *,
    separator: str = ",",
    length: int = 0,
    lenient: bool = False,
) -> Iterator[Table]:
    """Read numbered rows of cells. Unless ``named``, a table may go without a header."""
    head, size, numeric = [], 0, 0
    for row in source:
        head.append(row)
        size += len(row[1])
        numeric += not _is_comment(row[1]) and has_number(row[1])
        if len(head) >= _HEAD_ROWS or numeric >= 50 or (size > _BLOCK_CELLS and numeric > 2):
            break
    body = [cells for _, cells in head if not _is_empty(cells) and not _is_comment(cells)]
    header = _header(head, separator)
    if not body:
        raise InputError(f"{where}: has no rows of data")
    if header is None or (not named and len(header[1]) != len(body[-1])):
        if named:
            raise InputError(f"{where}: found no header row; name each column, not with a number")
        start = header[0] if header else -1
        header = start, [f"column {k + 1}" * bool(cell.strip()) for k, cell in enumerate(body[-1])]
    names = [" ".join(name.split()) for name in header[1]]
    width = len(names)
    check_size(where, length - len(head), width)

    blocks: list[pa.Array] = []
    flat: list[str] = []
    numbers: list[int] = []
    empty: list[int] = []
    last: list[str] = []

    def pack() -> None:
        blocks.append(pc.utf8_trim_whitespace(pa.array(flat, pa.large_string())))
        flat.clear()
        check_size(where, len(numbers), width)

    def finish() -> Table:
        pack()
        cells = pa.concat_arrays(blocks)
        blocks.clear()
        table = _table(cells, names, np.array(numbers), tuple(empty), where, separator == ";")
        numbers.clear()
        empty.clear()
        return table

    for number, cells in chain(head[header[0] + 1 :], source):
        if _is_empty(cells):
            empty += [number] * (len(cells) == width)
            continue
        if _is_comment(cells):
            continue
        if len(cells) != width:
            cells = _fit(cells, names, f"{where}, row {number}", lenient)
        if len(numbers) == rows:
            yield finish()
        flat += cells
        numbers.append(number)
        last = cells
        if len(flat) >= _BLOCK_CELLS:
            pack()
    if not last:
        raise InputError(f"{where}: has a header but no rows of data")
    label = next(cell for cell in last if cell.strip())
    if label.strip(" :").casefold() in _SUMMARIES:
        raise InputError(f"{where}, row {numbers[-1]}: {quoted(label)} is not data; remove the row")
    yield finish()


def _fit(cells: list[str], names: list[str], place: str, lenient: bool) -> list[str]:
    """Even out trailing separators. Any other difference in length would shift or lose cells."""
    if not (_is_empty(cells[len(names) :]) and _is_empty(names[len(cells) :])):
        if lenient:
            return [f"a row of {len(cells)} cells, not {len(names)}" * bool(n) for n in names]
        raise InputError(
            f"{place}: has {len(cells)} cells where the header has {len(names)}; "
            "is the file cut off, or a separator missing or misplaced?"
        )
    return (cells + [""] * len(names))[: len(names)]


def _table(
    cells: pa.Array,
    names: list[str],
    numbers: np.ndarray,
    empty: tuple[int, ...],
    where: str,
    semicolons: bool,
) -> Table:
    width = len(names)
    values, bad = (part.reshape(-1, width) for part in parse_cells(cells, semicolons=semicolons))
    keep = [k for k, name in enumerate(names) if name and name != "Unnamed: 0"]
    if len(keep) < width:
        for k in sorted(set(range(width)) - set(keep)):
            is_index = keep and k < keep[0] and not (values[:, k] % 1 > 0).any()
            if not is_index and (bad[:, k] | ~np.isnan(values[:, k])).any():
                raise InputError(f"{where}: column {k + 1} has values but no name in the header")
        values, bad = values[:, keep], bad[:, keep]

    def written(column: int) -> np.ndarray:
        chosen = cells.take(np.arange(keep[column], len(cells), width))
        return chosen.to_numpy(zero_copy_only=False)

    return Table(where, tuple(names[k] for k in keep), values, bad, written, numbers, True, empty)
