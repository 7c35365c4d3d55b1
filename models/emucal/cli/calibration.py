"""Commands for Step B: calibrate, and predict the real system."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from emucal.cli.app import (
    Fit,
    Ignore,
    Output,
    Priors,
    Seed,
    app,
    check_output,
    names,
    numbers,
    pairs,
    show_findings,
    show_table,
    write_long,
)
from emucal.errors import InputError


@app.command()
def calibrate(
    fit: Fit,
    observations: Annotated[list[Path], Argument(help="A table for each experiment.")],
    output: Output,
    prior: Priors = None,
    noise_sd: Annotated[list[str] | None, Option(help="0.25, or by output: B=0.02.")] = None,
    noise_covariance: Annotated[Path | None, Option(help="A full noise covariance.")] = None,
    discrepancy: Annotated[bool, Option("--discrepancy", help="Add a discrepancy GP.")] = False,
    case: Annotated[str, Option(help="1, 2, 3, strict or joint; several, or all.")] = "3",
    ignore: Ignore = None,
    rename: Annotated[list[str] | None, Option(help="Rename a column: old=new.")] = None,
    draws: int = 1000,
    chains: int = 4,
    seed: Seed = None,
) -> None:
    """Infer the inputs that the observations leave out (Step B)."""
    import emucal as ec
    from emucal.calibration.calibrate import CASES, as_case, read_problem, solve_cases

    check_output(output, fit, *observations, noise_covariance)
    cases = (
        list(CASES)
        if case.lower() == "all"
        else list(map(as_case, case.replace(" ", "").split(",")))
    )
    fitted = ec.load(fit)
    options = {"ignore": names(ignore), "rename": pairs(rename, "--rename")}
    runs = ec.emulator_of(fitted).runs
    seen = [ec.read_observations(path, runs, **options) for path in observations]
    problem = read_problem(
        fitted, seen, pairs(prior, "--prior"), noise(noise_sd), noise_covariance, discrepancy
    )
    typer.echo(f"Observed values: {len(problem.observations)}. Calibrating:")
    for name, own in problem.priors.items():
        typer.echo(f"  {name} ~ {own}")
    if problem.sites.controls:
        typer.echo(f"Controllable: {', '.join(problem.sites.controls)}")
    result = solve_cases(problem, cases, draws, chains, seed, True)
    ec.save(result, output)
    show_table(ec.summary(result))
    show_findings(result)
    typer.echo(f"Wrote {output}")


def noise(given: list[str] | None) -> float | dict[str, float] | None:
    """Read ``--noise-sd``."""
    try:
        if given and len(given) == 1 and "=" not in given[0]:
            return float(given[0])
        return {name: float(sd) for name, sd in pairs(names(given), "--noise-sd").items()} or None
    except ValueError:
        raise InputError(f"--noise-sd takes one number, or output=number; got {given}") from None


@app.command()
def system(
    result: Annotated[Path, Argument(help="The result of `emucal calibrate`.")],
    output: Output,
    new: Annotated[Path | None, Argument(help="Settings of the controllable inputs.")] = None,
    at: Annotated[str | None, Option(help="Positions along the curves: 1.5,2.")] = None,
    level: Annotated[float, Option(help="The intervals' probability.")] = 0.95,
) -> None:
    """Predict the real system, split into simulator, discrepancy and noise, as CSV."""
    import emucal as ec

    check_output(output, result, new)
    write_long(ec.predict_system(result, new, at=numbers(at, "--at"), level=level), output)
