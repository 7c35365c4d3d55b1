"""The one place where tabular input is read, from a file of any supported kind or from memory."""

import gzip
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from emucal.errors import InputError
from emucal.tables.arrays import dataset_table, frame_table, mapping_table
from emucal.tables.sheets import has_number, row_tables, text_tables
from emucal.tables.table import MAX_BYTES, Table, check_size, listed

type Source = Any
"""A file name, DataFrame, Dataset, dict of columns, structured array, astropy table or Table."""

_ASTROPY = {
    ".ecsv": "ascii.ecsv",
    **dict.fromkeys((".fits", ".fit", ".fts"), "fits"),
    **dict.fromkeys((".vot", ".votable", ".xml"), "votable"),
}
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b", b"\xfd7zXZ", b"7z\xbc\xaf", b"\x28\xb5\x2f\xfd")


def is_path(source: Source) -> bool:
    return isinstance(source, str | os.PathLike)


def has_names(source: Source) -> bool:
    """Whether ``source`` names its columns, unlike a plain array."""
    if isinstance(source, np.ndarray):
        return source.dtype.names is not None
    if isinstance(source, pd.Series):
        return source.name is not None or source.index.inferred_type == "string"
    if isinstance(source, list):
        return bool(source) and isinstance(source[0], Mapping)
    named = Mapping | Table | pd.DataFrame
    return is_path(source) or isinstance(source, named) or hasattr(source, "colnames")


def read_table(source: Source, *, header_optional: bool = False) -> Table:
    """Read a table of named columns.

    Parameters
    ----------
    source : path, DataFrame, Dataset, dict of arrays, structured array or astropy table
        A file's extension gives its kind: Excel, Parquet, NetCDF, ECSV, FITS or VOTable.
        Any other is text, separated by commas, semicolons, tabs or spaces.
    header_optional : bool
        Accept text or a sheet without a header, as a matrix is often saved.
    """
    if is_path(source):
        (table,) = _file_tables(os.fspath(source), None, not header_optional)
        return table
    if isinstance(source, Table):
        return source
    if isinstance(source, xr.Dataset):
        return dataset_table(source, "the given Dataset")
    if isinstance(source, pd.DataFrame):
        return frame_table(source, "the given DataFrame")
    if not has_names(source):
        raise InputError(
            "expected a file name, a DataFrame, a Dataset or a dict of columns, "
            f"got {type(source).__name__}"
        )
    if isinstance(source, list):
        return frame_table(pd.DataFrame(source), "the given rows")
    if isinstance(source, pd.Series):
        is_row = source.index.inferred_type == "string"
        source = source.to_dict() if is_row else {source.name: source}
    elif not isinstance(source, Mapping):
        source = {name: source[name] for name in source.dtype.names}
    return mapping_table(source, "the given table")


def iter_tables(source: Source, *, rows: int = 50_000, lenient: bool = False) -> Iterator[Table]:
    """Read a table as :func:`read_table` does, in chunks of at most ``rows`` rows.

    Text, Excel, Parquet and FITS files are read a chunk at a time, in bounded memory.
    If ``lenient``, a line of text with too few or too many cells becomes a row of bad ones.
    """
    if rows < 1:
        raise InputError(f"rows must be at least 1, got {rows}")
    if is_path(source):
        return _file_tables(os.fspath(source), rows, True, lenient)
    return _chunks(read_table(source), rows)


def _chunks(table: Table, rows: int | None) -> Iterator[Table]:
    if rows is None or len(table) <= rows:
        yield table
        return
    texts: dict[int, np.ndarray] = {}

    def chunk(part: slice) -> Table:
        def written(column: int) -> np.ndarray:
            if column not in texts:
                texts[column] = table.written(column)
            return texts[column][part]

        values, bad, numbers = table.values[part], table.bad[part], table.rows[part]
        return replace(table, values=values, bad=bad, rows=numbers, written=written)

    yield from (chunk(slice(start, start + rows)) for start in range(0, len(table), rows))


def _check_bytes(where: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{where}: holds {size:,} bytes; the limit is {MAX_BYTES:,}")


@contextmanager
def _reading(where: str, kind: str) -> Iterator[None]:
    # Each library has its own assortment of exceptions for a damaged file.
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:120]
        raise InputError(f"{where}: is cut off, damaged or not {kind} ({cause})") from error


