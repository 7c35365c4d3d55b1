"""Commands for Step A: emulate, predict and validate."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from emucal.cli.app import (
    At,
    Fit,
    Ignore,
    Level,
    Output,
    Saved,
    Seed,
    app,
    check_output,
    names,
    numbers,
    pairs,
    save_result,
    show_findings,
    show_table,
    write_long,
)
from emucal.errors import InputError

Failed = Annotated[list[str] | None, Option(help="What marks a failed output, such as NaN.")]


@app.command()
def emulate(
    runs: Annotated[Path, Argument(help="A table with one row for each run.")],
    output: Output,
    results: Annotated[Path | None, Argument(help="The outputs, if in a second table.")] = None,
    inputs: Annotated[str | None, Option(help="The input columns: a,b.")] = None,
    outputs: Annotated[str | None, Option(help="The outputs; by default all others.")] = None,
    coordinate: Annotated[str | None, Option(help="The axis of curves, such as eep.")] = None,
    ignore: Ignore = None,
    failed: Failed = None,
    log: Annotated[str | None, Option(help="Inputs and outputs on a log scale: a,y.")] = None,
    model: Annotated[Literal["gp", "pca", "deep"] | None, Option(help="The emulator.")] = None,
    preset: Annotated[Literal["poster"] | None, Option(help="The poster's exact model.")] = None,
    kernel: Annotated[str | None, Option(help="By default cross-validated.")] = None,
    mean: Annotated[Literal["zero", "constant", "linear"] | None, Option()] = None,
    noisy: Annotated[bool | None, Option("--noisy/--deterministic")] = None,
    components: Annotated[int | None, Option(help="How many principal components.")] = None,
    shared: Annotated[bool | None, Option("--shared/--separate", help="Hyperparameters.")] = None,
    prior: Annotated[list[str] | None, Option(help="Such as 'beta=Gamma(2,1)'.")] = None,
    setting: Annotated[
        list[str] | None, Option("--set", help="Any GP setting: name=value.")
    ] = None,
    method: Annotated[Literal["nuts", "laplace"] | None, Option()] = None,
    draws: int | None = None,
    tune: int | None = None,
    chains: int | None = None,
    target_accept: float | None = None,
    seed: Seed = None,
) -> None:
    """Fit an emulator to simulator runs (Step A)."""
    import emucal as ec
    from emucal.emulators.describe import describe
    from emucal.emulators.specs import as_model, poster

    check_output(output, runs, results)
    table = ec.read_runs(
        runs,
        results,
        inputs=names(inputs) or None,
        outputs=names(outputs) or None,
        coordinate=coordinate,
        ignore=names(ignore),
        failed=failed,
    )
    spec = _changed(
        poster(table, model) if preset else as_model(model, table),
        settings=_given(kernel=kernel, mean=mean, noisy=noisy) | pairs(setting, "--set"),
        priors=pairs(prior, "--prior"),
        basis=_given(components=components, shared=shared),
    )
    fit = ec.emulate(
        table,
        spec,
        log=names(log),
        random_seed=seed,
        **_given(method=method, draws=draws, tune=tune, chains=chains, target_accept=target_accept),
    )
    ec.save(fit, output)
    typer.echo(describe(ec.emulator_of(fit)))
    show_findings(fit)
    typer.echo(f"Wrote {output}")


def _changed(
    model: Any, *, settings: dict[str, Any], priors: dict[str, str], basis: dict[str, Any]
) -> Any:
    """``model`` with other settings and priors for its GPs, and other settings for its basis."""
    from emucal.emulators.specs import PCAGP, weight_model

    gp = weight_model(model)
    changes: dict[str, Any] = {**settings, "priors": {**gp.priors, **priors}}
    gp = type(gp)(**dict(gp) | changes)
    if isinstance(model, PCAGP):
        return PCAGP(**dict(model) | basis | _given(weights=gp))
    if basis:
        raise InputError("--components, --shared and --separate need --model pca")
    return gp


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


@app.command()
def predict(
    fit: Fit,
    new: Annotated[Path, Argument(help="A table of inputs.")],
    output: Output,
    at: At = None,
    level: Level = 0.95,
    draws: Annotated[int | None, Option(help="How many of Step A's draws to mix.")] = None,
    noise: Annotated[bool, Option(help="Include a noisy simulator's own scatter.")] = True,
) -> None:
    """Predict the simulator at new inputs, as CSV."""
    import emucal as ec

    check_output(output, fit, new)
    found = ec.predict(fit, new, at=numbers(at, "--at"), level=level, draws=draws, noise=noise)
    write_long(found, output)


@app.command()
def validate(
    fit: Fit,
    test: Annotated[Path | None, Option(help="Further runs to score on.")] = None,
    test_outputs: Annotated[Path | None, Option(help="Their outputs, if apart.")] = None,
    failed: Failed = None,
    exact: Annotated[bool, Option("--exact", help="Refit without each run in turn.")] = False,
    folds: Annotated[int | None, Option(help="Refit without each of this many folds.")] = None,
    output: Saved = None,
    seed: Seed = None,
) -> None:
    """Score an emulator by leave-one-out, or on a test set."""
    import emucal as ec
    from emucal.tables import read_like

    check_output(output, fit, test, test_outputs)
    if (test_outputs or failed) and not test:
        raise InputError("--test-outputs and --failed need --test")
    fitted = ec.load(fit)
    runs = test and read_like(test, ec.emulator_of(fitted).runs, test_outputs, failed=failed)
    result = ec.validate(fitted, runs, exact=exact, folds=folds, random_seed=seed)
    show_table(ec.score_table(result))
    show_findings(result)
    save_result(result, output)
