"""MIST 1.2 and 2.5 photometry files. The two differ in their columns, so all is read by label."""

import re
from typing import Any

import numpy as np
import pandas as pd

from emucal.errors import InputError
from emucal.stellar.grid_files import TextTable

LAST_EEP = 808  # Thermal pulses begin; later points do not line up between isochrones.
STRUCTURE = {"EEP": "eep", "initial_mass": "mass", "log_Teff": "log_teff", "log_g": "log_g"}
_NUMBER = r"([-+]?\d+\.?\d*(?:[eE][-+]?\d+)?)"


def is_theory(text: TextTable) -> bool:
    """Whether this is the file without magnitudes, which MIST's form sends beside the others."""
    return not any("photometric system" in line for line in text.lines[:50])


def read_header(text: TextTable) -> dict[str, Any]:
    """The version, rotation, alpha enhancement, photometric system and applied A_V."""
    comments = text.comments

    def find(what: str, pattern: str) -> tuple[str, ...]:
        if not (found := re.search(pattern, comments)):
            raise InputError(f"{text.name}: the header does not give {what}")
        return found.groups()

    (system,) = find("a photometric system", r"system\s*=(.*)")
    alpha, rotation = find("[a/Fe] and v/vcrit", rf"v/vcrit\s*#.*\s{_NUMBER}[ \t]+{_NUMBER}\s*\n")
    return {
        "version": find("a version", r"version number\s*=\s*(\S+)")[0],
        "rotation": float(rotation),
        "alpha": float(alpha),
        "system": system.strip(),
        "av": float(find("the extinction", rf"Av(?:,\s*Rv)?\s*=\s*{_NUMBER}")[0]),
    }


def read_points(text: TextTable) -> pd.DataFrame:
    """One row a point: feh, log_age, eep, mass, log_teff, log_g, then the magnitudes."""
    table = text.numbers("EEP", [*STRUCTURE, "[Fe/H]_init", "[Fe/H]"])
    _check_complete(text, len(table))
    table = table[table["EEP"].isna() | (table["EEP"] <= LAST_EEP)]
    age = next((label for label in table if label.endswith("isochrone_age_yr")), None)
    if age is None:
        raise InputError(f"{text.name}: no column log10_isochrone_age_yr or isochrone_age_yr")
    # The column [Fe/H] is the surface value, which drifts; the magnitudes follow it.
    bands = [label for label in table.loc[:, "[Fe/H]":].columns[1:] if label != "phase"]
    points = text.finite(table[["[Fe/H]_init", age, *STRUCTURE, *bands]])
    points = points.rename(columns={"[Fe/H]_init": "feh", age: "log_age", **STRUCTURE})
    if not age.startswith("log10"):
        if (points["log_age"] <= 0).any():
            raise InputError(f"{text.name}, column {age}: expected positive ages")
        points["log_age"] = np.log10(points["log_age"])
    return points


def _check_complete(text: TextTable, n_rows: int) -> None:
    comments = text.comments
    sizes = [int(size) for size in re.findall(r"number of EEPs, cols\s*=\s*(\d+)", comments)]
    promised = re.search(r"number of isochrones\s*=\s*(\d+)", comments)
    for what, expected, got in (
        ("isochrones", int(promised[1]) if promised else 0, len(sizes)),
        ("rows", sum(sizes), n_rows),
    ):
        if got < expected:
            raise InputError(f"{text.name}: cut off; has {got} of the header's {expected} {what}")
