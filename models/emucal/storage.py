"""Results on disk: NetCDF files that carry a format version and are written atomically."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xarray as xr

from emucal.errors import InputError

FORMAT_VERSION = 1
RECORDED_PACKAGES = ("emucal", "pymc", "pytensor", "nutpie", "numpy", "scipy", "xarray")

type Result = xr.DataTree | str | os.PathLike[str]


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse a bad destination now, and not after the long work that it was meant to hold."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path}: is a folder; give a file name")
    if not path.parent.is_dir():
        raise InputError(f"{path}: the folder {path.parent} does not exist")


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary name that replaces ``path`` only if the block succeeds."""
    check_writable(path)
    path = Path(path)
    temporary = path.with_name(f".{path.stem}-{secrets.token_hex(4)}{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def new_result(stage: str, groups: Mapping[str, Any], **settings: Any) -> xr.DataTree:
    """Assemble a stage's result. ``settings`` are stored as JSON; see :func:`settings_of`."""
    result = xr.DataTree.from_dict(groups)
    result.attrs = {
        "stage": stage,
        "findings": " ".join(part for found in settings.get("findings", []) for part in found[1:]),
        "format_version": FORMAT_VERSION,
        "versions": json.dumps({name: version(name) for name in RECORDED_PACKAGES}),
        "settings": json.dumps(settings),
    }
    return result


def settings_of(result: xr.DataTree) -> dict[str, Any]:
    """The specification, seed and findings that a stage recorded."""
    return json.loads(result.attrs["settings"])


def save(result: xr.DataTree, path: str | os.PathLike[str]) -> None:
    """Write any stage's result to a NetCDF file. An interrupted write leaves the old file."""
    with atomic(path) as temporary:
        result.to_netcdf(temporary, engine="h5netcdf")


def load(source: Result, *, stage: str | None = None) -> xr.DataTree:
    """Read a result saved by :func:`save`; a result already in memory is only checked.

    Parameters
    ----------
    stage : str, optional
        Refuse a result of any other stage, such as ``"emulator"`` or ``"calibration"``.
    """
    if isinstance(source, xr.DataTree):
        result, where = source, "the given DataTree"
    else:
        where = os.fspath(source)
        if not Path(where).is_file():
            raise InputError(f"{where}: no such file")
        try:
            result = xr.load_datatree(where, engine="h5netcdf")
        except (OSError, ValueError) as error:
            raise InputError(f"{where}: not a NetCDF result, or cut off") from error
    if "format_version" not in result.attrs or "stage" not in result.attrs:
        raise InputError(f"{where}: not an emucal result")
    if result.attrs["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{where}: has format version {result.attrs['format_version']}, and this emucal "
            f"reads up to {FORMAT_VERSION}; upgrade emucal"
        )
    if stage is not None and result.attrs["stage"] != stage:
        raise InputError(f"{where}: expected the {stage} stage, got {result.attrs['stage']}")
    return result
