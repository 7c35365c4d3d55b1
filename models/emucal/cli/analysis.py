"""Commands for designs, Sobol indices and history matching."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from emucal.cli.app import (
    Fit,
    Ignore,
    Output,
    Seed,
    app,
    check_output,
    names,
    numbers,
    pairs,
    show_findings,
    show_table,
)
from emucal.cli.calibration import noise
from emucal.errors import InputError

Bounds = Annotated[list[str] | None, Option("--bound", help="Such as a=0,1; repeatable.")]
Count = Annotated[int, Option("--runs", help="How many runs.")]
Saved = Annotated[Path | None, Option("-o", "--output", help="Save the result.")]
Plot = Annotated[Path | None, Option(help="Save the figure, as .png, .pdf or .svg.")]


@app.command()
def design(
    bound: Bounds,
    count: Count,
    output: Output,
    log: Annotated[str | None, Option(help="Inputs on a log scale: a,b.")] = None,
    method: Literal["latin", "sobol", "halton"] = "latin",
    plot: Plot = None,
    seed: Seed = None,
) -> None:
    """Write a space-filling first design, as CSV."""
    import emucal as ec

    _check(output, plot)
    runs = ec.first_design(_bounds(bound), count, log=names(log), method=method, random_seed=seed)
    _write_runs(runs, output)
    _draw(lambda: ec.plot_design(runs), plot)


@app.command()
def next_runs(
    result: Annotated[Path, Argument(help="An emulator, a calibration or a history match.")],
    count: Count,
    output: Output,
    bound: Bounds = None,
    plot: Plot = None,
    seed: Seed = None,
) -> None:
    """Write the runs that most improve the emulator, everywhere or where the data point."""
    import emucal as ec

    _check(output, plot, result)
    loaded = ec.load(result)
    runs = ec.next_runs(loaded, count, bounds=_bounds(bound), random_seed=seed)
    left = 100 * runs.attrs["variance_left"][-1]
    typer.echo(f"They should leave {left:.2g}% of the emulator's variance where it matters.")
    _write_runs(runs, output)
    _draw(lambda: ec.plot_design(runs, loaded), plot)


@app.command()
def sobol(
    fit: Fit,
    output: Saved = None,
    bound: Bounds = None,
    samples: Annotated[int | None, Option(help="Points in each of eight sets.")] = None,
    level: Annotated[float, Option(help="The intervals' probability.")] = 0.95,
    plot: Plot = None,
    seed: Seed = None,
) -> None:
    """Say how much of each output's variance each input explains."""
    import emucal as ec
    from emucal.analysis.sensitivity import sobol_table

    _check(output, plot, fit)
    result = ec.sobol(fit, bounds=_bounds(bound), samples=samples, level=level, random_seed=seed)
    show_table(sobol_table(result))
    _save(result, output)
    _draw(lambda: ec.plot_sobol(result), plot)


@app.command()
def history_match(
    fit: Fit,
    observations: Annotated[list[Path], Argument(help="A table for each experiment.")],
    output: Saved = None,
    noise_sd: Annotated[list[str] | None, Option(help="0.25, or by output: B=0.02.")] = None,
    discrepancy_sd: Annotated[list[str] | None, Option(help="0.1, or by output: B=0.1.")] = None,
    bound: Bounds = None,
    nth: Annotated[int, Option(help="Judge by the n-th largest implausibility.")] = 1,
    threshold: Annotated[float | None, Option(help="3, or more for many observations.")] = None,
    samples: Annotated[int, Option(help="Points that search the box.")] = 2048,
    ignore: Ignore = None,
    rename: Annotated[list[str] | None, Option(help="Rename a column: old=new.")] = None,
    plot: Plot = None,
    seed: Seed = None,
) -> None:
    """Find the inputs that the observations do not rule out."""
    import emucal as ec

    _check(output, plot, fit, *observations)
    fitted, options = ec.load(fit), {"ignore": names(ignore), "rename": pairs(rename, "--rename")}
    runs = ec.emulator_of(fitted).runs
    result = ec.history_match(
        fitted,
        [ec.read_observations(path, runs, **options) for path in observations],
        noise_sd=noise(noise_sd),
        discrepancy_sd=_discrepancy(discrepancy_sd),
        bounds=_bounds(bound),
        nth=nth,
        threshold=threshold,
        samples=samples,
        random_seed=seed,
    )
    show_findings(result)
    if len(points := result["region"]["x"].to_pandas()):
        show_table(points.agg(["min", "max"]).T)
    _save(result, output)
    _draw(lambda: ec.plot_history_match(result), plot)


def _bounds(given: list[str] | None) -> dict[str, Any]:
    return {name: numbers(text, "--bound") for name, text in pairs(given, "--bound").items()}


def _discrepancy(given: list[str] | None) -> float | dict[str, float]:
    try:
        return noise(given) or 0.0
    except InputError:
        message = f"--discrepancy-sd takes one number, or output=number; got {given}"
        raise InputError(message) from None


def _check(output: Path | None, plot: Path | None, *sources: Path) -> None:
    if output:
        check_output(output, *sources)
    if plot:
        if plot.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise InputError(f"{plot}: a figure's name must end in .png, .pdf or .svg")
        check_output(plot, output, *sources)


def _write_runs(runs: Any, output: Path) -> None:
    from emucal.tables import write_csv

    write_csv(runs, output)
    typer.echo(f"Wrote {len(runs)} runs to {output}, with seed {runs.attrs['seed']}")


def _save(result: Any, output: Path | None) -> None:
    from emucal.storage import save

    if output:
        save(result, output)
        typer.echo(f"Wrote {output}")


def _draw(make: Callable[[], Any], plot: Path | None) -> None:
    from emucal.storage import atomic

    if plot:
        with atomic(plot) as temporary:
            make().savefig(temporary, dpi=150)
        typer.echo(f"Wrote {plot}")
