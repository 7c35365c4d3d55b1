"""Photometric bands: their short names, and how much dust dims each."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from emucal.errors import InputError
from emucal.stellar.dust import DEGREE, Dust, tabulated
from emucal.stellar.spelling import known_band

# The columns of MIST and PARSEC files that a short name can mean, the preferred one first.
COLUMNS = {
    **{band: (f"Bessell_{band}",) for band in "UBVRI"},
    **{band: (f"2MASS_{band}",) for band in "JH"},
    "Ks": ("2MASS_Ks", "K"),
    "G": ("Gaia_G_EDR3", "Gaia_G_DR2Rev", "Gaia_G_MAW"),
    "BP": ("Gaia_BP_EDR3", "Gaia_BP_DR2Rev", "Gaia_BP_MAWf", "G_BP", "G_BPft"),
    "RP": ("Gaia_RP_EDR3", "Gaia_RP_DR2Rev", "Gaia_RP_MAW", "G_RP"),
}

# Effective wavelengths in microns, good enough to tell a colour from something else.
WAVELENGTHS = {
    **dict(zip("UBVRIJH", (0.36, 0.44, 0.55, 0.65, 0.80, 1.24, 1.66), strict=True)),
    **{"Ks": 2.16, "G": 0.62, "BP": 0.51, "RP": 0.78},
    **{f"PS_{k}": w for k, w in zip("grizy", (0.48, 0.62, 0.75, 0.87, 0.96), strict=True)},
    **{f"SDSS_{k}": w for k, w in zip("ugriz", (0.36, 0.47, 0.62, 0.75, 0.89), strict=True)},
    **{f"WISE_W{k}": w for k, w in zip("1234", (3.4, 4.6, 12.0, 22.0), strict=True)},
}

RELEASES = ("DR2", "DR3")

type Bands = Sequence[str] | Mapping[str, str] | None


def short_name(column: str) -> str:
    """``"B"`` for ``"Bessell_B"``; a column without a short name keeps its own."""
    return next((name for name, columns in COLUMNS.items() if column in columns), column)


def gaia_release(text: str) -> str | None:
    """The Gaia release that a column, a passband or a star's name mentions, if just one.

    EDR3 and DR3 have the same photometry. MAW's passbands are for DR2.
    """
    found = {f"DR{digit or 2}" for digit in re.findall(r"(?i:DR[ _-]?([23])(?!\d))|_MAW", text)}
    return found.pop() if len(found) == 1 else None


def checked_release(gaia: str | None) -> str | None:
    """One of ``RELEASES``, from the user's spelling of it."""
    if gaia is not None and str(gaia).upper() not in (*RELEASES, "EDR3"):
        raise InputError(f"gaia: expected DR2 or DR3, got {gaia!r}")
    return gaia and gaia_release(gaia)


def match_bands(
    bands: Bands, columns: Collection[str], gaia: str | None = None
) -> dict[str, str | None]:
    """The column that supplies each wanted band, or None. By default every band is wanted.

    Among Gaia's passbands, those of the release ``gaia`` are preferred, and else the newest.
    """
    if bands is None:
        bands = [short_name(column) for column in columns]
    elif isinstance(bands, str):
        bands = [bands]
    wanted = bands if isinstance(bands, Mapping) else {name: name for name in bands}

    def supplier(name: str) -> str | None:
        options = sorted(
            COLUMNS.get(name, ()), key=lambda c: bool(gaia and gaia_release(c) != gaia)
        )
        return next((column for column in (name, *options) if column in columns), None)

    return {name: supplier(column) for name, column in wanted.items()}


def extinction_law(
    bands: Sequence[str],
    given: Mapping[str, float] | None = None,
    passbands: Mapping[str, str] | None = None,
) -> Dust:
    """The extinction in ``bands``, which follows each star's temperature and A_V.

    Parameters
    ----------
    given : dict, optional
        Constant ratios A_band/A_V, which replace or add to the tabulated ones.
    passbands : dict, optional
        As from :func:`emucal.stellar.grid.passbands`, to tell Gaia's releases apart.
    """
    given, table = given or {}, tabulated()
    for band, ratio in given.items():
        if band not in bands and band not in COLUMNS and band not in table:
            raise InputError(f"extinction ratio for {band}: not among the bands {', '.join(bands)}")
        if not 0 <= ratio < np.inf:
            raise InputError(f"extinction ratio for {band}: expected 0 or more, got {ratio}")
    coefficients, unknown = np.zeros((2, len(bands), DEGREE + 1)), []
    for k, band in enumerate(bands):
        column, usual = (passbands or {}).get(band, band).split(",")[0], known_band(band) or band
        # A lower-case g, r or i of a PARSEC file is neither Gaia's band nor Cousins'.
        options = [column, band] if band.islower() else [column, *COLUMNS.get(usual, [usual])]
        if (fixed := given.get(band, given.get(short_name(band)))) is not None:
            coefficients[0, k, 0] = fixed
        elif found := [name for name in options if name in table]:
            coefficients[:, k] = table[found[0]]
        else:
            unknown.append(band)
    if unknown:
        raise InputError(
            f"no extinction ratio is known for {', '.join(unknown)}; give A_band/A_V "
            f"with --extinction {unknown[0]}=... or extinction="
        )
    return Dust(coefficients)


def extinction_ratios(bands: Sequence[str], given: Mapping[str, float] | None = None) -> np.ndarray:
    """A_band / A_V for a star like the Sun. Ratios in ``given`` replace or add to the defaults."""
    return extinction_law(bands, given).typical
