"""Write tables of results."""

import os
import re
from typing import Any

import pandas as pd

from emucal.storage import atomic
from emucal.tables.cells import NUMBER

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write ``frame``, without its index, at full precision; a failure leaves the old file.

    Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    with atomic(path) as temporary:
        csv_safe(frame).to_csv(temporary, index=False, lineterminator="\r\n")


def csv_safe(frame: pd.DataFrame) -> pd.DataFrame:
    """``frame`` with its text and header made inert, for a writer that appends chunks."""
    safe = frame.rename(columns=_inert)
    for k, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "fiubmM":
            safe.isetitem(k, frame.iloc[:, k].astype(object).map(_inert))
    return safe


def _inert(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not re.match(NUMBER, cell)
    return f"'{cell}" if is_formula else cell
