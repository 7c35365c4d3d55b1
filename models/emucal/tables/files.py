"""Read a table from a file of any supported kind, whole or in chunks of ``rows`` rows."""

import gzip
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import xarray as xr

from emucal.errors import InputError
from emucal.tables.arrays import dataset_table, frame_table, mapping_table
from emucal.tables.delimited import split_text
from emucal.tables.header import has_number
from emucal.tables.sheets import row_tables
from emucal.tables.table import Table, check_size, listed

MAX_BYTES = 2_000_000_000

_ASTROPY = {
    ".ecsv": "ascii.ecsv",
    **dict.fromkeys((".fits", ".fit", ".fts"), "fits"),
    **dict.fromkeys((".vot", ".votable", ".xml"), "votable"),
}
_ARCHIVES = (b"PK\x03\x04", b"\x1f\x8b", b"\xfd7zXZ", b"7z\xbc\xaf", b"\x28\xb5\x2f\xfd")


def check_file(path: str | Path) -> None:
    if not Path(path).is_file():
        raise InputError(f"{path}: {'is a folder' if Path(path).is_dir() else 'no such file'}")


def file_tables(
    where: str, *, rows: int | None = None, header_optional: bool = False, lenient: bool = False
) -> Iterator[Table]:
    """The options are those of :func:`read_table` and :func:`iter_tables`."""
    path, start = Path(where), _first_bytes(where)
    zipped = path.suffix.lower() == ".gz"
    suffix = (path.with_suffix("") if zipped else path).suffix.lower()
    if rows is None:
        _check_bytes(where, path.stat().st_size)

    if suffix in (".xlsx", ".xlsm"):
        with _reading(where, "an Excel workbook"):
            yield from _excel(where, rows, header_optional)
    elif suffix in (".parquet", ".pq"):
        with _reading(where, "a Parquet file"):
            yield from _parquet(where, rows)
    elif suffix in (".nc", ".nc4", ".cdf", ".netcdf"):
        with _reading(where, "a NetCDF file"), xr.open_dataset(where, decode_times=False) as data:
            table = dataset_table(data, where)
        yield from table.chunks(rows)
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
        with _text(where, zipped) as text:
            cells, separator = split_text(text, where)
            yield from row_tables(
                cells,
                where,
                rows=rows,
                header_optional=header_optional,
                separator=separator,
                length=length,
                lenient=lenient,
            )


def _first_bytes(where: str) -> bytes:
    """The start of a file that can be read, and is no web page."""
    check_file(where)
    try:
        with Path(where).open("rb") as stream:
            start = stream.read(512)
    except OSError as error:
        raise InputError(f"{where}: cannot be read: {error.strerror}") from error
    opening = start.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if opening.startswith(b"<") and any(tag in opening for tag in (b"<html", b"<!doctype html")):
        raise InputError(f"{where}: is an HTML page, not data; did a download fail?")
    return start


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


@contextmanager
def _text(where: str, zipped: bool) -> Iterator[Any]:
    try:
        with (gzip.open if zipped else open)(where, "rt", encoding="utf-8-sig") as text:
            yield text
    except UnicodeDecodeError as error:
        raise InputError(f"{where}: is not UTF-8 text; save it as CSV UTF-8") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{where}: is a cut-off or damaged gzip archive") from error


def _count_lines(path: Path) -> int:
    with path.open("rb") as stream:
        return sum(block.count(b"\n") for block in iter(lambda: stream.read(1 << 20), b""))


def _excel(where: str, rows: int | None, header_optional: bool) -> Iterator[Table]:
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
        yield from row_tables(
            enumerate(cells, 1), where, rows=rows, header_optional=header_optional
        )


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

    options = {"fits": {"memmap": True}, "votable": {"use_names_over_ids": True}}.get(kind, {})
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
