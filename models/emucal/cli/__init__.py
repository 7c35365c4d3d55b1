"""The ``emucal`` command. Commands import what they need, so that ``--help`` is instant."""

import sys
import warnings
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import typer

from emucal.cli.app import app
from emucal.errors import EmucalWarning, InputError

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input ends in one line on standard error and status 2."""

    def show(message: Any, category: type[Warning], *_: Any) -> None:
        label = "warning" if category is EmucalWarning else category.__name__
        typer.echo(f"{label}: {message}", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        try:
            app(arguments, prog_name="emucal")
        except (InputError, OSError) as error:
            typer.echo(f"error: {' '.join(str(error).split())}", err=True)
            sys.exit(2)