def _file_tables(
    where: str, rows: int | None, named: bool, lenient: bool = False
) -> Iterator[Table]:
    path = Path(where)
    if not path.is_file():
        raise InputError(f"{where}: {'is a folder' if path.is_dir() else 'no such file'}")
    try:
        with path.open("rb") as stream:
            start = stream.read(512)
    except OSError as error:
        raise InputError(f"{where}: cannot be read: {error.strerror}") from error
    opening = start.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if opening.startswith(b"<") and any(tag in opening for tag in (b"<html", b"<!doctype html")):
        raise InputError(f"{where}: is an HTML page, not data; did a download fail?")
    zipped = path.suffix.lower() == ".gz"
    suffix = (path.with_suffix("") if zipped else path).suffix.lower()
    if rows is None:
        _check_bytes(where, path.stat().st_size)

    if suffix in (".xlsx", ".xlsm"):
        with _reading(where, "an Excel workbook"):
            yield from _excel(where, rows, named)
    elif suffix in (".parquet", ".pq"):
        with _reading(where, "a Parquet file"):
            yield from _parquet(where, rows)
    elif suffix in (".nc", ".nc4", ".cdf", ".netcdf"):
        with _reading(where, "a NetCDF file"), xr.open_dataset(where, decode_times=False) as data:
            table = dataset_table(data, where)
        yield from _chunks(table, rows)
    elif suffix in _ASTROPY or start.startswith(b"# %ECSV"):
        with _reading(where, "a table that astropy reads"):
            yield from _astropy(where, _ASTROPY.get(suffix, "ascii.ecsv"), rows)
    elif suffix in (".xls", ".ods"):
        raise InputError(f"{where}: {suffix} files are not read; save it as .xlsx or CSV")
    elif start.startswith(_ARCHIVES) and not zipped:
        raise InputError(
            f"{where}: is an archive or workbook, whole or cut off, and not text; "
            "unpack it or give it its own extension"
        )
    else:
        length = 0 if rows or zipped else _count_lines(path)
        try:
            with (gzip.open if zipped else open)(where, "rt", encoding="utf-8-sig") as text:
                yield from text_tables(text, where, rows, named, length, lenient)  # type: ignore[arg-type]
        except UnicodeDecodeError as error:
            raise InputError(f"{where}: is not UTF-8 text; save it as CSV UTF-8") from error
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{where}: is a cut-off or damaged gzip archive") from error


def _count_lines(path: Path) -> int:
    with path.open("rb") as stream:
        return sum(block.count(b"\n") for block in iter(lambda: stream.read(1 << 20), b""))


def _excel(where: str, rows: int | None, named: bool) -> Iterator[Table]:
    import openpyxl

    with zipfile.ZipFile(where) as archive:
        _check_bytes(where, sum(member.file_size for member in archive.infolist()))
    with closing(openpyxl.load_workbook(where, read_only=True, data_only=True)) as book:
        found = {}
        for sheet in book.worksheets:
            # Some programs record a wrong extent, which would cut the table short.
            sheet.reset_dimensions()
            head = list(islice(_sheet_rows(sheet), 200))
            if sheet.sheet_state == "visible":
                found[sheet.title] = head
        titles = [title for title, head in found.items() if any(map(has_number, head))]
        if len(titles) > 1:
            raise InputError(
                f"{where}: the sheets {listed(titles)} all hold numbers; keep one table in a file"
            )
        sheet = book[titles[0]] if titles else book.worksheets[0]
        # Trailing empty cells are not stored, so a short row is no sign of damage.
        width = max(map(len, found.get(sheet.title, [])), default=0)
        cells = (row + [""] * (width - len(row)) for row in _sheet_rows(sheet))
        yield from row_tables(enumerate(cells, 1), where, rows, named)


def _sheet_rows(sheet: Any) -> Iterator[list[str]]:
    for row in sheet.iter_rows(values_only=True):
        yield ["" if cell is None else str(cell) for cell in row]


def _parquet(where: str, rows: int | None) -> Iterator[Table]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(where) as file:
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        if rows is None or not file.metadata.num_rows:
            check_size(where, file.metadata.num_rows, len(names))
            batches = [file.read()]
        else:
            batches = file.iter_batches(rows)
        start = 0
        for batch in batches:
            table = frame_table(batch.to_pandas(integer_object_nulls=True), where)
            yield replace(table, rows=table.rows + start)
            start += len(table)


def _astropy(where: str, kind: str, rows: int | None) -> Iterator[Table]:
    try:
        from astropy.table import Table as AstropyTable
    except ImportError as error:
        raise InputError(f"{where}: reading it needs astropy; install 'emucal[astro]'") from error

    fits = {"memmap": True} if kind == "fits" else {}
    options = {"use_names_over_ids": True} if kind == "votable" else fits
    with warnings.catch_warnings():
        # Archives' files draw warnings about units and metadata, which are not used here.
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", message=".*truncated")
        data = AstropyTable.read(Path(where), format=kind, **options)
    names = [name for name in data.colnames if data[name].ndim == 1]
    step = rows or max(len(data), 1)
    check_size(where, min(step, len(data)), len(names))
    for start in range(0, max(len(data), 1), step):
        table = mapping_table({name: data[name][start : start + step] for name in names}, where)
        yield replace(table, rows=table.rows + start)
