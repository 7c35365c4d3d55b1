"""The numbers in a table of stars: their units, their placeholders, and which are plausible."""

import re

import numpy as np

from emucal.stellar.bands import WAVELENGTHS
from emucal.stellar.spelling import known_band

# For each kind of quantity, what one of each unit is worth in the first, which the fits use.
_ANGLES = {"mas": 1.0, "marcsec": 1.0, "arcsec": 1e3, "as": 1e3, "uas": 1e-3, "uarcsec": 1e-3}
_ANGLES |= {"milliarcsec": 1.0, "\N{GREEK SMALL LETTER MU}as": 1e-3, "deg": 3.6e6}
UNITS = {
    "magnitude": dict.fromkeys(("mag", "mags", "magnitude", "abmag", "ab", "vega"), 1.0)
    | {"mmag": 1e-3},
    "parallax": _ANGLES,
    "parallax_hip": _ANGLES,
    "teff": {"k": 1.0, "kelvin": 1.0, "kk": 1e3},
    "membership": {"1": 1.0, "%": 0.01, "percent": 0.01},
}
# Catalogues write numbers such as 99.99 or -999 where they have no magnitude, and 9.999 where
# they have no colour.
NO_MAGNITUDE, NINES = 40, np.array([9.9, 9.99, 9.999, 9.9999])


def scale_of(kind: str, unit: str) -> float | None:
    """What a number in ``unit`` is worth in the fits' own. None if it is no unit of that kind."""
    # Gaia's archive has written units as Angle[mas], and astropy writes mag(AB).
    unit = re.sub(r"^(?:\w*\[(.*)\]|(mag)\(.*\))$", r"\1\2", unit.strip().casefold())
    return UNITS[kind].get(unit) if unit.strip("-") else 1.0


def is_placeholder(values: np.ndarray, *, colour: bool) -> np.ndarray:
    """Which numbers stand for a missing magnitude or colour."""
    nines = np.isclose(np.abs(values)[:, None], NINES, rtol=1e-6, atol=0).any(axis=1)
    return (np.abs(values) > NO_MAGNITUDE) | (nines & (colour | (values < 0)))


def colour_range(first: str, second: str) -> tuple[float, float]:
    """Generous limits on ``first - second``, from the hottest star to a reddened M dwarf."""
    if first not in WAVELENGTHS or second not in WAVELENGTHS:
        return -9.0, 9.0
    apart = np.log(WAVELENGTHS[second] / WAVELENGTHS[first])
    blue, red = -1.0 - 1.5 * abs(apart), 2.0 + 9 * abs(apart)
    return (blue, red) if apart > 0 else (-red, -blue)


def median_of(values: np.ndarray) -> float:
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else np.nan


def is_plausible(colours: np.ndarray, term: tuple[str, ...]) -> bool:
    """Whether most of the known ``colours`` are ones that stars have."""
    low, high = colour_range(*(known_band(band) or band for band in term))
    known = colours[np.isfinite(colours)]
    return bool(((known < low) | (known > high)).sum() <= len(known) / 2)
