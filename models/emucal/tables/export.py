"""Write tables of results."""

import os

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from emucal.storage import atomic
from emucal.tables.cells import NUMBER

_FORMULA = r"^([\s\pZ]*[=+\-@]|[\t\r])"
_NEEDS_QUOTES = r'[",\r\n]'


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write ``frame``, without its index, at full precision; a failure leaves the old file.

    Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    header = [_text(pd.Series([name])) for name in frame.columns]
    body = [
        pa.array(column) if column.dtype.kind in "fiu" else _text(column)
        for _, column in frame.items()
    ]
    with atomic(path) as temporary, pa.output_stream(temporary) as stream:
        for columns in (header, body):
            # Arrow quotes all text or none.
            texts = (column for column in columns if column.type == pa.large_string())
            quote = any(pc.any(pc.match_substring_regex(t, _NEEDS_QUOTES)).as_py() for t in texts)
            options = csv.WriteOptions(
                include_header=False, quoting_style="needed" if quote else "none"
            )
            csv.write_csv(pa.table(columns, names=list(map(str, frame.columns))), stream, options)


def _text(column: pd.Series) -> pa.Array:
    """A column as text that no spreadsheet will run."""
    cells = pa.array(column.astype("string"), pa.large_string())
    is_formula = pc.and_not(
        pc.match_substring_regex(cells, _FORMULA), pc.match_substring_regex(cells, NUMBER)
    )
    return pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)
