"""Join the observations of several experiments on one simulator."""

from typing import Any

import numpy as np

from emucal.errors import InputError
from emucal.tables import Observations, Runs, read_observations


def read_experiments(
    sources: Any, runs: Runs, noise_sd: Any, group: str | None = None
) -> tuple[Observations, np.ndarray]:
    """All observations, and each one's experiment: "1", "2", ..., or "" if there is only one."""
    several = sources if isinstance(sources, list | tuple) else [sources]
    parts = [read_observations(source, runs, group=group) for source in several]
    if len({(frozenset(part.controls), part.position is None) for part in parts}) != 1:
        raise InputError("every experiment must give the same controllable inputs and coordinate")
    seen = Observations.joined(parts)
    labels = [str(number + 1) if len(parts) > 1 else "" for number in range(len(parts))]
    experiment = np.repeat(labels, [len(part) for part in parts])
    return read_observations(seen, runs, noise_sd=noise_sd), experiment
