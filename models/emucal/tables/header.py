"""Tell the rows of a sheet apart, and find its header among titles, comments and metadata."""

import re
from collections import Counter

from emucal.tables.cells import NUMBER

# A row's number, as an editor shows it, and its cells.
type Row = tuple[int, list[str]]

# The layout is judged from at most this many rows at the top.
HEAD_ROWS = 1000
NUMERIC = re.compile(NUMBER.replace(r"\.", "[.,]"))
# A spreadsheet's error values start with "#" too, and their rows must not vanish.
COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?]|#+\s*$)")


def is_comment(cells: list[str]) -> bool:
    return bool(cells) and "#" in cells[0] and bool(COMMENT.match(cells[0]))


def is_empty(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def _filled(cells: list[str]) -> set[int]:
    return {k for k, cell in enumerate(cells) if cell.strip()}


def has_number(cells: list[str]) -> bool:
    return any(NUMERIC.match(cell.strip()) or cell.lower() == "nan" for cell in cells)


def find_header(head: list[Row], separator: str) -> tuple[int, list[str]] | None:
    """The place in ``head`` and the cells of the row of words that names the data's columns."""
    body = [cells for _, cells in head if not is_comment(cells) and not is_empty(cells)]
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
        if is_empty(cells):
            apart = True
        elif is_comment(cells):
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
