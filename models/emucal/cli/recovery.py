"""The command that tests a calibration on held-out runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from emucal.cli.app import (
    Plot,
    Saved,
    Seed,
    app,
    check_outputs,
    save_figure,
    save_result,
    show_findings,
    show_table,
)


@app.command()
def recover(
    result: Annotated[Path, Argument(help="The result of `emucal calibrate`.")],
    output: Saved = None,
    plot: Plot = None,
    truths: Annotated[int | None, Option(help="At most so many truths.")] = None,
    seed: Seed = None,
) -> None:
    """Test a calibration's intervals on runs that the emulator has not seen."""
    import emucal as ec

    check_outputs(output, "result", plot, result)
    found = ec.recover(result, truths=truths, random_seed=seed)
    show_table(ec.recovery_table(found))
    show_findings(found)
    save_result(found, output)
    save_figure(lambda: ec.plot_recovery(found), plot)
