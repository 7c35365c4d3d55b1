"""The command for catalogues of field stars."""

from typing import Annotated

import typer
from typer import Option

from emucal.cli.app import Ignore, Output, Priors, app, check_output, names, pairs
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


@app.command()
def stars(
    photometry: Photometry,
    output: Output,
    grid: Grid = None,
    rotation: Rotation = None,
    alpha: Alpha = None,
    deredden: Deredden = False,
    prior: Priors = None,
    ignore: Ignore = None,
    extinction: Extinction = None,
    discrepancy: Annotated[bool, Option(help="Allow for the models' own faults.")] = True,
    scheduler: Annotated[str | None, Option(help="A Dask scheduler's address.")] = None,
    chunk: Annotated[int, Option(min=1, max=100_000, help="Stars saved at a time.")] = 2000,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Infer each star's age, mass, [Fe/H], distance, extinction, Teff and log g.

    After an interruption, the same command resumes.
    """
    check_output(output, photometry, grid)
    from emucal.stellar.field.catalogue import fit_catalogue
    from emucal.stellar.field.fit import FLAGS

    tally = fit_catalogue(
        photometry,
        output,
        grid=chosen_grid(grid, rotation, alpha, deredden, ratios(extinction)),
        priors=pairs(prior, "--prior"),
        ignore=names(ignore),
        extinction=ratios(extinction),
        discrepancy=discrepancy,
        scheduler=scheduler,
        rows=chunk,
        random_seed=seed,
    )
    show_used(tally.columns, tally.passbands)
    used = [name for name in tally.columns if name != "id"]
    bare = [k for k in used if not k.endswith(("_sd", "_hip")) and f"{k}_sd" not in used]
    if bare:
        typer.echo(f"Assumed typical errors for {', '.join(bare)}")
    for flag, count in tally.flags.items():
        typer.echo(f"warning: {count:,} flagged {flag}: {FLAGS[flag]}", err=True)
    resumed = f" ({tally.resumed:,} from the interrupted run)" if tally.resumed else ""
    typer.echo(f"Wrote {tally.stars:,} stars to {output}{resumed}")
