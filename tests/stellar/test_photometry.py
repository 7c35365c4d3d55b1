import numpy as np
import pytest
from scipy.integrate import quad

from emucal.errors import InputError
from emucal.stellar.field.setting import field_priors
from emucal.stellar.gaia import blending
from emucal.stellar.photometry import iter_photometry, read_photometry
from emucal.stellar.priors import mass_function, stellar_priors

BANDS = ["U", "B", "V", "J", "Ks", "G", "BP", "RP"]


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "stars.csv").write_text(text)
        return read_photometry(tmp_path / "stars.csv", BANDS, **options)

    return read


@pytest.mark.parametrize("header", ["V,B_V,U_B", "v,b-v,u-b", "Vmag,B-V,U-B"])
def test_colours_give_magnitudes_with_correlated_errors(read, header):
    stars = read(f"{header},V_sd,B_V_sd,U_B_sd\n10,0.6,0.1,0.03,0.01,0.02\n11,,0.2,0.03,,0.02\n")
    inverse = np.linalg.inv(stars.matrix)
    np.testing.assert_allclose(inverse @ stars.values[0], [10.7, 10.6, 10])
    np.testing.assert_array_equal(stars.values[1], [11, 0.2, np.nan])
    expected = np.array([[14, 10, 9], [10, 10, 9], [9, 9, 9]]) * 1e-4
    np.testing.assert_allclose(inverse * stars.sd[0] ** 2 @ inverse.T, expected)


def test_archive_names(read):
    stars = read(
        "source_id,l,b,phot_g_mean_mag,phot_g_mean_flux_over_error,phot_bp_mean_mag,"
        "phot_rp_mean_mag,bp_rp,j_m,j_msigcom,parallax,parallax_error,parallax_hip,"
        "parallax_error_hip,teff_gspphot\n"
        "49520255665123328,10,20,12,100,12.5,11.4,1.1,10.5,0.02,2,0.1,3,1,5000\n"
        "49520255665123329,10,20,12,50,null,99.99,,10.5,,,,3,1,5000\n"
    )
    assert stars.names == ["J", "G", "BP", "RP"]
    assert list(stars.identifier) == ["49520255665123328", "49520255665123329"]
    np.testing.assert_allclose(stars.sd[:, 1], 2.5 * np.log10([1.01, 1.02]), rtol=0.02)
    np.testing.assert_array_equal(stars.values[1], [np.nan, 12, np.nan, np.nan])
    np.testing.assert_array_equal(stars.extra("parallax"), [[2, 3], [0.1, 1]])
    assert np.isnan(stars.extra("teff")).all()
    assert not any(stars.problem)


def test_bad_rows_are_flagged_and_named(read):
    stars = read("V,V_sd,teff,id\n10,0.1,5000,a\nten,0.1,,b\n10,-1,,c\n,,5000,d\n10,,-999,e\n")
    assert stars.problem[0] == ""
    assert "row 3, column 'V': cannot use 'ten'" in stars.problem[1]
    assert "negative" in stars.problem[2]
    assert "no photometry" in stars.problem[3]
    assert "column 'teff'" in stars.problem[4]
    assert np.isnan(stars.values[1:]).all()


def test_ambiguous_or_absent_bands_are_refused(read):
    with pytest.raises(InputError, match="Sloan"):
        read("g,V\n10,10\n")
    assert read("g,V\n10,10\n", ignore="g").bands == ["V"]
    assert read("u,b,v\n12,11,10\n").bands == ["U", "B", "V"]
    with pytest.raises(InputError, match="no magnitude"):
        read("x,y\n1,2\n")


def test_chunks_hold_every_star():
    chunks = list(iter_photometry({"V": np.arange(7.0)}, BANDS, rows=3))
    assert [list(chunk.values[:, 0]) for chunk in chunks] == [[0, 1, 2], [3, 4, 5], [6]]


def test_the_mass_function_is_kroupas():
    assert quad(mass_function, -1, 6, points=[np.log10(0.5)])[0] == pytest.approx(1, abs=1e-6)
    slopes = np.diff(np.log10(mass_function(np.array([-0.9, -0.8, 0.2, 0.3]))))[::2] / 0.1
    np.testing.assert_allclose(slopes, [-0.3, -1.3])


def test_priors_respect_the_grid():
    bounds = {"feh": (0.0, 0.0), "log_age": (8.0, 10.0)}
    assert stellar_priors(bounds)["feh"].family == "Fixed"
    for wrong in ({"log_age": "Normal(4.5, 0.1)"}, {"feh": 0.3}, {"age": 9}):
        with pytest.raises(InputError, match="prior on"):
            stellar_priors(bounds, wrong)


def test_a_positive_prior_must_reach_the_grid():
    with pytest.raises(InputError, match="outside the grid"):
        stellar_priors({"feh": (-2.0, -1.0), "log_age": (8.0, 10.0)}, {"feh": "HalfNormal(0.2)"})


def test_field_priors_are_named_in_any_case():
    bounds = {"feh": (-2.0, 0.5), "log_age": (8.0, 10.0)}
    assert "av" not in field_priors(bounds)
    assert field_priors(bounds, {"Av": "Uniform(0, 1)"})["av"].family == "Uniform"
    with pytest.raises(InputError, match="given twice"):
        field_priors(bounds, {"Av": 0.1, "av": 0.2})


def test_gaia_saturates(read):
    stars = read("G,RP\n4,\n7,2\n")
    np.testing.assert_allclose(stars.faults, [[0.02, 0], [0, 0.4]])


def test_a_faint_bp_is_poor_in_a_colour_too(read):
    np.testing.assert_allclose(read("G,BP\n18,19\n19,20.5\n").faults, [[0, 0], [0, 0.25]])
    np.testing.assert_allclose(read("G,BP_RP\n18,2\n19.4,2\n").faults, [[0, 0], [0, 0.25]])


def test_blended_bp_and_rp_get_errors_as_large_as_their_excess():
    # The Sun's colours, then with a neighbour that doubles BP, then without G.
    values = np.array([[15, 15.33, 14.51], [15, 14.58, 14.51], [np.nan, 14.58, 14.51]])
    found = blending(["G", "BP", "RP"], values)
    assert not found[[0, 2]].any()
    assert found[1, 0] == 0
    assert 0.35 < found[1, 1] < 0.75


def test_a_ragged_line_stops_no_other(tmp_path):
    (tmp_path / "stars.csv").write_text("V,B,id\n10,11,a\n10,5,11,b\n9,10,c\n8,9,d\n7")
    [stars] = iter_photometry(tmp_path / "stars.csv", BANDS, rows=9)
    np.testing.assert_array_equal(stars.values[:, 1], [10, np.nan, 9, 8, np.nan])
    assert "4 cells, not 3" in stars.problem[1]
