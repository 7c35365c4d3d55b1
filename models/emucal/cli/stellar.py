"""What the commands for stars and clusters share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from emucal.cli.app import names, pairs
from emucal.errors import InputError

Photometry = Annotated[Path, Argument(help="A table with one row a star.")]
Grid = Annotated[Path | None, Option(help="MIST or PARSEC files, or their emulator.")]
Extinction = Annotated[list[str] | None, Option(help="A_band/A_V, such as G=0.8.")]
Rotation = Annotated[float | None, Option(help="Read only the grid's files of this rotation.")]
Alpha = Annotated[float | None, Option(help="Read only the grid's files of this [alpha/Fe].")]
Deredden = Annotated[
    bool, Option("--deredden-grid", help="Remove an extinction that the grid's files include.")
]


def ratios(extinction: list[str] | None) -> dict[str, float]:
    given = pairs(names(extinction), "--extinction")
    try:
        return {band: float(ratio) for band, ratio in given.items()}
    except ValueError:
        raise InputError(f"--extinction takes band=number, got {extinction}") from None


def chosen_grid(
    path: Path | None,
    rotation: float | None,
    alpha: float | None,
    deredden: bool,
    extinction: Mapping[str, float],
) -> Any:
    """The isochrones that the options ask for, or the path of their saved emulator."""
    from emucal.stellar.grid import read_grid

    if path is None or path.suffix != ".nc":
        removed = extinction if deredden else None
        return read_grid(path, rotation=rotation, alpha=alpha, extinction=removed)
    if rotation is not None or alpha is not None or deredden:
        raise InputError(
            f"{path}: is a fitted emulator; --rotation, --alpha and --deredden-grid "
            "apply to isochrone files"
        )
    return path


def show_used(columns: Mapping[str, str], passbands: Mapping[str, str]) -> None:
    used = (k if k == v else f"{v} as {k}" for k, v in columns.items() if k != "id")
    typer.echo(f"Used {', '.join(used)}")
    for band, origin in passbands.items():
        typer.echo(f"  {band}: {origin}")
