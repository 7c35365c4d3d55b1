"""Write the report of any result, by asking its stage for sections."""

import json
import os
from collections.abc import Sequence
from importlib import import_module

import xarray as xr

from emucal.analysis.validation import assess
from emucal.emulators.emulator import emulator_of
from emucal.errors import InputError
from emucal.findings import findings_of
from emucal.plots.style import Units
from emucal.reports.page import Section, write_page
from emucal.stellar.units import units_of
from emucal.storage import Result, check_writable, load, settings_of

# For each stage, a function ``(result, units) -> list[Section]``.
SECTIONS = {
    "emulator": "reports.sections:emulator_sections",
    "validation": "reports.sections:validation_sections",
    "calibration": "reports.sections:calibration_sections",
    "comparison": "reports.sections:comparison_sections",
    "sensitivity": "reports.sections:sensitivity_sections",
    "history_match": "reports.sections:history_sections",
    "cluster": "stellar.cluster.sections:cluster_sections",
}
# These stages rest on an emulator that the reader has to judge, so its validation is added.
VALIDATED = {"emulator", "calibration", "comparison", "history_match"}


def report(
    results: Result | Sequence[Result],
    path: str | os.PathLike[str],
    *,
    title: str | None = None,
    units: Units = None,
) -> None:
    """Write one self-contained HTML page: a verdict, then tables and figures.

    Parameters
    ----------
    results : DataTree or path, or a list of them
        From any stage. Their emulator is shown too, with leave-one-out validation unless a
        validation is among them.
    units : dict, optional
        By name, for the axes. Outputs in ``"mag"`` run bright side up.
    """
    check_writable(path)
    given = [load(r) for r in (results if isinstance(results, list | tuple) else [results])]  # type: ignore[arg-type]
    stages = [result.attrs["stage"] for result in given]
    if not given or not set(stages) <= set(SECTIONS):
        raise InputError(f"expected results of the stages {', '.join(SECTIONS)}; got {stages}")
    fit = next((node for r in given for node in r.subtree if _is_emulator(node)), None)
    shown = [result for result in given if result.attrs["stage"] != "emulator"]
    if VALIDATED & set(stages) and "validation" not in stages:
        shown.append(assess(emulator_of(fit), None, False, None, settings_of(fit)["seed"], True))
    if (VALIDATED | {"validation"}) & set(stages):
        shown.append(fit)
    units = {**(units_of(emulator_of(fit).runs) if fit else {}), **(units or {})}
    sections: list[Section] = []
    for result in shown:
        module, name = SECTIONS[result.attrs["stage"]].split(":")
        sections += getattr(import_module(f"emucal.{module}"), name)(result, units)
    versions = json.loads(given[0].attrs["versions"])
    seeds = [
        f"{r.attrs['stage']} {s}" for r in shown if (s := settings_of(r).get("seed")) is not None
    ]
    footer = f"{', '.join(map(' '.join, versions.items()))}. Seeds: {', '.join(seeds)}."
    findings = [finding for result in reversed(shown) for finding in findings_of(result)]
    write_page(path, title or f"emucal: {stages[0]} report", findings, sections, footer)


def _is_emulator(node: xr.DataTree) -> bool:
    return bool(node.attrs.get("stage") == "emulator")
