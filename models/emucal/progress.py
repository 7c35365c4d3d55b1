"""Show that long work is under way: a bar on a terminal or in a notebook, and lines in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from threading import Event, Thread
from time import monotonic

from rich.console import Console
from rich.progress import Progress

# Seconds before the first line in a log. Each wait is then twice the last, up to the longest.
FIRST_WAIT = 10.0
LONGEST_WAIT = 60.0


@contextmanager
def progress(label: str, total: int | None, shown: bool) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each of ``total`` steps. A bar vanishes when done."""
    console = Console(stderr=True)
    if not shown:
        yield lambda: None
    elif console.is_interactive or console.is_jupyter:
        with Progress(console=console, transient=True) as bar:
            task = bar.add_task(label, total=total)
            yield lambda: bar.advance(task)
    else:
        with _lines(label, total) as advance:
            yield advance


@contextmanager
def _lines(label: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Lines come from a thread of their own, since one step may itself take minutes."""
    start, done, finished = monotonic(), 0, Event()

    def advance() -> None:
        nonlocal done
        done += 1

    def report() -> None:
        wait = FIRST_WAIT
        while not finished.wait(wait):
            share = f"{min(done / total, 1):.0%}" if total else f"{done:,} done"
            elapsed = timedelta(seconds=round(monotonic() - start))
            # A log that cannot be written is no reason to disturb the work.
            with suppress(OSError, ValueError):
                sys.stderr.write(f"{label}: {share if done else 'running'} after {elapsed}\n")
                sys.stderr.flush()
            wait = min(2 * wait, LONGEST_WAIT)

    reporter = Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield advance
    finally:
        finished.set()
        reporter.join()
