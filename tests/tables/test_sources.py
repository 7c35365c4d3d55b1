import gzip
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xarray as xr

from emucal.errors import EmucalWarning, InputError
from emucal.tables import astronomy, files, iter_tables, read_table, table, write_table

VALUES = [[0.5, -1.25], [2.0, 1234.5]]
FRAME = pd.DataFrame(VALUES, columns=["a", "y"])


def read(tmp_path, text, name="t.csv"):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read_table(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "a,y\n0.5,-1.25\n2,1234.5",
        "\ufeffa,y\r\n0.5,-1.25\r\n\r\n2,1234.5\r\n,\r\n",
        "a\ty\r0.5\t-1.25\r2\t1234.5\r",
        "a;y\n0,5;-1,25\n2;1234,5\n",
        "a\ty\n0,5\t-1,25\n2\t1234,5\n",
        'a,y\n"0,5","-1,25"\n2,"1234,5"\n',
        "sep=|\na|y\n0.5|-1.25\n2|1234.5\n",
        "  a     y\n 0.5 -1.25\n 2  1.2345D+03\n",
        "# made by run 3, again\n# a y\n0.5 -1.25\n# half way\n2 1234.5\n",
        "#a,y\n0.5,-1.25\n2,1234.5\n",
        "Two words\na y\n0.5 -1.25\n2 1234.5\n",
        "My runs\nSeed,42\n\na , y \n 0.5, \N{MINUS SIGN}1.25\n2 ,1234.5\n",
        "My runs,\n,\na,y,\n0.5,-1.25,\n2,1234.5\n",
        '"a" "y"\n"1" 0.5 -1.25\n"2" 2 1234.5\n',
        '"a","y"\n"7",0.5,-1.25\n"3",2,1234.5\n',
        "a\ty\nfirst\t0.5\t-1.25\nsecond\t2\t1234.5\n",
        "a y\n0,5 -1,25\n2 1234,5\n",
        "# a y\n# m kg/s\n0.5 -1.25\n2 1234.5\n",
        "a y\n--- ---\n0.5 -1.25\n2 1234.5\n",
        "a,y\n0.5,-1.25\n#1,7\n#0.7,3\n2,1234.5\n",
        pytest.param("# note, again\n" * 1500 + "a;y\n0.5;-1.25\n2;1234.5\n", id="long comment"),
        ",a,y\n0,0.5,-1.25\n1,2,1234.5\n",
        "Unnamed: 0,a,y\n0,0.5,-1.25\n1,2,1234.5\n",
    ],
)
def test_layouts_of_text_agree(tmp_path, text):
    found = read(tmp_path, text)
    assert found.columns == ("a", "y")
    assert found.matrix(["A", "y"]).tolist() == VALUES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("a,y\n", "header but no rows"),
        ("1,2\n3,4\n", "no header"),
        ("a,a,y\n1,2,3\n", "more than one column is named 'a'"),
        ("a,,y\n1,2,3\n", "column 2 has values but no name"),
        ("a,y\n1,2\n3,4\n5", "row 4: has 1 cells"),
        ("a,y\n1,2\n3,4,5\n6,7\n", "row 3: has 3 cells"),
        ("a\ty\tz\n1\t2\t3\n4\t5", "row 3: has 2 cells"),
        ("a,y,z\n1,2,3\n4,5\n6,7,8\n", "row 3: has 2 cells"),
        ("a y z\n1 2 3\n4 5\n6 7\n6 7 8\n1 2 3\n", "row 3: has 2 cells"),
        ("a\ty\tz\n" + "1\t2\t30\n" * 5 + "1\t30\n", "row 7: has 2 cells"),
        ("a,y\n1,0,5\n2,0,7\n", "row 2: has 3 cells"),
        ("a,y\nm,s\n1,2\n", "row 2: .*row of units"),
        ("a y\nm s\n1 2\n", "row 2: .*row of units"),
        ("a y\n[furlong] [week]\n1 2\n", "row 2: .*row of units"),
        ("a y\nfurlong s\n1 2\n", "row 2: .*row of units"),
        ("# a y\nK m\n1 2\n", "row 2: .*row of units"),
        ("a y\nkg\n1 2\n", "row 2: .*row of units"),
        ('{\n "a": [1, 2]\n}', "is JSON; the formats that are read"),
        ('[{"a": 1}]', "is JSON; the formats that are read"),
        (b"RDX3\nX\n", "an R data file; the formats that are read"),
        (b"\x93NUMPY\x01", "binary file.*the formats that are read"),
        ("a,y\n1,2\nTotal,2\n", "row 3: 'Total'"),
        ("Title\n\na,y\n1,2\n\n3,oops\n", r"t.csv, row 6, column 'y'.*'oops'"),
        ("a,y\n1,NaN\n", "row 2, column 'y'.*'NaN'"),
        ("a,y\n1,1e999\n", "row 2, column 'y'.*'1e999'"),
        ("a,y\n1,2\n#N/A,3\n", "row 3, column 'a'.*'#N/A'"),
        ("a\ty\n1\t1,234\n", "'1,234'"),
        ("a;y\n0,5;6.100\n1,5;2\n", "'6.100'"),
        ('a,y,note\n1,2,"open\n3,4,x\n5,6,x\n', "row 2.*quotation mark"),
        ("<!DOCTYPE html><html>404</html>", "HTML page"),
        (b"PK\x03\x04abc", "archive"),
        ("a,y\n1,2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_text_names_its_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text).matrix(["a", "y"])


def test_cells_are_available_as_text_and_leniently(tmp_path):
    found = read(tmp_path, 'id,v\n6917529027641081857,1\n007,n/a\n"a, b",\n')
    assert found.text("id").tolist() == ["6917529027641081857", "007", "a, b"]
    values, bad = found.lenient("v")
    np.testing.assert_array_equal(values, [1, np.nan, np.nan])
    assert bad.tolist() == [False, True, False]


def test_find_prefers_the_exact_name_and_refuses_a_tie():
    found = read_table({"Ab": [1], "AB": [2], "Log Age": [3]})
    assert [found.find(name) for name in ("AB", "ab", "log_age")] == ["AB", None, "Log Age"]


def save(frame, path):
    match path.suffix:
        case ".xlsx":
            frame.to_excel(path, startrow=2, startcol=1)
        case ".parquet":
            frame.to_parquet(path)
        case ".nc":
            frame.to_xarray().to_netcdf(path, engine="h5netcdf")
        case ".feather":
            frame.to_feather(path)
        case ".csv" | ".gz" | ".xz" | ".bz2":
            frame.to_csv(path)
        case suffix:
            astropy = pytest.importorskip("astropy.table")
            astropy.Table.from_pandas(frame).write(path, format={".vot": "votable"}.get(suffix))


FORMATS = [
    "csv",
    "csv.gz",
    "csv.xz",
    "csv.bz2",
    "xlsx",
    "parquet",
    "feather",
    "nc",
    "ecsv",
    "fits",
    "vot",
]


@pytest.mark.parametrize("suffix", FORMATS)
def test_formats_agree_whole_and_in_chunks(tmp_path, suffix):
    frame = pd.DataFrame({"a": np.arange(7) / 4, "y": [1, np.nan, 3, 4, 5, 6, 7]})
    frame["name"] = list("pqrstuv")
    save(frame, path := tmp_path / f"t.{suffix}")
    whole, chunks = read_table(path), list(iter_tables(path, rows=3))
    assert [len(chunk) for chunk in chunks] == [3, 3, 1]
    for parts in ([whole], chunks):
        values = np.vstack([part.matrix(["a", "y"]) for part in parts])
        np.testing.assert_array_equal(values, frame[["a", "y"]])
        assert "".join(np.concatenate([part.text("name") for part in parts])) == "pqrstuv"
        np.testing.assert_array_equal(np.concatenate([part.rows for part in parts]), whole.rows)


@pytest.mark.parametrize("suffix", ["csv.gz", "xlsx", "parquet", "nc", "fits", "vot"])
def test_a_cut_off_file_says_so(tmp_path, suffix):
    frame = pd.DataFrame(np.random.default_rng(0).random((900, 2)), columns=["a", "y"])
    save(frame, path := tmp_path / f"t.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=r"cut.off"):
        read_table(path)


def test_the_one_sheet_with_numbers_is_read(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    book.active.append(["Notes"])
    for title in ("first", "second"):
        sheet = book.create_sheet(title)
        for row in (["a", "y"], *VALUES):
            sheet.append(row)
        book.save(path)
        if title == "first":
            assert read_table(path).values.tolist() == VALUES
    with pytest.raises(InputError, match="'first', 'second'"):
        read_table(path)


@pytest.mark.parametrize(
    "source",
    [
        FRAME,
        FRAME.astype(str),
        FRAME.astype("Float64"),
        FRAME.set_index("a"),
        FRAME.to_dict("list"),
        FRAME.to_dict("records"),
        FRAME.to_records(index=False),
        FRAME.to_xarray(),
        xr.Dataset({"v": (("run", "name"), VALUES)}, {"name": ["a", "y"]}),
    ],
)
def test_tables_in_memory_agree(source):
    assert read_table(source).matrix(["a", "y"]).tolist() == VALUES


def test_masked_entries_are_empty():
    found = read_table({"a": np.ma.array([1, 2], mask=[0, 1])})
    np.testing.assert_array_equal(found.numbers("a"), [1, np.nan])


def test_astropy_tables_keep_their_masks_and_units(tmp_path):
    astropy = pytest.importorskip("astropy.table")
    column = astropy.MaskedColumn([1.0, 2.0], mask=[False, True], unit="arcsec")
    sources = [astropy.QTable({"plx": column, "n": [1, 2]})]
    for name in ("t.fits", "t.ecsv", "t.vot"):
        sources[0].write(tmp_path / name, format="votable" if name == "t.vot" else None)
        sources.append(tmp_path / name)
    for source in sources:
        for found in (read_table(source), next(iter_tables(source))):
            np.testing.assert_array_equal(found.numbers("plx"), [1, np.nan])
            assert found.units == {"plx": "arcsec"}


def test_gaia_bulk_files_are_read_in_blocks(tmp_path, monkeypatch):
    pytest.importorskip("astropy")
    monkeypatch.setattr(astronomy, "_BLOCK_CELLS", 6)
    text = (
        "# %ECSV 1.0\n# ---\n# delimiter: ','\n# datatype:\n"
        "# - {name: source_id, datatype: int64}\n# - {name: plx, unit: mas, datatype: float32}\n"
        "# - {name: flag, datatype: bool}\n# meta:\n"
        + "".join(f"#   key{k}: {k}\n" for k in range(1000))
        + 'source_id,plx,flag\n6917529027641081857,null,"False"\n2,0.5,null\n3,2,"True"\n'
    )
    whole = read(tmp_path, gzip.compress(text.encode()), "GaiaSource.csv.gz")
    for parts in ([whole], list(iter_tables(whole.where, rows=2))):
        values = np.concatenate([part.numbers("plx") for part in parts])
        np.testing.assert_array_equal(values, [np.nan, 0.5, 2])
        assert (parts[0].text("source_id")[0], parts[-1].rows[-1]) == ("6917529027641081857", 2)
        assert parts[-1].units == {"plx": "mas"}


def test_vizier_text_gives_its_units(tmp_path):
    found = read(tmp_path, "#Title: stars\n\nHIP\tPlx\n \tmas\n---\t-----\n1\t2.5\n")
    assert (found.values.tolist(), found.units) == ([[1, 2.5]], {"Plx": "mas"})


@pytest.mark.parametrize("header", ["id,y\n", "id y\n", "# id y\n"])
@pytest.mark.parametrize("third", ["r3", "#3"])
def test_labels_may_start_with_a_hash(tmp_path, header, third):
    rows = f"#1,0.5\n#2,1.5\n# a remark\n{third},2.5\n".replace(",", header[-3])
    found = read(tmp_path, header + rows)
    assert found.numbers("y").tolist() == [0.5, 1.5, 2.5]
    assert "lines passed over as comments: 4" in found.notes


def test_a_row_that_may_be_commented_out_is_pointed_out(tmp_path):
    with pytest.warns(EmucalWarning, match="row 3: .*is read as data"):
        assert len(read(tmp_path, "id,y\n1,0.5\n#2,1.5\n3,2.5\n")) == 3
    with pytest.warns(EmucalWarning, match="row 3: .*is left out"):
        assert len(read(tmp_path, "id,y\nr1,0.5\n#r2,1.5\nr3,2.5\n")) == 2


def test_a_header_of_bands_below_a_title_is_no_row_of_units(tmp_path):
    assert read(tmp_path, "Photometry of some stars\nV K\n9.5 7.5\n").columns == ("V", "K")


def test_one_column_may_have_decimal_commas(tmp_path):
    assert read(tmp_path, "y\n0,5\n-1,25\n2\n").numbers("y").tolist() == [0.5, -1.25, 2]


@pytest.mark.parametrize("separator", "\t,")
def test_rows_may_omit_their_trailing_cells(tmp_path, separator):
    text = "# No,V,BV,N\n1,9.5,0.5,2\n2,9.7\n3,9.1,,1\n4,9.2,0.6\n".replace(",", separator)
    found = read(tmp_path, text)
    for part in (found, next(iter_tables(found.where, lenient=True))):
        np.testing.assert_array_equal(part.numbers("N"), [2, np.nan, 1, np.nan])
        assert part.notes == ("lines with their last cells taken as empty: 3, 5",)


def test_a_repeated_name_matters_only_if_it_is_used(tmp_path):
    found = read(tmp_path, "a,note,y,note,a\n1,p,2,q,1\n")
    assert found.matrix(["a", "y"]).tolist() == [[1, 2]]
    with pytest.raises(InputError, match="more than one column is named 'note'"):
        found.text("note")


@pytest.mark.parametrize("name", ["t.json", "t.RData", "t.rds", "t.npz", "t.xls"])
def test_other_formats_are_refused_with_those_that_are_read(tmp_path, name):
    with pytest.raises(InputError, match=r"not read; .*CSV.*Parquet"):
        read(tmp_path, gzip.compress(b"RDX3"), name)


@pytest.mark.parametrize("name", ["m45_webda.txt", "m13_bv.txt", "ngc188_base9.phot"])
def test_photometry_is_read_as_its_owners_saved_it(shared, name):
    path = shared / "outside" / "photometry" / name
    found = read_table(path)
    assert len(found) == len(path.read_text().splitlines()) - 1
    assert not found.bad.any()


def test_limits_bind_whole_tables_but_not_chunked_ones(tmp_path, monkeypatch):
    text = "a,y\n" + "1,2\n" * 100
    monkeypatch.setattr(table, "MAX_CELLS", 50)
    with pytest.raises(InputError, match="limit of 50 cells"):
        read(tmp_path, gzip.compress(text.encode()), "t.csv.gz")
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    with pytest.raises(InputError, match="limit is 100"):
        read(tmp_path, text)
    assert sum(map(len, iter_tables(tmp_path / "t.csv", rows=20))) == 100


def test_missing_astropy_is_explained(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "astropy.table", None)
    with pytest.raises(InputError, match=r"emucal\[astro\]"):
        read(tmp_path, "SIMPLE", "t.fits")


def test_written_numbers_return_exactly_and_text_stays_text(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=4) * 10.0 ** rng.integers(-200, 200, 4)
    write_table(pd.DataFrame({"v": values, "=name": ["=1+1", "@x", "-3", "B"]}), tmp_path / "o.csv")
    found = read_table(tmp_path / "o.csv")
    np.testing.assert_array_equal(found.numbers("v"), values)
    assert found.text("=name").tolist() == ["=1+1", "@x", "-3", "B"]


@pytest.mark.parametrize("text", ["plain", 'a "b", c', "two\nlines", "two\rlines"])
def test_written_tables_return_whatever_their_text_holds(tmp_path, text):
    columns = {text: [text, None], "n": [2**62 + 1, 2], "v": [np.nan, 0.1], "ok": [True, False]}
    write_table(frame := pd.DataFrame(columns), tmp_path / "o.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "o.csv"), frame)
    assert (b'"' in (tmp_path / "o.csv").read_bytes()) == (text != "plain")


def test_a_written_table_is_compressed_if_its_name_says_so(tmp_path):
    write_table(FRAME, tmp_path / "o.csv.gz")
    assert gzip.decompress((tmp_path / "o.csv.gz").read_bytes()) == b"a,y\n0.5,-1.25\n2,1234.5\n"


def test_no_heavy_package_is_imported():
    heavy = "{'pymc', 'pytensor', 'arviz', 'astropy', 'openpyxl'}"
    code = f"import sys, emucal.tables; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
