"""Fit a catalogue from file to file: in chunks, resumably, and on Dask if there is one."""

import hashlib
import json
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from emucal.emulators.fit import seed_of
from emucal.errors import InputError
from emucal.progress import progress
from emucal.stellar.field.fit import Chunk, Job, fit_chunk
from emucal.stellar.field.tree import Tree
from emucal.storage import atomic, check_writable
from emucal.tables import write_csv
from emucal.tables.sources import Source, is_path

# Starts one chunk, and returns the function that waits for its table.
type Start = Callable[[Chunk], Callable[[], pd.DataFrame]]


class Tally(NamedTuple):
    stars: int
    resumed: int  # how many of them an interrupted run had finished
    flags: dict[str, int]
    columns: dict[str, str]  # the table's column for each thing that was read
    passbands: dict[str, str]  # what the grid means by each band


def fit_catalogue(
    photometry: Source,
    output: str | os.PathLike[str],
    *,
    scheduler: str | None = None,
    random_seed: int = 0,
    progressbar: bool = True,
    **options: Any,
) -> Tally:
    """Write the table of :func:`fit_stars` to a CSV file, in bounded memory.

    Finished chunks wait in the folder ``<output>.parts``. The same call resumes from them, and
    uses only those whose stars and settings are unchanged.

    Parameters
    ----------
    scheduler : str, optional
        The address of a Dask scheduler, whose workers have emucal. They need no shared files.
    rows : int
        The number of stars in a chunk.
    **options
        As for :func:`fit_stars`.
    """
    output, seed = Path(output), seed_of(random_seed)
    check_writable(output)
    if is_path(photometry) and Path(photometry).resolve() == output.resolve():
        raise InputError(f"{output}: is also an input; writing to it would lose it")
    job = Job(photometry, progressbar=progressbar, **options)
    tree, folder = Tree(job.setting), output.with_name(f"{output.name}.parts")
    settings, parts, resumed = _fingerprint(tree, seed), [], 0
    waiting: deque[tuple[Path, Callable[[], pd.DataFrame]]] = deque()

    def keep_all_but(count: int) -> None:
        while len(waiting) > count:
            path, result = waiting.popleft()
            folder.mkdir(exist_ok=True)
            write_csv(result(), path)

    with (
        _workers(tree, seed, scheduler) as (start, ahead),
        progress("Fitting stars", None, progressbar),
    ):
        for chunk in job.chunks:
            parts.append(folder / f"part-{_digest(settings, chunk)}.csv")
            if parts[-1].is_file():
                resumed += len(chunk.problem)
            else:
                waiting.append((parts[-1], start(chunk)))
            keep_all_but(ahead())
        keep_all_but(0)
    flags = _join(parts, output)
    for path in folder.glob("*part-*.csv"):
        path.unlink()
    with suppress(OSError):
        folder.rmdir()
    raised = {flag: count for flag, count in flags.items() if flag}
    return Tally(flags.total(), resumed, raised, job.columns, job.passbands)


def _fingerprint(tree: Tree, seed: int) -> bytes:
    """All that a result depends on besides its star. The boxes sum up the grid and the bands."""
    arrays = [*tree.levels[0], tree.shifts, *tree.surface]
    arrays += [part for prior in tree.priors.values() for part in prior]
    return f"{version('emucal')} {seed}".encode() + b"".join(part.tobytes() for part in arrays)


def _digest(settings: bytes, chunk: Chunk) -> str:
    texts = json.dumps([chunk.first_row, chunk.identifiers, chunk.problem]).encode()
    numbers = b"".join(part.tobytes() for part in chunk.measured)
    return hashlib.sha256(settings + texts + numbers).hexdigest()[:32]


@contextmanager
def _workers(
    tree: Tree, seed: int, scheduler: str | None
) -> Iterator[tuple[Start, Callable[[], int]]]:
    """How to start a chunk, and how many may be under way while another is read."""
    if scheduler is None:
        yield (lambda chunk: partial(fit_chunk, tree, chunk, seed)), lambda: 0
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("a scheduler needs Dask; install 'emucal[dask]'") from error
    try:
        client = Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {scheduler}: {error}") from error
    with client:
        shared = client.scatter(tree, broadcast=True, hash=False)
        yield (
            lambda chunk: client.submit(fit_chunk, shared, chunk, seed, pure=False).result,
            lambda: 2 * sum(client.nthreads().values()),
        )


def _join(parts: list[Path], output: Path) -> Counter[str]:
    flags: Counter[str] = Counter()
    with atomic(output) as temporary, temporary.open("wb") as whole:
        for number, path in enumerate(parts):
            header, _, rows = path.read_bytes().partition(b"\n")
            whole.write(rows if number else header + b"\n" + rows)
            flags.update(pd.read_csv(path, usecols=["flag"], dtype=str)["flag"].fillna(""))
    return flags
