"""The ways in which real stars depart, all together, from the models' magnitudes.

Each band's magnitudes gain a sum of these shapes, whose coefficients are inferred.
"""

from collections.abc import Sequence

import numpy as np

from emucal.stellar.priors import DWARF_MASSES, DWARF_SCATTER, dwarf_share, zero_point_sds

DWARF_TERMS = 4
TERMS = ("zero point", "temperature", "giants", *(f"dwarfs {k + 1}" for k in range(DWARF_TERMS)))
FIRST_DWARF = len(TERMS) - DWARF_TERMS
SOLAR_LOG_TEFF = 3.76


def shapes(log_mass: np.ndarray, log_teff: np.ndarray, log_g: np.ndarray) -> list[np.ndarray]:
    """One for each of ``TERMS``. All but the first vanish for the Sun, on which models are set.

    The dwarfs' are smooth steps from 0 to 1, one after another down the lower main sequence.
    """
    width = np.log10(DWARF_MASSES[0] / DWARF_MASSES[1])
    return [
        np.ones_like(log_mass),
        np.tanh((SOLAR_LOG_TEFF - log_teff) / 0.1),
        (1 + np.tanh((3.3 - log_g) / 0.3)) / 2,
        *(dwarf_share(log_mass + k * width) for k in range(DWARF_TERMS)),
    ]


def discrepancy_sds(bands: Sequence[str]) -> np.ndarray:
    """(b, len(TERMS)): the coefficients' prior sds, in magnitudes."""
    is_dwarf = np.arange(len(TERMS)) >= FIRST_DWARF
    return np.where(is_dwarf, DWARF_SCATTER, zero_point_sds(bands)[:, None])
