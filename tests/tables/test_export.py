"""Tables are written in the format that their names say, and their text stays text."""

import os

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

import emucal as ec
from emucal.cli import main
from emucal.errors import InputError
from emucal.tables import export
from emucal.tables.export import check_table, unprotected, write_table

FRAME = pd.DataFrame(
    {"x": [0.25, np.nan, -1e-300], "n": [1, 2, 3], "text": ["a", 'b, "c"\t', "é"], "ok": True}
)
READERS = {
    "csv": (b"x,n", pd.read_csv),
    "out": (b"x,n", pd.read_csv),
    "tsv": (b"x\tn", pd.read_table),
    "CSV.GZ": (b"\x1f\x8b", pd.read_csv),
    "tsv.bz2": (b"BZh", pd.read_table),
    "csv.xz": (b"\xfd7zXZ", pd.read_csv),
    "xlsx": (b"PK", pd.read_excel),
    "parquet": (b"PAR1", pd.read_parquet),
    "feather": (b"ARROW1", pd.read_feather),
    "nc": (b"\x89HDF", lambda path: xr.load_dataset(path).to_pandas().reset_index(drop=True)),
}
TEXTS = ["-dP", "=1+1", " @x", "+", "\tx", "'-dP", "''=a", "'quoted'", "-3", "'-3", "#N/A", "a-b"]


@pytest.mark.parametrize("ending", READERS)
def test_pieces_make_one_table_in_the_named_format(ending, tmp_path):
    (start, read), path = READERS[ending], tmp_path / f"t.{ending}"
    assert write_table(iter([FRAME[:0], FRAME[:1], FRAME[1:]]), path) == 3
    assert path.read_bytes().startswith(start)
    pd.testing.assert_frame_equal(read(path), FRAME, check_dtype=False, rtol=1e-15, atol=0)


def test_a_piece_is_written_before_the_next_is_made(tmp_path):
    def pieces():
        for _ in range(3):
            sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))
            yield pd.DataFrame({"x": np.arange(10_000)})

    sizes = []
    write_table(pieces(), tmp_path / "t.csv")
    assert sizes[0] < sizes[1] < sizes[2]


@pytest.mark.parametrize("name", ["t.json", "t.xls", "t.fits", "t.xlsx.gz", "t.csv.zip", "t.png"])
def test_a_format_that_is_not_written_is_refused(name, tmp_path):
    with pytest.raises(InputError, match=r"a table is written as \.csv"):
        write_table(FRAME, tmp_path / name)
    assert os.listdir(tmp_path) == []


def test_a_table_that_the_format_cannot_hold_is_refused(tmp_path, monkeypatch):
    check_table(tmp_path / "t.xlsx", 2**20 - 1)
    with pytest.raises(InputError, match="1,048,575 rows"):
        check_table(tmp_path / "t.xlsx", 2**20)
    monkeypatch.setitem(export.MAX_ROWS, ".xlsx", 5)
    for table, name, cause in [
        ([FRAME, FRAME], "t.xlsx", "5 rows"),
        (pd.DataFrame({"a": ["\x01"]}), "t.xlsx", "control characters"),
        (pd.DataFrame({"km/s": [1]}), "t.nc", "slash"),
    ]:
        with pytest.raises(InputError, match=cause):
            write_table(table, tmp_path / name)
    assert os.listdir(tmp_path) == []


def test_text_is_safe_in_a_spreadsheet_and_can_be_restored(tmp_path):
    write_table(pd.DataFrame([TEXTS], columns=TEXTS), tmp_path / "t.csv")
    rows = pd.read_csv(tmp_path / "t.csv", header=None, dtype=str, keep_default_na=False)
    for cells in rows.to_numpy().tolist():
        assert [cell for cell in cells if cell.lstrip(" ")[0] in "=+-@\t"] == ["-3"]
        assert unprotected(pa.array(cells)).to_pylist() == TEXTS


def test_a_workbook_holds_text_and_long_identifiers_as_text(tmp_path):
    row = [*TEXTS, 2**62 + 1, np.inf]
    write_table(pd.DataFrame([row], columns=[*TEXTS, "id", "x"]), tmp_path / "t.xlsx")
    header, cells = openpyxl.load_workbook(tmp_path / "t.xlsx").active.rows
    assert {cell.data_type for cell in (*header, *cells)} == {"s"}
    assert [cell.value for cell in cells] == list(map(str, row))


@pytest.mark.parametrize("ending", ["csv", "tsv.gz", "csv.bz2", "xlsx", "parquet", "feather", "nc"])
def test_a_written_design_comes_back_under_its_own_names(ending, tmp_path):
    path, names = tmp_path / f"design.{ending}", ["-dP", "@t"]
    bounds = [f"--bound={name}=0,1" for name in names]
    with pytest.raises(SystemExit, match="0"):
        main(["design", *bounds, "--runs", "6", "--seed", "1", "-o", str(path)])
    runs = ec.read_runs(path, {"y": np.arange(6.0) ** 2})
    assert list(runs.inputs) == names
    design = ec.first_design(dict.fromkeys(names, (0, 1)), 6, random_seed=1)
    np.testing.assert_allclose(runs.x, design[names], rtol=1e-15)
