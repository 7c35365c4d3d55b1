"""What each column of a table of stars is taken for."""

import gzip
import io

import numpy as np
import pandas as pd
import pytest

from emucal.errors import EmucalWarning, InputError
from emucal.stellar.cluster.observed import prepare
from emucal.stellar.grid import BUNDLED_BANDS, read_grid
from emucal.stellar.photometry import iter_photometry, read_photometry
from emucal.stellar.reading import read_cluster
from emucal.stellar.values import scale_of


def read(text, **options):
    table = pd.read_csv(io.StringIO(text.replace(" / ", "\n")))
    stars = read_photometry(table, BUNDLED_BANDS, **options)
    assert sorted({*stars.columns.values(), *stars.layout.passed_over}) == sorted(table.columns)
    return stars


def meanings(text):
    return dict(pair.split("=") for pair in text.split())


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        # Gaia's magnitudes and its colours share names.
        ("G,G_BP,G_RP / 11,11.6,10.3", "G=G BP=G_BP RP=G_RP"),
        ("G,G_BP,G_RP / 3,3.4,2.5", "G=G BP=G_BP RP=G_RP"),
        ("G,G_BP,G_RP / 11,-0.6,0.7", "G=G G_BP=G_BP G_RP=G_RP"),
        ("g,g_bp,g_rp / 11,11.6,10.3", "G=g BP=g_bp RP=g_rp"),
        ("G_BP,G_RP / 11.6,10.3", "BP=G_BP RP=G_RP"),
        ("phot_g_mean_mag,bp_g,g_rp / 3,0.4,0.5", "G=phot_g_mean_mag G_RP=g_rp BP_G=bp_g"),
        ("Gmag,G_BP-G_RP / 11,1.3", "G=Gmag BP_RP=G_BP-G_RP"),
        ("GMAG,BPMAG,RPMAG,E_GMAG / 11,11.6,10.3,0.1", "G=GMAG BP=BPMAG RP=RPMAG G_sd=E_GMAG"),
        # Other spellings of bands, colours and errors.
        ("GBP,GRP,K / 11.6,10.3,9", "BP=GBP RP=GRP Ks=K"),
        ("J_2M,sigJ_2M,2MASS_H,H_unc / 9,.1,8,.1", "J=J_2M J_sd=sigJ_2M H=2MASS_H H_sd=H_unc"),
        ("j_m,j_cmsig,k_m,k_msigcom / 9,.1,8,.1", "J=j_m J_sd=j_cmsig Ks=k_m Ks_sd=k_msigcom"),
        ("j_m_2mass,j_msig_2mass / 9,.1", "J=j_m_2mass J_sd=j_msig_2mass"),
        ("w1mpro,w1sigmpro,W2mag / 9,.1,9", "WISE_W1=w1mpro WISE_W1_sd=w1sigmpro WISE_W2=W2mag"),
        ("V,uncV,B_V,uncBV / 9,.1,.5,.1", "V=V V_sd=uncV B_V=B_V B_V_sd=uncBV"),
        ("V,eV,BV,eBV,UB / 9,.1,.5,.1,0", "V=V V_sd=eV B_V=BV B_V_sd=eBV U_B=UB"),
        ("V (mag),sigma(V),(B-V) / 9,.1,.5", {"V": "V (mag)", "V_sd": "sigma(V)", "B_V": "(B-V)"}),
        ("mag_V,magerr_V,Ic,V-K / 9,.1,8,2", "V=mag_V V_sd=magerr_V I=Ic V_Ks=V-K"),
        ("V,[Fe/H],e_[Fe/H] / 9,0,.1", "V=V feh=[Fe/H] feh_sd=e_[Fe/H]"),
        ("HIP,Source,Gmag / 1,2,9", "G=Gmag id=Source"),
        ("star,source,V / a,7,9 / b,7,9", "V=V id=star"),
        ("g_ps,sigg_ps,psfMag_r / 9,.1,9", "PS_g=g_ps PS_g_sd=sigg_ps SDSS_r=psfMag_r"),
        ("gMeanPSFMag,gMeanPSFMagErr / 9,.1", "PS_g=gMeanPSFMag PS_g_sd=gMeanPSFMagErr"),
        # Letters that several systems share.
        ("u,g,r,i,z / 9,9,9,9,9", "SDSS_u=u SDSS_g=g SDSS_r=r SDSS_i=i SDSS_z=z"),
        ("U,G,R,I,Z / 9,9,9,9,9", "SDSS_u=U SDSS_g=G SDSS_r=R SDSS_i=I SDSS_z=Z"),
        ("Gmag,g,r,i,z,y / 9,9,9,9,9,9", "G=Gmag PS_g=g PS_r=r PS_i=i PS_z=z PS_y=y"),
        ("Gmag,BP-RP,gmag,e_gmag,rmag,g-r / 9,1,9,.1,9,.5", "G=Gmag BP_RP=BP-RP"),
        # What only looks like photometry.
        ("V,B_V,v_r / 9,.5,0.4", "V=V B_V=B_V"),
        ("v,b_v,v_r / 9,.5,0.4", "V=v B_V=b_v V_R=v_r"),
        ("v,b_v,v_r / 9,.5,33", "V=v B_V=b_v"),
        ("G,BP,Vr,RV,R_V,v_b / 9,9.4,0.4,-0.4,-0.4,12", "G=G BP=BP"),
        ("G,BP,v_h,V_b,v_k / 9,9.4,3,-0.4,3", "G=G BP=BP"),
        ("v,v_i / 9,0.9", "V=v V_I=v_i"),
        ("VMag,BMag / 9,9.5", "V=VMag B=BMag"),
        ("G,BP,V_R,V_phi / 9,9.4,0.4,220", "G=G BP=BP"),
        ("V,B-V,V-R / 9,.5,0.4", "V=V B_V=B-V V_R=V-R"),
        ("G,BP,U,V,W / 9,9.4,10,9,3", "G=G BP=BP"),
        ("G,BP,L,B,R,K / 12,12.4,100,12,0.9,31", "G=G BP=BP"),
        ("V,Vmag,B-V / -21,9,.5", "V=Vmag B_V=B-V"),
        ("GMag,BPmag,RPmag,b_Gmag / 4,9.4,8.5,0.3", "BP=BPmag RP=RPmag"),
        ("V,B-V,E_B-V,E(B-V) / 9,.5,.3,.3", "V=V B_V=B-V"),
        ("V,B-V,E_V,E_B-V / 9,.5,.1,.1", "V=V B_V=B-V V_sd=E_V B_V_sd=E_B-V"),
        # Gaia's own parameters, and other people's.
        ("Gmag,Teff,logg,[Fe/H] / 9,5000,4,0", "G=Gmag"),
        ("Gmag,Teff,e_Teff,logg / 9,5000,50,4", "G=Gmag teff=Teff teff_sd=e_Teff log_g=logg"),
        ("GMAG,TEFF,b_TEFF,FEH,e_FEH / 9,5000,4900,0,.1", "G=GMAG feh=FEH feh_sd=e_FEH"),
        ("Gmag,teff / 9,5000", "G=Gmag teff=teff"),
        ("Vmag,Teff / 9,5000", "V=Vmag teff=Teff"),
    ],
)
def test_meanings(table, expected):
    assert read(table).columns == (meanings(expected) if isinstance(expected, str) else expected)


