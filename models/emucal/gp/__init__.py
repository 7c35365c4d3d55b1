"""Gaussian-process algebra on plain arrays."""

import numpy as np

# glibc hands freed arrays back to the system, and faulting their pages in again can cost more than
# the arithmetic. It keeps blocks up to the largest that it has seen freed, 32 MiB at most
# (mallopt(3), M_MMAP_THRESHOLD). This one is never touched, so it takes no memory.
np.empty(4_000_000)
