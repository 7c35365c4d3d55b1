"""Recognise the columns that give the noise of another column."""

import re
from collections.abc import Sequence

from emucal.errors import InputError
from emucal.tables.table import Names, quoted

_SD = re.compile(r"(.+)[_ .-]sd|sd[_ .-](.+)", re.IGNORECASE)


def noise_of(column: str) -> str | None:
    """``"y"`` for ``y_sd`` or ``sd_y``; None for a name of any other form."""
    found = _SD.fullmatch(column)
    return (found[1] or found[2]) if found else None


def noise_columns(columns: Sequence[str], outputs: Sequence[str], where: str) -> dict[str, str]:
    """For each of ``outputs`` that has one, the one of ``columns`` that holds its sd."""
    known = Names(outputs)
    found: dict[str, str] = {}
    for column in columns:
        owner = (stem := noise_of(column)) and known.find(stem)
        if owner and found.setdefault(owner, column) != column:
            raise InputError(
                f"{where}: {quoted(found[owner])} and {quoted(column)} both give the sd of "
                f"{quoted(owner)}"
            )
    return found