def test_any_column_can_be_renamed():
    table = "m1,e_m1,m2,s2,V,v_r,Gmag,Teff / 9,.1,9.5,.2,3,0.4,9,5000"
    rename = {"m1": "V", "m2": "B", "s2": "B_sd", "v_r": "V-R", "Teff": "teff"}
    assert read(table, rename=rename).columns == meanings(
        "V=m1 V_sd=e_m1 B=m2 B_sd=s2 V_R=v_r G=Gmag teff=Teff"
    )
    assert read("B,V / 9,10", rename={"B": "V", "V": "B"}).values.tolist() == [[10, 9]]
    with pytest.raises(InputError, match="no column 'm3'"):
        read(table, rename={"m3": "V"})
    with pytest.raises(InputError, match="all renamed to 'V'"):
        read(table, rename={"m1": "V", "m2": "V"})


@pytest.mark.parametrize(
    "table",
    [
        "Vmag,e_Vmag,Kmag,e_Kmag / 9,,8, / 9,.1,8,.1",
        "Vmag,k_m,k_cmsig / 9,8, / 9,8,.1",
        "Vmag,W3mag,e_W3mag / 9,8, / 9,8,.1",
        "Vmag,Kmag,Qflg / 9,8,AAU / 9,8,UAA",
        "Vmag,l_Imag,Imag / 9,>,8 / 9,,8",
        "V,J,sigJ / 9,8,-9.9 / 9,8,.1",
        "V,B-V / 9,9.999 / 9,.5",
        "V,J / 9,-9.99 / 9,9.99",
    ],
)
def test_limits_and_placeholders_are_not_measurements(table):
    stars = read(table)
    assert np.isfinite(stars.values).tolist() == [[True, False], [True, True]]


