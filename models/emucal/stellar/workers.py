"""Run many calls of one function, here or on a Dask cluster whose workers may come and go."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from typing import Any

from emucal.errors import InputError

# Starts one call, and returns the function that waits for its result.
type Start[T] = Callable[..., Callable[[], T]]


@contextmanager
def workers[T](
    function: Callable[..., T], shared: Any, scheduler: str | None
) -> Iterator[tuple[Start[T], Callable[[], int]]]:
    """Yield how to start ``function(shared, *arguments)``, and how many calls to keep under way.

    ``shared`` is sent to the Dask ``scheduler`` once. Without one, each call runs here when its
    result is asked for.
    """
    if scheduler is None:
        yield partial(partial, function, shared), lambda: 0
        return
    try:
        from distributed import Client, KilledWorker
    except ImportError as error:
        raise InputError("a scheduler needs Dask; install 'emucal[dask]'") from error
    try:
        client = Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {scheduler}: {error}") from error
    with client:
        # A task and not scattered data, which lives only on workers and is lost with them: the
        # scheduler keeps a task, and runs it again on whichever worker needs it.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            held = client.submit(_itself, shared, pure=False)
        try:
            yield (
                lambda *given: client.submit(function, held, *given, pure=False).result,
                lambda: 2 * sum(client.nthreads().values()),
            )
        except KilledWorker as error:
            raise ConnectionError(
                f"the workers of {scheduler} die on the same task; are they short of memory?"
            ) from error
        except Exception as error:
            if client.status == "running" and not isinstance(error, CancelledError):
                raise
            raise ConnectionError(f"the scheduler at {scheduler} stopped or restarted") from error


def _itself(value: Any) -> Any:
    return value
