"""How many threads the linear algebra gets."""

from threadpoolctl import threadpool_limits

# For matrices with fewer rows than this, threads cost more than they give.
THREADED_ROWS = 600


def threads_for(rows: int) -> threadpool_limits:
    """A context for work whose largest matrices have so many ``rows``."""
    return threadpool_limits(1 if rows < THREADED_ROWS else None)
