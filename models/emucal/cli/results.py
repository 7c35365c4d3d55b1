"""Commands that end in a report."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from emucal.cli.app import Output, app, pairs, show_table


@app.command()
def demo(
    folder: Annotated[Path, Option("-o", "--output", help="The folder.")] = Path("emucal-demo"),
    seed: Annotated[int, Option(min=0)] = 1,
) -> None:
    """Emulate real isochrones, calibrate a star, and write a report."""
    import emucal as ec
    from emucal.stellar.demo import demo
    from emucal.storage import check_writable

    folder.mkdir(parents=True, exist_ok=True)
    check_writable(folder / "report.html")
    show_table(ec.summary(demo(folder, seed, typer.echo)))
    typer.echo(f"Wrote {folder / 'report.html'}")


@app.command()
def report(
    results: Annotated[list[Path], Argument(help="Results of any stage.")],
    output: Output,
    title: str | None = None,
    unit: Annotated[list[str] | None, Option(help="For the axes: height=m.")] = None,
) -> None:
    """Write one offline HTML report."""
    import emucal as ec

    ec.report(results, output, title=title, units=pairs(unit, "--unit"))
    typer.echo(f"Wrote {output}")
