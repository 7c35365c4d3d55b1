"""Bring a result of an earlier format up to the present one.

A stage whose contents changed has a module here under its name, such as ``emulator.py``. That
module's ``to_2(result)`` takes a result of format 1 and returns it as format 2 has it, and so on
for later formats. A step is given its own shallow copy of the tree, so it may assign to groups
and attributes but must not write into arrays. Results nested in it, such as a calibration's
``emulator`` group, have already been upgraded. Steps use only xarray, NumPy and the like, so
that they go on describing the old format when the rest of the package changes.
"""

from importlib import import_module
from pkgutil import iter_modules

import xarray as xr

FORMAT_VERSION = 2


def upgraded(result: xr.DataTree) -> xr.DataTree:
    """``result`` and every result nested in it, in the present format. The original is kept."""
    if not any(_is_old(node) for node in result.subtree):
        return result
    result = result.copy(inherit=True)
    for name, child in list(result.children.items()):
        if (newer := upgraded(child)) is not child:
            result[name] = newer
    if _is_old(result):
        stage = result.attrs["stage"]
        changed = stage in {module.name for module in iter_modules(__path__)}
        steps = vars(import_module(f"{__name__}.{stage}")) if changed else {}
        for version in range(result.attrs["format_version"] + 1, FORMAT_VERSION + 1):
            if step := steps.get(f"to_{version}"):
                result = step(result)
            result.attrs["format_version"] = version
    return result


def _is_old(node: xr.DataTree) -> bool:
    return bool(node.attrs.get("format_version", FORMAT_VERSION) < FORMAT_VERSION)
