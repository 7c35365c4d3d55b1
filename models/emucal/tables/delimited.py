"""Split lines of text into cells, at whichever separator the file uses."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TextIO

from emucal.errors import InputError
from emucal.tables.header import COMMENT, HEAD_ROWS, NUMERIC, Row

MAX_LINE = 20_000_000

_HEAD_CHARACTERS = 2_000_000
_WORD = re.compile(r'"([^"]*)"|(\S+)')


def split_text(stream: TextIO, where: str) -> tuple[Iterator[Row], str]:
    """The numbered rows of cells, which are read as they are asked for, and the separator."""
    lines = _lines(stream, where)
    head, size = [], 0
    for line in lines:
        head.append(line)
        size += len(line)
        if len(head) >= HEAD_ROWS or (size > _HEAD_CHARACTERS and len(head) > 20):
            break
    if head and (stated := re.fullmatch(r'"?sep=(.)"?\s*', head[0])):
        separator, head[0] = stated[1], "\n"
    else:
        separator = _separator(head)
    return _split(chain(head, lines), separator, where), separator


def _lines(stream: TextIO, where: str) -> Iterator[str]:
    while line := stream.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise InputError(f"{where}: has a line over the limit of {MAX_LINE:,} characters")
        yield line


def _separator(head: list[str]) -> str:
    """The separator that splits most lines alike: " " for any whitespace, "" for one column."""
    lines = [re.sub(r'"[^"]*"', "_", line) for line in head if line.strip()]
    lines = [line for line in lines if not COMMENT.match(line)]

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
        and any(NUMERIC.match(part.strip()) for part in line.split(separator))
        for line in later
    )