def test_errors_come_from_fluxes():
    stars = read("Gmag,FG,e_FG,BPmag,RFBP / 9,5000,50,9.4,200")
    np.testing.assert_allclose(stars.sd[0], 2.5 * np.log10([1.01, 1.005]), rtol=0.01)


def test_units_in_names_are_converted():
    stars = read("V,e_V (mmag),Plx [arcsec],e_Plx,Pmem (%) / 9,20,0.05,0.001,80")
    np.testing.assert_allclose(stars.sd, 0.02)
    np.testing.assert_allclose(stars.extra("parallax")[:, 0], [50, 1])
    assert stars.extra("membership")[0] == pytest.approx(0.8)
    with pytest.raises(InputError, match="is in 'pc'"):
        read("V,parallax (pc) / 9,3")


def test_units_as_archives_write_them():
    units = ["Magnitude[mag]", "mag(AB)", "---", "mmag", "km / s"]
    assert [scale_of("magnitude", unit) for unit in units] == [1, 1, 1, 0.001, None]


@pytest.mark.parametrize("name", ["stars.fits", "stars.vot", "stars.ecsv", None])
def test_units_in_files_are_converted(tmp_path, name):
    table = pytest.importorskip("astropy.table").QTable(
        {"V": [9.0], "V_R": [0.4], "parallax": [0.05], "parallax_error": [1.0]},
        units={"V": "mag", "V_R": "km/s", "parallax": "arcsec", "parallax_error": "mas"},
    )
    if name:
        table.write(tmp_path / name, format="votable" if "vot" in name else None)
    (stars,) = iter_photometry(tmp_path / name if name else table, BUNDLED_BANDS, rows=5)
    assert stars.names == ["V"]
    np.testing.assert_allclose(stars.extra("parallax")[:, 0], [50, 1])


