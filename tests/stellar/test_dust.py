"""Extinction by temperature and A_V, and the allowance for alpha elements."""

import numpy as np
import pytest

from emucal.errors import InputError
from emucal.stellar.alpha import iron_of, metallicity, plateau_for
from emucal.stellar.bands import extinction_law, extinction_ratios
from emucal.stellar.dust import bend, bend_slope, tabulated

# Differences between rows of MIST's own tables of bolometric corrections, at [Fe/H] = 0 and
# log g = 4.5: the band, Teff, A_V and extinction.
MIST_ROWS = [
    ("G", 10000, 0.4, 0.394),
    ("G", 3500, 0.4, 0.282),
    ("G", 6000, 4, 3.141),
    ("BP", 4500, 2, 1.994),
    ("B", 7000, 1, 1.316),
    ("PS_z", 5000, 6, 3.065),
]


@pytest.mark.parametrize(("band", "teff", "av", "extinction"), MIST_ROWS)
def test_the_law_follows_mists_tables(band, teff, av, extinction):
    found = extinction_law([band])(av, np.log10(teff))
    assert found == pytest.approx(extinction, abs=0.012 * max(av, 1))


def test_more_dust_always_dims_a_star_further():
    law = extinction_law([band for band in tabulated() if "GALEX" not in band])
    av, log_teff = np.meshgrid(np.linspace(0, 40, 81), np.linspace(3.3, 5, 35), indexing="ij")
    assert (np.diff(law(av, log_teff), axis=1) > 0).all()


def test_the_slopes_are_the_laws():
    law, x, step = extinction_law(["G", "B"]), np.array([3.3, 3.55, 3.8, 4.3]), 1e-6
    change = law.ratios(x + step) - law.ratios(x - step)
    np.testing.assert_allclose(law.slopes(x), change / (2 * step), atol=1e-6)
    av = np.array([-0.2, 0.1, 5])
    np.testing.assert_allclose(bend_slope(av), (bend(av + step) - bend(av)) / step, atol=1e-5)


def test_given_ratios_are_constant_and_unknown_bands_need_one():
    law = extinction_law(["G", "F606W"], {"G": 0.8, "F606W": 0.9})
    np.testing.assert_allclose(law(3.0, np.array([3.5, 4.2])), [[2.4, 2.4], [2.7, 2.7]])
    assert extinction_ratios(["Bessell_B", "gP1"]).tolist() == list(
        extinction_ratios(["B", "PS_g"])
    )
    for bands, given in [(["F606W"], None), (["g"], None), (["G"], {"g": 1}), (["G"], {"G": -1})]:
        with pytest.raises(InputError):
            extinction_ratios(bands, given)


def test_only_old_metal_poor_stars_are_enhanced():
    feh, log_age = np.array([[-1.5, 10.1], [-1.5, 9.5], [0.1, 10.1]]).T
    # [alpha/Fe] = 0.4 is worth 0.29 dex (Salaris, Chieffi and Straniero 1993).
    np.testing.assert_allclose(metallicity(feh, log_age, 0.4) - feh, [0.29, 0, 0], atol=0.005)
    assert (np.diff(metallicity(np.linspace(-2, 0.5, 200), 10.1, 0.6)) > 0).all()
    np.testing.assert_allclose(iron_of(metallicity(feh / 3, 9.95, 0.6), 9.95, 0.6), feh / 3)
    several, one = {"feh": (-2.0, 0.5)}, {"feh": (-1.0, -1.0)}
    assert [plateau_for({"alpha": a}, several) for a in (0.0, 0.2)] == [0.3, 0]
    assert plateau_for({}, one) == 0
    with pytest.raises(InputError, match="scaled-solar"):
        plateau_for({"alpha": 0.2}, several, 0.3)
