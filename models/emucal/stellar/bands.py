"""Photometric bands: their short names, and how much dust dims each."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from emucal.errors import InputError

# The columns of MIST and PARSEC files that a short name can mean, the preferred one first.
COLUMNS = {
    **{band: (f"Bessell_{band}",) for band in "UBVRI"},
    **{band: (f"2MASS_{band}",) for band in ("J", "H", "Ks")},
    "G": ("Gaia_G_EDR3", "Gaia_G_DR2Rev", "Gaia_G_MAW"),
    "BP": ("Gaia_BP_EDR3", "Gaia_BP_DR2Rev", "Gaia_BP_MAWf", "G_BP", "G_BPft"),
    "RP": ("Gaia_RP_EDR3", "Gaia_RP_DR2Rev", "Gaia_RP_MAW", "G_RP"),
}

# A_band / A_V from the Padova group, as quoted by BASE-9. Gaia's bands are so wide that their
# ratios depend on the star's colour; these are only typical.
EXTINCTION = {
    "U": 1.558,
    "B": 1.326,
    "V": 1.001,
    "R": 0.808,
    "I": 0.599,
    "J": 0.287,
    "H": 0.181,
    "Ks": 0.117,
    "G": 0.836,
    "BP": 1.083,
    "RP": 0.634,
}

type Bands = Sequence[str] | Mapping[str, str] | None


def short_name(column: str) -> str:
    """``"B"`` for ``"Bessell_B"``; a column without a short name keeps its own."""
    return next((name for name, columns in COLUMNS.items() if column in columns), column)


def match_bands(bands: Bands, columns: Collection[str]) -> dict[str, str | None]:
    """The column that supplies each wanted band, or None. By default every band is wanted."""
    if bands is None:
        bands = [short_name(column) for column in columns]
    elif isinstance(bands, str):
        bands = [bands]
    wanted = bands if isinstance(bands, Mapping) else {name: name for name in bands}
    return {
        name: next((c for c in (column, *COLUMNS.get(column, ())) if c in columns), None)
        for name, column in wanted.items()
    }


def extinction_ratios(bands: Sequence[str], given: Mapping[str, float] | None = None) -> np.ndarray:
    """A_band / A_V for each of ``bands``. Ratios in ``given`` replace or add to the defaults."""
    given = given or {}
    for band, ratio in given.items():
        if band not in bands and band not in EXTINCTION:
            raise InputError(f"extinction ratio for {band}: not among the bands {', '.join(bands)}")
        if not 0 <= ratio < np.inf:
            raise InputError(f"extinction ratio for {band}: expected 0 or more, got {ratio}")
    known = {**EXTINCTION, **given}
    if unknown := [band for band in bands if band not in known and short_name(band) not in known]:
        raise InputError(f"no extinction ratio is known for {', '.join(unknown)}; give A_band/A_V")
    return np.array([known[band if band in known else short_name(band)] for band in bands])
