"""Print estimates with as many digits as their uncertainty gives meaning to."""

import math

import numpy as np
import pandas as pd

# Columns that hold a value of the estimated quantity, and the pairs of them that bound it.
_LOCATIONS = ("mean", "median", "mode", "lower", "upper", "min", "max", "truth", "observed")
_INTERVALS = (("lower", "upper"), ("min", "max"))


def estimate(value: float, sd: float) -> str:
    """``value`` to the second digit of ``sd``, and to at least two digits of its own.

    A value whose sd is zero or unknown gets twelve digits, which hide only rounding error.
    """
    if not (math.isfinite(value) and value != 0 and 0 < sd < math.inf):
        return f"{value:.12g}"
    size = _exponent(value)
    digits = min(max(size - _exponent(sd) + 2, 2), 17)
    if -5 < size < max(digits, 7):
        return f"{value:.{max(digits - size - 1, 0)}f}"
    return f"{value:.{digits - 1}e}"


def span(low: float, high: float) -> str:
    """A range as "low to high", with the digits that tell its ends apart."""
    return " to ".join(estimate(end, abs(high - low) / 10) for end in (low, high))


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    """A table with its floats as text, ready to print.

    In each row, means, limits and the like follow the ``sd`` column, or the interval where that
    is narrower, as it is under a heavy tail. Other numbers get four digits.
    """
    table = pd.DataFrame(table)
    floats = [name for name, kind in table.dtypes.items() if kind.kind == "f"]
    scales = [table["sd"]] if "sd" in floats else []
    scales += [(table[b] - table[a]) / 4 for a, b in _INTERVALS if a in floats and b in floats]
    known = np.where(np.array(scales, float) > 0, scales, np.inf)
    shown = table.copy()
    for name in floats:
        values = table[name].to_numpy(float, na_value=np.nan)
        if scales and name in _LOCATIONS:
            shown[name] = list(map(estimate, values, known.min(axis=0)))
        else:
            shown[name] = [f"{value:.4g}" for value in values]
    return shown


class Estimates(pd.DataFrame):
    """A DataFrame that displays as :func:`as_text` has it. Its numbers keep full precision."""

    def __repr__(self) -> str:
        return repr(as_text(self))

    def _repr_html_(self) -> str | None:
        return as_text(self)._repr_html_()


def _exponent(value: float) -> int:
    return math.floor(math.log10(abs(value)))
