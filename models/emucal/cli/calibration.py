"""Commands for Step B: calibrate, and predict the real system."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from emucal.cli.app import (
    At,
    DryRun,
    Fit,
    Ignore,
    Level,
    NoiseSd,
    Observed,
    Output,
    Priors,
    Rename,
    Seed,
    app,
    check_output,
    numbers,
    pairs,
    read_observed,
    sds,
    show_findings,
    show_table,
    stop_if,
    write_long,
)


@app.command()
def calibrate(
    fit: Fit,
    observations: Observed,
    output: Output,
    prior: Priors = None,
    noise_sd: NoiseSd = None,
    noise_covariance: Annotated[Path | None, Option(help="A full noise covariance.")] = None,
    discrepancy: Annotated[bool, Option("--discrepancy", help="Add a discrepancy GP.")] = False,
    case: Annotated[str, Option(help="1, 2, 3, strict or joint; several, or all.")] = "3",
    power: Annotated[float | None, Option(help="An exponent on the likelihood.")] = None,
    ignore: Ignore = None,
    rename: Rename = None,
    draws: int = 1000,
    chains: int = 4,
    seed: Seed = None,
    dry_run: DryRun = False,
) -> None:
    """Infer the inputs that the observations leave out (Step B)."""
    import emucal as ec
    from emucal.calibration.calibrate import CASES, as_case, read_problem, solve_cases

    check_output(output, fit, *observations, noise_covariance, kind="result")
    cases = list(CASES) if case.lower() == "all" else [as_case(k.strip()) for k in case.split(",")]
    fitted = ec.load(fit)
    problem = read_problem(
        fitted,
        read_observed(observations, fitted, ignore, rename),
        priors=pairs(prior, "--prior"),
        noise_sd=sds(noise_sd, "--noise-sd"),
        noise_covariance=noise_covariance,
        discrepancy=discrepancy,
    )
    typer.echo(f"Observed values: {len(problem.observations)}. Calibrating:")
    for name, own in problem.priors.items():
        typer.echo(f"  {name} ~ {own}")
    if problem.sites.controls:
        typer.echo(f"Controllable: {', '.join(problem.sites.controls)}")
    stop_if(dry_run)
    result = solve_cases(problem, cases, draws, chains, seed, progressbar=True, power=power)
    ec.save(result, output)
    show_table(ec.summary(result))
    show_findings(result)
    typer.echo(f"Wrote {output}")


@app.command()
def system(
    result: Annotated[Path, Argument(help="The result of `emucal calibrate`.")],
    output: Output,
    new: Annotated[Path | None, Argument(help="Settings of the controllable inputs.")] = None,
    at: At = None,
    level: Level = 0.95,
) -> None:
    """Predict the real system, split into simulator, discrepancy and noise, as CSV."""
    import emucal as ec

    check_output(output, result, new, kind="table")
    write_long(ec.predict_system(result, new, at=numbers(at, "--at"), level=level), output)
