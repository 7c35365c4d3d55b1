"""What the commands for stars and clusters share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from emucal.cli.app import names, pairs
from emucal.errors import InputError

Photometry = Annotated[Path, Argument(help="A table with one row a star.")]
Grid = Annotated[Path | None, Option(help="MIST or PARSEC files, or their emulator.")]
Extinction = Annotated[list[str] | None, Option(help="A_band/A_V, such as G=0.8.")]


def ratios(extinction: list[str] | None) -> dict[str, float]:
    given = pairs(names(extinction), "--extinction")
    try:
        return {band: float(ratio) for band, ratio in given.items()}
    except ValueError:
        raise InputError(f"--extinction takes band=number, got {extinction}") from None


def show_used(columns: Mapping[str, str], passbands: Mapping[str, str]) -> None:
    used = (k if k == v else f"{v} as {k}" for k, v in columns.items() if k != "id")
    typer.echo(f"Used {', '.join(used)}")
    for band, origin in passbands.items():
        typer.echo(f"  {band}: {origin}")
