"""Where Gaia's photometry is worse than its stated errors say."""

from collections.abc import Sequence

import numpy as np

from emucal.stellar.distance import POGSON

# Gaia saturates: brighter than the first number, each magnitude adds the second to the error.
SATURATION = {"G": (6.0, 0.01), "BP": (4.3, 0.4), "RP": (3.0, 0.4)}
# A faint BP is too bright, as Gaia discards its weakest measurements. Fainter than the first
# number, each magnitude adds the second to its error.
FAINT_BP = (19.5, 0.25)
# DR3's zero points, and a lone star's (BP + RP) / G in flux as a cubic in BP - RP, from Riello et
# al. (2021). Real stars, and DR2's passbands, stray from it by up to the allowance.
ZERO_POINTS = {"G": 25.6874, "BP": 25.3385, "RP": 24.7479}
USUAL_EXCESS, EXCESS_ALLOWANCE = (1.162004, 0.011464, 0.049255, -0.005879), 0.05


def faults(names: Sequence[str], values: np.ndarray) -> np.ndarray:
    """(n, k): the further sd of the measurements ``names`` that are too bright or too faint."""
    limit, slope = np.transpose([SATURATION.get(name, (0.0, 0.0)) for name in names])
    found = slope * np.fmax(limit - values, 0)
    given = dict(zip(names, values.T, strict=True))
    # How much of each colour lies between G and BP, for the red stars that this concerns.
    for name, share in {"BP": 1.0, "BP_RP": 0.55, "BP_G": 1.0, "G_BP": -1.0}.items():
        if name in given:
            bp = share * given[name] + (name != "BP" and given.get("G", np.nan))
            found[:, list(names).index(name)] += FAINT_BP[1] * np.fmax(bp - FAINT_BP[0], 0)
    return found


def blending(names: Sequence[str], values: np.ndarray) -> np.ndarray:
    """(n, k): the further sd of BP and RP where they hold more light than G leaves room for.

    They are measured in wider windows than G, and so take in a crowded field's other stars. All of
    the excess may be in either band.
    """
    found, given = np.zeros(values.shape), dict(zip(names, values.T, strict=True))
    if ZERO_POINTS.keys() <= given.keys():
        flux = {band: np.exp((zero - given[band]) / POGSON) for band, zero in ZERO_POINTS.items()}
        usual = np.polyval(USUAL_EXCESS[::-1], (given["BP"] - given["RP"]).clip(0, 4.5))
        excess = flux["BP"] + flux["RP"] - (usual + EXCESS_ALLOWANCE) * flux["G"]
        for band in ("BP", "RP"):
            found[:, list(names).index(band)] = POGSON * np.log1p(np.fmax(excess / flux[band], 0))
    return found
