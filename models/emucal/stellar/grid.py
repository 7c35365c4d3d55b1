"""Grids of isochrones on (feh, log_age, eep)."""

from pathlib import Path

import xarray as xr

BUNDLED = Path(__file__).with_name("mist_v1.2.nc")


def read_grid() -> xr.Dataset:
    """The bundled MIST extract."""
    return xr.load_dataset(BUNDLED, engine="h5netcdf").astype(float)
