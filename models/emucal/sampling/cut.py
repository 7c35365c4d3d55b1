"""Pool the posteriors that a model has under each of many outer draws."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from emucal.sampling.guide import Guide, thin
from emucal.sampling.smc import Particles, effective_size, normalised, resample

FIRST_ROUND = 16
# Outer draws are added until they leave this Monte Carlo error in each mean and sd, in sds.
# With the error of the inner draws, the default total stays under 2.5%.
OUTER_ERROR = 0.015


class Pooled(NamedTuple):
    x: np.ndarray  # (chains, draws, d), unconstrained; each outer draw's share is contiguous
    outer: np.ndarray  # (chains, draws)
    outer_count: int
    outer_size: float  # their effective number
    outer_error: float
    unmixed: float  # the share of conditional samplers that did not mix


def pool(
    guide: Guide,
    outer: Sequence[int],
    *,
    draws: int,
    chains: int,
    feedback: bool,
    rng: np.random.Generator,
    advance: Callable[[], None],
) -> Pooled:
    """Sample conditional posteriors for as many of ``outer``, in order, as precision needs.

    Without ``feedback`` each is normalised on its own and all count equally: the cut. With it
    they count by their evidence, which is the joint posterior.
    """
    total = draws * chains
    counts = [chains * k for k in range(1, draws + 1) if draws % k == 0]
    counts = [count for count in counts if count <= len(outer)] or [len(outer)]
    found: list[Particles] = []
    quick: list[bool] = []
    wanted: float = FIRST_ROUND
    while True:
        count = next((count for count in counts if count >= wanted), counts[-1])
        fresh = len(found)
        for data in outer[fresh:count]:
            particles, enough = guide.sample(data, max(-(-total // count), 32), rng)
            found.append(particles)
            quick.append(enough)
            advance()
        weights = normalised(np.array([run.log_evidence if feedback else 0.0 for run in found]))[0]
        error = _outer_error([guide.model.constrain(run.x) for run in found], weights)
        if count == counts[-1] or error <= OUTER_ERROR:
            break
        wanted = count * np.clip((error / OUTER_ERROR) ** 2, 1.2, 8)
        if not all(quick[fresh:]):
            seen = np.concatenate([run.x for run in found])
            guide = Guide.fit(guide.model, rng.permutation(seen), rng)
    shares = np.bincount(resample(weights, total, rng), minlength=count)
    parts = [
        thin(run.x, share) if share <= len(run.x) else guide.sample(data, share, rng)[0].x
        for run, data, share in zip(found, outer, shares.tolist(), strict=False)
        if share
    ]
    return Pooled(
        np.concatenate(parts).reshape(chains, draws, -1),
        np.repeat(outer[:count], shares).reshape(chains, draws),
        count,
        effective_size(weights),
        error,
        1 - float(weights @ [run.mixed for run in found]),
    )


def _outer_error(samples: list[np.ndarray], weights: np.ndarray) -> float:
    """The largest error in a pooled mean or sd that comes from which outer draws were taken."""
    # Rare far-flung draws would rule the sd, and no number of outer draws would settle it.
    limits = np.quantile(np.concatenate([thin(x, 32) for x in samples]), [0.005, 0.995], axis=0)
    samples = [np.clip(x, *limits) for x in samples]
    centre = weights @ [x.mean(axis=0) for x in samples]
    sd = np.sqrt(weights @ [((x - centre) ** 2).mean(axis=0) for x in samples])
    means, noises = [], []
    for x in samples:
        z = (x - centre) / np.where(sd > 0, sd, 1.0)
        effects = np.hstack([z, (z * z - 1) / 2])
        means.append(effects.mean(axis=0))
        noises.append(effects.var(axis=0) / len(x))
    # Each conditional's own sampling noise is not the outer draws' doing.
    return float(np.sqrt(max((weights**2 @ (np.square(means) - noises)).max(), 0.0)))
