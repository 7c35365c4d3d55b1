"""The ``emucal`` command. Commands import what they need, so that ``--help`` is instant."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import typer

from emucal.cli.app import app
from emucal.errors import EmucalWarning, InputError
from emucal.progress import heartbeat

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


class _Accounts(logging.Handler):
    """Prints how each of the user's files was understood, once however often it is read."""

    def __init__(self) -> None:
        super().__init__()
        self.shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if os.path.exists(getattr(record, "where", "")) and text not in self.shown:
            self.shown.add(text)
            typer.echo(text)


@contextmanager
def _printing_accounts() -> Iterator[None]:
    logger, handler = logging.getLogger("emucal.tables"), _Accounts()
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input ends in one line on standard error and status 2."""

    def show(message: Any, category: type[Warning], *_: Any) -> None:
        label = "warning" if category is EmucalWarning else category.__name__
        typer.echo(f"{label}: {message}", err=True)

    with warnings.catch_warnings(), _printing_accounts():
        warnings.showwarning = show  # type: ignore[assignment]
        try:
            with heartbeat("emucal"):
                app(arguments, prog_name="emucal")
        except (InputError, OSError) as error:
            typer.echo(f"error: {' '.join(str(error).split())}", err=True)
            sys.exit(2)
        except MemoryError:
            typer.echo("error: ran out of memory; use fewer rows, outputs or draws", err=True)
            sys.exit(2)
