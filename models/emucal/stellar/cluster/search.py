"""Find the posterior's modes without a starting guess."""

from collections.abc import Callable, Mapping
from itertools import product

import numpy as np
from scipy.special import ndtr

from emucal.calibration.likelihood import MEDIAN
from emucal.folds import some_rows
from emucal.sampling.density import Density
from emucal.sampling.laplace import LogDensity, Mode, covariance_root, find_mode
from emucal.stellar.cluster.depth import place
from emucal.stellar.cluster.discrepancy import FIRST_DWARF
from emucal.stellar.cluster.lattice import FIRST_SHAPE, LOG_WEIGHT
from emucal.stellar.cluster.likelihood import ClusterLikelihood
from emucal.stellar.priors import DWARF_SCATTER, PARAMETERS, zero_point_sds

# The scan: how many ages and stars, and how far it blurs colours and magnitudes.
AGES, STARS, COLOUR_BLUR, GREY_BLUR = 16, 80, 0.08, 0.3
RANGES, MOST_MODES = 4, 4
# Two modes are distinct if they are this many sds apart.
APART = 3.0
# The search is repeated this far, in log age, on each side of the best mode.
ELSEWHERE = 0.3
# A mode this far below the best in log density is dropped: after a short climb, and at the end.
HOPELESS, NEGLIGIBLE = 25.0, 8.0
# A guess at each unconstrained variable's posterior sd. Any other's is one.
SCALES = dict.fromkeys(PARAMETERS, 0.1) | {"discrepancy": 0.06, "parallax_offset": 0.03}


def scan(likelihood: ClusterLikelihood, prior: Mapping[str, np.ndarray]) -> list[dict[str, float]]:
    """Starts that suit a blurred isochrone: young and old, metal-poor and rich, clear and dusty.

    ``prior`` holds draws of ``PARAMETERS``. The best of the starts come first.
    """
    sample, lattice = likelihood.sample, likelihood.emulated.draw(MEDIAN).lattice
    rows = np.argsort(sample.brightness)[some_rows(len(sample), STARS)]
    seen, grey = sample.seen[rows], sample.grey
    ages = _spread(prior["log_age"], 0.1, AGES)
    places = np.array(list(product(np.unique(np.quantile(prior["feh"], [0.08, 0.6])), ages)))
    moduli, avs = _spread(prior["distance_modulus"], GREY_BLUR, 80), _spread(prior["av"], 0.3, 16)
    # Depth stands in for the blur here, so that parallaxes need not be hit exactly.
    depths = 10 ** (1 + moduli[:, None] / 5) * GREY_BLUR / 2
    log_parallax = place(sample.parallax[:, rows], moduli[:, None], depths, 0.0, 1.0).log_parallax
    faults = likelihood.matrix**2 @ (2 * zero_point_sds(likelihood.bands)) ** 2
    precision = seen / (sample.variance[rows] + COLOUR_BLUR**2 + faults)
    gg = (precision @ grey**2)[:, None]
    blur = 1 / (1 + GREY_BLUR**2 * gg)
    log_volume = np.log(np.where(seen, precision / (2 * np.pi), 1)).sum(axis=1) + np.log(blur[:, 0])
    log_odds = log_parallax + log_volume / 2 - sample.log_field[rows]
    log_odds += np.log(sample.membership[rows] + 1e-9)
    log_av = np.log(
        np.bincount(np.abs(prior["av"][:, None] - avs).argmin(axis=1), minlength=len(avs)) + 0.5
    )
    reddening, bands, found = likelihood.matrix @ likelihood.extinction, len(likelihood.bands), []
    halves = avs > np.quantile(prior["av"], 0.7)
    for (feh, age), table in zip(places, lattice.exact(*places.T), strict=True):
        points = likelihood.matrix @ table[:bands]
        points = (points[:, 1:] + points[:, :-1]).T / 2
        weights, scores = np.exp(table[bands + LOG_WEIGHT, :-1]), np.empty((len(avs), len(moduli)))
        # The models' cool dwarfs may be far off, so they are blurred further. They pay only half
        # the price of that, as they are all off together.
        ramps = table[bands + FIRST_SHAPE + FIRST_DWARF :, :-1].sum(axis=0)
        loose = 1 + ramps * (DWARF_SCATTER / COLOUR_BLUR) ** 2 / 2
        thinned = weights * loose ** ((1 - seen.sum(axis=1)[:, None]) / 4)
        for k, av in enumerate(avs):
            gaps = sample.values[rows, None] - points - av * reddening
            # The modulus that would put each star on each point, and the misfit that it leaves.
            rg = (gaps @ (precision * grey)[..., None])[..., 0]
            best = rg / (gg + 1e-9)
            misfit = (gaps**2 @ precision[..., None])[..., 0] - rg * best
            star, point = np.nonzero(misfit < 25 * loose)
            distance = (best[star, point, None] - moduli) ** 2 * (gg * blur)[star]
            distance = distance + (misfit[star, point] / loose[point])[:, None]
            each = thinned[star, point, None] * np.exp(-np.minimum(distance, 150) / 2)
            density = (np.arange(len(rows))[:, None] == star) @ each
            apparent = (points + av * reddening)[:, sample.reference, None] + moduli
            total = weights @ ndtr((sample.faint_end - apparent) / GREY_BLUR) + 1e-12
            odds = np.log(density / total + 1e-200).T + log_odds
            scores[k] = np.logaddexp(odds + 1, 0).sum(axis=1) + log_av[k]
        for dusty in np.unique(halves):
            own = np.where((halves == dusty)[:, None], scores, -np.inf)
            k, m = divmod(int(own.argmax()), len(moduli))
            start = dict(zip(PARAMETERS, (age, feh, moduli[m], avs[k]), strict=True))
            kind = feh, dusty, np.searchsorted(ages, age) * RANGES // len(ages)
            found.append((own.max(), kind, start))
    # A blurred fit can favour the wrong kind of cluster, so the best of each kind goes on.
    leaders: dict[tuple[float, ...], dict[str, float]] = {}
    for _, kind, start in sorted(found, key=lambda entry: -entry[0]):
        leaders.setdefault(kind, start)
    return list(leaders.values())


def _spread(draws: np.ndarray, step: float, most: int) -> np.ndarray:
    """The middles of equal parts of the range of ``draws``."""
    low, high = np.quantile(draws, [0.002, 0.998])
    count = int(np.clip(np.ceil((high - low) / step), 1, most))
    return low + (high - low) * (np.arange(count) + 0.5) / count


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
        vectors = [density.pack(rest | {"log_age": age}) for age in _spread(ages, 0.05, 60)]
        heights = np.array([-np.inf, *(density(vector)[0] for vector in vectors), -np.inf])
        tops = np.flatnonzero(heights[1:-1] > np.maximum(heights[:-2], heights[2:]))
        for top in sorted(tops, key=lambda k: -heights[k + 1])[:MOST_MODES]:
            try_start(vectors[top])
        # A nearby turn-off may need another metallicity too, and so show no top of its own.
        for age in np.clip(rest["log_age"] + [-ELSEWHERE, ELSEWHERE], ages.min(), ages.max()):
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
