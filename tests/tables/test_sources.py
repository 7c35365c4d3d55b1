import gzip
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xarray as xr

from emucal.errors import InputError
from emucal.tables import files, iter_tables, read_table, table, write_csv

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
        case ".csv" | ".gz":
            frame.to_csv(path)
        case suffix:
            astropy = pytest.importorskip("astropy.table")
            astropy.Table.from_pandas(frame).write(path, format={".vot": "votable"}.get(suffix))


FORMATS = ["csv", "csv.gz", "xlsx", "parquet", "nc", "ecsv", "fits", "vot"]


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
    write_csv(pd.DataFrame({"v": values, "=name": ["=1+1", "@x", "-3", "B"]}), tmp_path / "o.csv")
    found = read_table(tmp_path / "o.csv")
    np.testing.assert_array_equal(found.numbers("v"), values)
    assert found.text("=name").tolist() == ["=1+1", "@x", "-3", "B"]


@pytest.mark.parametrize("text", ["plain", 'a "b", c', "two\nlines", "two\rlines"])
def test_written_tables_return_whatever_their_text_holds(tmp_path, text):
    columns = {text: [text, None], "n": [2**62 + 1, 2], "v": [np.nan, 0.1], "ok": [True, False]}
    write_csv(frame := pd.DataFrame(columns), tmp_path / "o.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "o.csv"), frame)
    assert (b'"' in (tmp_path / "o.csv").read_bytes()) == (text != "plain")


def test_a_written_table_is_compressed_if_its_name_says_so(tmp_path):
    write_csv(FRAME, tmp_path / "o.csv.gz")
    assert gzip.decompress((tmp_path / "o.csv.gz").read_bytes()) == b"a,y\n0.5,-1.25\n2,1234.5\n"


def test_no_heavy_package_is_imported():
    heavy = "{'pymc', 'pytensor', 'arviz', 'astropy', 'openpyxl'}"
    code = f"import sys, emucal.tables; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
