"""Bring saved calibrations up to date."""

import json

import xarray as xr


def to_2(result: xr.DataTree) -> xr.DataTree:
    """Format 1 had no power on the likelihood.

    Its 100 replicates were not paired with posterior draws, and stay as they are.
    """
    settings = {"power": 1.0} | json.loads(result.attrs["settings"])
    result.attrs = result.attrs | {"settings": json.dumps(settings)}
    return result
