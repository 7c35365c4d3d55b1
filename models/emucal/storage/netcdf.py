"""Results as the bytes of a NetCDF file.

HDF5, on which NetCDF rests, can crash when a write fails and can loop for ever on a damaged file.
So it only ever works in memory here, and on bytes that have been checked.
"""

import io

import h5py
import xarray as xr

from emucal.storage.checksum import checksum_line, verified

SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Shows that a file was written with a checksum, even when that has been cut off. It is an HDF5
# comment, which xarray neither shows nor copies into the files that it writes itself.
_MARK = b"\x7femucal wrote a checksum at the end of this file\x7f"


class DamagedError(Exception):
    """The bytes are not those that were written. The message says how that shows."""


def to_bytes(result: xr.DataTree) -> memoryview:
    """A NetCDF file and then its checksum, which other programs pass over."""
    buffer = io.BytesIO()
    result.to_netcdf(buffer, engine="h5netcdf")
    with h5py.File(buffer, "r+") as file:
        file.id.set_comment(b".", _MARK)
    line = checksum_line(buffer.getbuffer())
    buffer.seek(0, io.SEEK_END)
    buffer.write(line)
    return buffer.getbuffer()


def from_bytes(stored: bytes) -> xr.DataTree:
    """The tree in a NetCDF file, if the file is sound."""
    if verified(stored) is None:
        if _MARK in stored:
            raise DamagedError("its checksum does not match")
        if len(stored) != _stated_length(stored):
            raise DamagedError("its length is not the one in its header")
    try:
        return xr.load_datatree(io.BytesIO(stored), engine="h5netcdf")
    except Exception as error:  # HDF5 reports damage under half a dozen types
        raise DamagedError("HDF5 cannot read it") from error


def _stated_length(stored: bytes) -> int:
    """The end-of-file address in HDF5's superblock, whose place depends on its version."""
    start = {b"\0": 40, b"\1": 44}.get(stored[8:9], 28)
    return int.from_bytes(stored[start : start + 8], "little")
