"""NUTS by nutpie, in coordinates whitened by the Laplace approximation."""

from collections.abc import Callable
from typing import Any

import numpy as np
import nutpie
from nutpie.compiled_pyfunc import from_pyfunc

from emucal.sampling.laplace import LogDensity

STATISTICS = ("diverging", "energy", "n_steps")
# Whitened posteriors need depth 3 to 5. One that needs more is better reported than waited for.
MAX_DEPTH = 6


def sample_nuts(
    density: LogDensity,
    centre: np.ndarray,
    root: np.ndarray,
    *,
    draws: int,
    tune: int,
    chains: int,
    target_accept: float,
    rng: np.random.Generator,
    advance: Callable[[], None],
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Draws (chains, draws, size) of ``centre + root @ white``, and the sampler's statistics."""

    def logp(white: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = density(centre + root @ white)
        return value, gradient @ root

    def record(white: np.ndarray) -> dict[str, np.ndarray]:
        advance()
        return {"vector": centre + root @ white}

    def start(seed: Any) -> np.ndarray:
        return np.random.default_rng(seed).uniform(-1, 1, len(centre))

    model = from_pyfunc(
        len(centre),
        lambda: logp,
        lambda *_: record,
        [np.dtype(float)],
        [centre.shape],
        ["vector"],
        make_initial_point_fn=start,
    )
    # One chain at a time: threads would only queue for the interpreter's lock.
    trace = nutpie.sample(
        model,
        draws=draws,
        tune=tune,
        chains=chains,
        cores=1,
        seed=int(rng.integers(2**31)),
        target_accept=target_accept,
        maxdepth=MAX_DEPTH,
        progress_bar=False,
        save_warmup=False,
    )
    statistics = {name: trace["sample_stats"][name].values for name in STATISTICS}
    return trace["posterior"]["vector"].values, statistics