def test_gaias_bulk_files(tmp_path):
    names = ["source_id", "parallax", "phot_g_mean_mag", "bp_rp"]
    lines = ["# %ECSV 1.0", "# ---", "# delimiter: ','", "# datatype:"]
    for name in names:
        kind = "int64" if name == "source_id" else "float64"
        lines += ["# -", f"#   name: {name}", f"#   datatype: {kind}", "#   description: >-"]
        lines += ["#     words"] * 300
    lines += [",".join(names), "4295806720,null,17.6,1.1", "34361129088,3.2,17.5,null"]
    (tmp_path / "GaiaSource.csv.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    (stars,) = iter_photometry(tmp_path / "GaiaSource.csv.gz", BUNDLED_BANDS, rows=5)
    np.testing.assert_array_equal(stars.values, [[17.6, 1.1], [17.5, np.nan]])
    np.testing.assert_array_equal(stars.extra("parallax")[0], [np.nan, 3.2])
    assert list(stars.identifier) == ["4295806720", "34361129088"]


def test_small_chunks_are_understood_as_the_whole_table_is():
    table = {"G": [11, 12, 13], "G_RP": [np.nan, 11.3, 12.3]}
    assert [c.names for c in iter_photometry(table, BUNDLED_BANDS, rows=1)] == [["G", "RP"]] * 3


def test_a_cluster_counts_a_star_once_however_many_rows_measure_it():
    rows = "1,9.0,.5 / 2,11,.7 / 1,9.1,.4 / 1,9.02, / 3,, / ,12,.8 / ,13,.9"
    observed = prepare(read(f"No,V,BV / {rows}".replace("/ 1,", "/ a,")))
    np.testing.assert_allclose(observed.values, [[9.02, 0.45], [11, 0.7], [12, 0.8], [13, 0.9]])
    assert observed.star_of_row.tolist() == [0, 1, 0, 0, -1, 2, 3]
    assert len(prepare(read("name,V,BV / M67,9,.5 / M67,11,.7 / M67,12,.8"))) == 3


@pytest.mark.parametrize(
    ("more", "gaia", "passband"),
    [
        ({}, None, "EDR3"),
        ({}, "dr2", "DR2Rev"),
        ({"designation": "Gaia DR2 42"}, None, "DR2Rev"),
        ({"designation": "Gaia DR2 42"}, "DR3", "EDR3"),
        ({"ref_epoch": 2015.5}, None, "DR2Rev"),
        ({"teff_val": 5000}, None, "DR2Rev"),
        ({"dr2_source_id": 42}, None, "EDR3"),
    ],
)
def test_the_passbands_are_those_of_the_tables_release(more, gaia, passband):
    reading = read_cluster({"G": [9], **more}, None, gaia=gaia)
    assert reading.passbands["G"].startswith(f"Gaia_G_{passband},")


def test_a_grid_of_another_release_is_not_used_in_silence():
    grid = read_grid(bands=["G"])
    with pytest.warns(EmucalWarning, match="shows Gaia DR2"):
        read_cluster({"G": [9], "ref_epoch": 2015.5}, grid)
    with pytest.raises(InputError, match="not those of DR2"):
        read_cluster({"G": [9]}, grid, gaia="DR2")


@pytest.mark.parametrize(
    ("name", "rows", "quantities", "errors"),
    [
        ("gaia_benchmark_stars_ubv.csv", 192, "V J H Ks G BP RP U_B B_V", "J H Ks parallax"),
        ("hyades_gaia_dr2.csv", 515, "G BP RP", "parallax"),
        ("m13_bv.txt", 2152, "V B_V", "V B_V"),
        ("m45_webda.txt", 868, "V U_B B_V", ""),
        ("m67_ubv.csv", 497, "V U_B B_V", ""),
        ("ngc188_base9.phot", 914, "J H Ks G BP RP PS_g PS_r PS_i PS_z PS_y", None),
        ("ngc2516_vizier.csv", 1428, "G BP_RP", "G BP_RP parallax"),
        ("praesepe_rotators.csv", 652, "Ks G BP RP", "G BP RP parallax"),
        ("ten_parsec_sample.csv", 559, "U B V R I J H Ks G BP RP", "parallax"),
    ],
)
def test_real_files(shared, name, rows, quantities, errors):
    stars = read_cluster(shared / "outside/photometry" / name, None).stars
    assert (len(stars), stars.names) == (rows, quantities.split())
    stated = {key[:-3] for key in stars.columns if key.endswith("_sd")} - {"parallax_hip"}
    assert stated == set((quantities if errors is None else errors).split())
    assert all(problem.endswith("has no photometry") for problem in stars.problem if problem)
