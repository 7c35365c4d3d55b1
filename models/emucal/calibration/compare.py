"""Posteriors in tables, alone or side by side."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from emucal.errors import InputError
from emucal.findings import findings_of
from emucal.storage import Result, load, new_result, settings_of


def summary(result: Result) -> pd.DataFrame:
    """Each scalar's posterior mean, sd and central 95% interval; by case, for a comparison."""
    result = load(result)
    if result.attrs["stage"] == "comparison":
        settings = settings_of(result)
        tables = {case: summary(result[f"case_{case}"]) for case in settings["cases"]}
        table = pd.concat(tables, names=["case"]).swaplevel()
        table = table.loc[table.index.unique("parameter")]
        if truth := settings["truth"]:
            table["truth"] = table.index.get_level_values("parameter").map(truth)
        return table
    if "posterior" not in result:
        raise InputError(f"a result of the {result.attrs['stage']} stage has no posterior")
    rows = {
        name: [draws.values.mean(), draws.values.std(), *np.quantile(draws.values, [0.025, 0.975])]
        for name, draws in result["posterior"].data_vars.items()
        if draws.ndim == 2
    }
    columns = ["mean", "sd", "lower", "upper"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("parameter")


def side_by_side(
    results: Sequence[xr.DataTree], *, truth: Mapping[str, float] | None = None
) -> xr.DataTree:
    """One result that holds calibrations of the same unknowns in different cases."""
    cases = [str(settings_of(result)["case"]) for result in results]
    if len(set(cases)) < len(cases) or len({frozenset(r["posterior"]) for r in results}) != 1:
        raise InputError("a comparison needs different cases of the same parameters")
    by_case = dict(zip(cases, results, strict=True))
    said: dict[object, list[str]] = {}
    for case, result in by_case.items():
        for finding in findings_of(result):
            said.setdefault(finding, []).append(case)
    findings = [
        [question, text if len(where) == len(cases) else f"Case {', '.join(where)}: {text}", advice]
        for (question, text, advice), where in said.items()  # type: ignore[misc]
    ]
    groups = {f"case_{case}": result for case, result in by_case.items()}
    seed = settings_of(results[0])["seed"]
    return new_result("comparison", groups, cases=cases, truth=truth, seed=seed, findings=findings)
