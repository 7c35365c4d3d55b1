"""The command that runs a study file."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from emucal.cli.app import DryRun, app, show_table, stop_if


@app.command()
def run(
    study: Annotated[Path, Argument(help="A TOML file that declares the whole study.")],
    folder: Annotated[
        Path | None, Option("-o", "--output", help="The folder; by default STUDY-results.")
    ] = None,
    dry_run: DryRun = False,
) -> None:
    """Run a study file, reusing every stage that has not changed."""
    import emucal as ec
    from emucal.studies.data import read_data
    from emucal.studies.schema import read_study

    if dry_run:
        read_data(read_study(study), study.parent)
    stop_if(dry_run)
    for name, result in ec.run_study(study, folder, say=typer.echo).items():
        if name != "emulator":
            table = ec.score_table(result) if name.startswith("validation") else ec.summary(result)
            typer.echo(f"\n{name}")
            show_table(table)
