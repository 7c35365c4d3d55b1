"""Climb from a few starts to the posterior's modes."""

from collections.abc import Callable, Mapping

import numpy as np

from emucal.sampling.density import Density
from emucal.sampling.laplace import LogDensity, Mode, covariance_root, find_mode
from emucal.stellar.cluster.scan import COLOUR_BLUR, middles
from emucal.stellar.priors import PARAMETERS

MOST_MODES = 4
# Two modes are distinct if they are this many sds apart.
APART = 3.0
# The search is repeated this far, in log age, from the best mode.
ELSEWHERE = (-0.3, -0.15, 0.15, 0.3)
# A mode this far below the best in log density is dropped: after a short climb, and at the end.
HOPELESS, NEGLIGIBLE = 25.0, 8.0
# A guess at each unconstrained variable's posterior sd. Any other's is one.
SCALES = dict.fromkeys(PARAMETERS, 0.1) | {"discrepancy": 0.06, "parallax_offset": 0.03}


def find_peaks(
    density: Density,
    typical: Mapping[str, np.ndarray],
    starts: list[dict[str, float]],
    ages: np.ndarray,
    advance: Callable[[], None],
) -> tuple[np.ndarray, np.ndarray]:
    """Climb from ``starts``, the other variables being ``typical``; then from other ``ages``.

    Returns the modes (m, d), the highest first, and a root (d, d) of the covariance there.
    """
    scales = density.pack({k: np.full(np.shape(v), SCALES.get(k, 1.0)) for k, v in typical.items()})
    # With a wide scatter, distant stars still pull on the isochrone.
    wide = {"scatter": np.full(np.shape(typical.get("scatter", 0.0)), np.log(COLOUR_BLUR / 2))}
    wide |= {"dwarf_scatter": np.log(COLOUR_BLUR)}
    vectors = [density.pack({**typical, **wide, **start}) for start in starts]
    root, climbed = _root(density, vectors[0], np.diag(scales)), []
    for vector in vectors:
        climbed.append(_climb(density, vector, root, 15))
        advance()
    climbed.sort(key=lambda peak: -peak.log_density)
    hopeful = [peak for peak in climbed if peak.log_density >= climbed[0].log_density - HOPELESS]
    hopeful[0] = _climb(density, hopeful[0].vector, root, 50)
    root, peaks = _root(density, hopeful[0].vector, np.diag(scales)), list[Mode]()

    def is_new(vector: np.ndarray) -> bool:
        return all(np.linalg.norm(np.linalg.solve(root, vector - p.vector)) > APART for p in peaks)

    def try_start(vector: np.ndarray) -> None:
        if is_new(vector) and is_new((peak := _climb(density, vector, root, 40)).vector):
            peaks.append(peak)

    for start in hopeful[:MOST_MODES]:
        try_start(start.vector)
    if "log_age" in typical:
        # The main sequence now fixes the rest, but each set of bright members has its own age.
        best = max(peaks, key=lambda peak: peak.log_density)
        rest = density.unpack(best.vector)
        vectors = [density.pack(rest | {"log_age": age}) for age in middles(ages, 0.05, 60)]
        heights = np.array([-np.inf, *(density(vector)[0] for vector in vectors), -np.inf])
        tops = np.flatnonzero(heights[1:-1] > np.maximum(heights[:-2], heights[2:]))
        for top in sorted(tops, key=lambda k: -heights[k + 1])[:MOST_MODES]:
            try_start(vectors[top])
        # A nearby turn-off may need another metallicity too, and so show no top of its own.
        for age in np.clip(rest["log_age"] + ELSEWHERE, ages.min(), ages.max()):
            try_start(density.pack(rest | starts[0] | {"log_age": age}))
    best = max(peaks, key=lambda peak: peak.log_density)
    if np.linalg.norm(np.linalg.solve(root, best.vector - hopeful[0].vector)) > APART:
        root = _root(density, best.vector, root)
    others = [p for p in peaks if p is not best and p.log_density > best.log_density - NEGLIGIBLE]
    return np.array([peak.vector for peak in (best, *others)]), root


def _whitened(density: LogDensity, centre: np.ndarray, root: np.ndarray) -> LogDensity:
    def inner(white: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = density(centre + root @ white)
        return value, gradient @ root

    return inner


def _climb(density: LogDensity, start: np.ndarray, root: np.ndarray, steps: int) -> Mode:
    mode = find_mode(_whitened(density, start, root), [np.zeros(len(start))], steps=steps)
    return mode._replace(vector=start + root @ mode.vector)


def _root(density: LogDensity, centre: np.ndarray, guess: np.ndarray) -> np.ndarray:
    return guess @ covariance_root(_whitened(density, centre, guess), np.zeros(len(centre)))
