"""Runs the shipped studies, and collects what goes into ``reports/``."""

import json
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr
from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

import emucal as ec
from emucal.reports.page import png
from emucal.storage import atomic

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "data" / "examples"
SEED = 1


class Bench:
    """Nothing is written to ``reports/`` until all of it has been made."""

    def __init__(self, work: Path) -> None:
        self.work = work
        self.files: dict[str, bytes] = {}
        self.versions: dict[str, str] = {}

    def study(self, name: str) -> dict[str, xr.DataTree]:
        results = ec.run_study(
            HERE.parent / "studies" / f"{name}.toml", self.work / name, say=print
        )
        self.versions = json.loads(results["emulator"].attrs["versions"])
        return results

    def keep_figure(self, name: str, figure: Figure) -> None:
        self.files[f"{name}.png"] = png(figure)

    def keep_report(self, name: str) -> None:
        self.files[f"{name}.html"] = (self.work / name / "report.html").read_bytes()

    def publish(self, folder: Path, facts: dict[str, Any]) -> None:
        environment = Environment(undefined=StrictUndefined, keep_trailing_newline=True)
        environment.filters |= {"table": markdown, "number": number, "percent": "{:.0%}".format}
        template = environment.from_string((HERE / "page.md.jinja").read_text(encoding="utf-8"))
        page = template.render(**facts, versions=self.versions)
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in (self.files | {"README.md": page.encode()}).items():
            with atomic(folder / name) as temporary:
                temporary.write_bytes(content)


def number(value: Any) -> str:
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def markdown(rows: dict[str, dict[str, Any]]) -> str:
    table = pd.DataFrame.from_dict(rows, "index").map(number)
    lines = [["", *table.columns], ["---"] * (table.shape[1] + 1), *table.itertuples(name=None)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def plus_minus(draws: Any) -> str:
    return f"{float(draws.mean()):.3f} ± {float(draws.std()):.3f}"


def case_draws(compared: xr.DataTree, name: str) -> dict[int, xr.DataArray]:
    return {case: compared[f"case_{case}/posterior"][name] for case in (1, 2, 3)}
