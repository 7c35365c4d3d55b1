"""The command for star clusters."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from emucal.cli.app import (
    Ignore,
    Output,
    Priors,
    Seed,
    app,
    check_output,
    names,
    pairs,
    show_findings,
    show_table,
)
from emucal.cli.stellar import (
    Alpha,
    Deredden,
    Extinction,
    Grid,
    Photometry,
    Rotation,
    chosen_grid,
    ratios,
    show_used,
)
from emucal.errors import InputError


@app.command()
def cluster(
    photometry: Photometry,
    output: Output,
    grid: Grid = None,
    rotation: Rotation = None,
    alpha: Alpha = None,
    deredden: Deredden = False,
    prior: Priors = None,
    case: Annotated[int, Option(min=1, max=3, help="How much emulator error to carry.")] = 3,
    members: Annotated[Path | None, Option(help="Write each star's membership as CSV.")] = None,
    ignore: Ignore = None,
    extinction: Extinction = None,
    draws: Annotated[int, Option(min=10)] = 500,
    tune: Annotated[int, Option(min=10)] = 100,
    chains: Annotated[int, Option(min=1)] = 4,
    seed: Seed = None,
) -> None:
    """Infer a star cluster's age, [Fe/H], distance and extinction, and its members."""
    check_output(output, photometry, grid)
    if members:
        check_output(members, photometry, grid)
        if members.resolve() == output.resolve():
            raise InputError(f"{members}: --members and --output need different files")
    import emucal as ec
    from emucal.storage import settings_of
    from emucal.tables import write_csv

    result = ec.fit_cluster(
        photometry,
        grid=chosen_grid(grid, rotation, alpha, deredden, ratios(extinction)),
        priors=pairs(prior, "--prior"),
        case=case,
        extinction=ratios(extinction),
        ignore=names(ignore),
        draws=draws,
        tune=tune,
        chains=chains,
        random_seed=seed,
    )
    ec.save(result, output)
    show_used(settings_of(result)["columns"], settings_of(result)["passbands"])
    table = ec.summary(result)
    show_table(table[~table.index.str.startswith(("discrepancy", "emulator_error", "faint_reach"))])
    show_findings(result)
    typer.echo(f"Wrote {output}")
    if members:
        write_csv(ec.cluster_members(result), members)
        typer.echo(f"Wrote {members}")
