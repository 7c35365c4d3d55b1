"""The command for catalogues of field stars."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from emucal.cli.app import Ignore, Output, Priors, app, names, pairs
from emucal.errors import InputError


@app.command()
def stars(
    photometry: Annotated[Path, Argument(help="A table with one row a star.")],
    output: Output,
    grid: Annotated[Path | None, Option(help="MIST or PARSEC files, or their emulator.")] = None,
    prior: Priors = None,
    ignore: Ignore = None,
    extinction: Annotated[list[str] | None, Option(help="A_band/A_V, such as G=0.8.")] = None,
    discrepancy: Annotated[bool, Option(help="Allow for the models' own faults.")] = True,
    scheduler: Annotated[str | None, Option(help="A Dask scheduler's address.")] = None,
    chunk: Annotated[int, Option(min=1, max=100_000, help="Stars saved at a time.")] = 2000,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Infer each star's age, mass, [Fe/H], distance, extinction, Teff and log g.

    After an interruption, the same command resumes.
    """
    from emucal.stellar.catalogue import fit_catalogue
    from emucal.stellar.stars import FLAGS

    given = pairs(names(extinction), "--extinction")
    try:
        ratios = {band: float(ratio) for band, ratio in given.items()}
    except ValueError:
        raise InputError(f"--extinction takes band=number, got {extinction}") from None
    tally = fit_catalogue(
        photometry,
        output,
        grid=grid,
        priors=pairs(prior, "--prior"),
        ignore=names(ignore),
        extinction=ratios,
        discrepancy=discrepancy,
        scheduler=scheduler,
        rows=chunk,
        random_seed=seed,
    )
    used = {k: v for k, v in tally.columns.items() if k != "id"}
    typer.echo(f"Used {', '.join(k if k == v else f'{v} as {k}' for k, v in used.items())}")
    for band, origin in tally.passbands.items():
        typer.echo(f"  {band}: {origin}")
    bare = [k for k in used if not k.endswith(("_sd", "_hip")) and f"{k}_sd" not in used]
    if bare:
        typer.echo(f"Assumed typical errors for {', '.join(bare)}")
    for flag, count in tally.flags.items():
        typer.echo(f"warning: {count:,} flagged {flag}: {FLAGS[flag]}", err=True)
    resumed = f" ({tally.resumed:,} from the interrupted run)" if tally.resumed else ""
    typer.echo(f"Wrote {tally.stars:,} stars to {output}{resumed}")
