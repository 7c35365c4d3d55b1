"""Run chains side by side."""

import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

_task: list[Callable[[int], Any]] = []


def can_fork() -> bool:
    """Forking is safe on Linux only, and a daemon, as a Dask worker is, may have no children."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def each_chain[T](task: Callable[[int], T], chains: int, cores: int | None) -> list[T]:
    """``task`` of each chain's number. Forked processes inherit what the task has compiled.

    The task must not touch a progress bar, whose thread does not come along.
    """
    workers = min(chains, cores or len(os.sched_getaffinity(0))) if can_fork() else 1
    if workers == 1:
        return list(map(task, range(chains)))
    context = multiprocessing.get_context("fork")
    with (
        ProcessPoolExecutor(workers, context, _task.append, (task,)) as pool,
        warnings.catch_warnings(),
    ):
        # Libraries keep idle threads, whose locks a task that only does arithmetic never needs.
        warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
        return list(pool.map(_run, range(chains)))


def _run(chain: int) -> Any:
    return _task[-1](chain)
