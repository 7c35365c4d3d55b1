"""Earlier formats of Step A's result."""

import json
from typing import Any

import numpy as np
import xarray as xr


def to_2(result: xr.DataTree) -> xr.DataTree:
    """Format 1 held one model of GPs. It becomes an average with that one member."""
    settings = json.loads(result.attrs["settings"])
    old = settings.pop("plan")
    forms = [_form(form) for form in old["forms"]]
    part = {"basis": old["basis"], "components": old["components"], "forms": forms}
    # Each of the first weights had a GP of its own, and the last GP had all that remained.
    plan = {"parts": [part | {"starts": list(range(len(forms)))}]}
    plan |= {name: old[name] for name in ("noisy", "scale", "log")}
    member = {"kind": "GPMember", "share": 1.0, "plan": plan}
    settings["members"] = [member | {"representative": settings.pop("representative")}]
    result.attrs["settings"] = json.dumps(settings)
    reduction = result["reduction"].to_dataset()
    names = ("weights", "basis", "axis")
    reduction = reduction.rename({f"doubt_{name}": f"imputation_{name}" for name in names})
    reduction["weight_variances"] = 0 * reduction["weights"]
    reduction["process"] = (
        "weight",
        np.minimum(np.arange(reduction.sizes["weight"]), len(forms) - 1),
    )
    result["reduction"] = xr.DataTree(reduction)
    return result


def _form(old: dict[str, Any]) -> dict[str, Any]:
    form = {name: own for name, own in old.items() if name not in ("widen", "held")}
    held = {f"{old['layer']['style']}_warp": old["held"]} if old["held"] else {}
    return form | {"variance_scale": old["widen"], "held": held}
