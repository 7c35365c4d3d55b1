"""Find the posterior's modes without a starting guess."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from emucal.calibration.likelihood import MEDIAN
from emucal.folds import some_rows
from emucal.sampling.density import Density
from emucal.sampling.laplace import LogDensity, covariance_root, find_mode
from emucal.stellar.cluster.discrepancy import FIRST_DWARF
from emucal.stellar.cluster.lattice import FIRST_SHAPE, LOG_WEIGHT
from emucal.stellar.cluster.likelihood import Likelihood
from emucal.stellar.priors import DWARF_SCATTER, PARAMETERS

# The scan: how many ages and stars, and how far it blurs colours and magnitudes.
AGES, STARS, COLOUR_BLUR, GREY_BLUR = 15, 80, 0.08, 0.3
CLIMBS, MOST_MODES = 6, 4
# A mode this far below the best in log density is dropped: after a short climb, and at the end.
HOPELESS, NEGLIGIBLE = 25.0, 8.0
# A guess at each unconstrained variable's posterior sd. Any other's is one.
SCALES = dict.fromkeys(PARAMETERS, 0.1) | {"discrepancy": 0.06, "parallax_offset": 0.03}


class Peak(NamedTuple):
    vector: np.ndarray
    root: np.ndarray  # of the covariance of the normal approximation
    log_evidence: float


def scan(likelihood: Likelihood, prior: Mapping[str, np.ndarray]) -> list[dict[str, float]]:
    """For each of many ages, the distance and extinction that suit a blurred isochrone best.

    ``prior`` holds draws of ``PARAMETERS``. The best of the starts come first.
    """
    sample, lattice = likelihood.sample, likelihood.source(MEDIAN).lattice
    rows = np.argsort(sample.brightness)[some_rows(len(sample), STARS)]
    seen, grey = sample.seen[rows], sample.grey
    feh, ages = float(np.median(prior["feh"])), _spread(prior["log_age"], 0.1, AGES)
    moduli, avs = _spread(prior["distance_modulus"], GREY_BLUR, 80), _spread(prior["av"], 0.3, 16)
    # Depth stands in for the blur here, so that parallaxes need not be hit exactly.
    depths = 10 ** (1 + moduli[:, None] / 5) * GREY_BLUR / 2
    log_parallax = likelihood.distances(moduli[:, None], depths, 0.0, 1.0)[0][:, rows]
    precision = seen / (sample.variance[rows] + COLOUR_BLUR**2 + (GREY_BLUR * grey) ** 2 / 9)
    gg = (precision @ grey**2)[:, None]
    blur = 1 / (1 + GREY_BLUR**2 * gg)
    log_volume = np.log(np.where(seen, precision / (2 * np.pi), 1)).sum(axis=1) + np.log(blur[:, 0])
    log_odds = log_parallax + log_volume / 2 - sample.log_field[rows]
    log_odds += np.log(sample.membership[rows] + 1e-9)
    reddening, bands, found = likelihood.matrix @ likelihood.extinction, len(likelihood.bands), []
    for age, table in zip(ages, lattice.exact(np.full(len(ages), feh), ages), strict=True):
        points = likelihood.matrix @ table[:bands]
        points = (points[:, 1:] + points[:, :-1]).T / 2
        weights, scores = np.exp(table[bands + LOG_WEIGHT, :-1]), np.empty((len(avs), len(moduli)))
        # The models' cool dwarfs may be far off, so they are blurred further.
        faults = table[bands + FIRST_SHAPE + FIRST_DWARF :, :-1].sum(axis=0)
        loose = 1 + faults * (DWARF_SCATTER / COLOUR_BLUR) ** 2
        thinned = weights * loose ** (-seen.sum(axis=1)[:, None] / 2)
        for k, av in enumerate(avs):
            gaps = sample.values[rows, None] - points - av * reddening
            # The modulus that would put each star on each point, and the misfit that it leaves.
            rg = (gaps @ (precision * grey)[..., None])[..., 0]
            best = rg / (gg + 1e-9)
            misfit = (gaps**2 @ precision[..., None])[..., 0] - rg * best
            star, point = np.nonzero(misfit < 25 * loose)
            distance = (best[star, point, None] - moduli) ** 2 * (gg * blur)[star]
            distance = (distance + misfit[star, point, None]) / loose[point, None]
            each = thinned[star, point, None] * np.exp(-np.minimum(distance, 150) / 2)
            density = (np.arange(len(rows))[:, None] == star) @ each
            apparent = (points + av * reddening)[:, sample.reference, None] + moduli
            total = weights @ ndtr((sample.faint_end - apparent) / GREY_BLUR) + 1e-12
            odds = np.log(density / total + 1e-200).T + log_odds
            scores[k] = np.logaddexp(odds + 1, 0).sum(axis=1) - np.log1p(av**2)
        k, m = np.unravel_index(scores.argmax(), scores.shape)
        found.append(
            (scores.max(), dict(zip(PARAMETERS, (age, feh, moduli[m], avs[k]), strict=True)))
        )
    return [start for _, start in sorted(found, key=lambda pair: -pair[0])]


def _spread(draws: np.ndarray, step: float, most: int) -> np.ndarray:
    """The middles of equal parts of the range of ``draws``."""
    low, high = np.quantile(draws, [0.002, 0.998])
    count = int(np.clip(np.ceil((high - low) / step), 1, most))
    return low + (high - low) * (np.arange(count) + 0.5) / count


def find_peaks(
    density: Density,
    typical: Mapping[str, np.ndarray],
    starts: list[dict[str, float]],
    advance: Callable[[], None],
) -> list[Peak]:
    """Climb from the best ``starts``, the other variables being ``typical``. Best peak first."""
    scales = density.pack({k: np.full(np.shape(v), SCALES.get(k, 1.0)) for k, v in typical.items()})
    # With a wide scatter, distant stars still pull on the isochrone.
    wide = {"scatter": np.full(np.shape(typical.get("scatter")), np.log(COLOUR_BLUR / 2))}
    wide |= {"dwarf_scatter": np.log(COLOUR_BLUR)}
    vectors = [density.pack({**typical, **wide, **start}) for start in starts[:CLIMBS]]
    root, climbed = _root(density, vectors[0], np.diag(scales)), []
    for vector in vectors:
        climbed.append(_climb(density, vector, root, 25))
        advance()
    climbed.sort(key=lambda pair: -pair[1])
    peaks: list[Peak] = []
    for vector, height in climbed[:MOST_MODES]:
        if height < climbed[0][1] - HOPELESS or _known(vector, peaks):
            continue
        root = _root(density, vector, peaks[0].root if peaks else np.diag(scales))
        vector, height = _climb(density, vector, root, 60)
        if not _known(vector, peaks):
            root = _root(density, vector, root)
            peaks.append(Peak(vector, root, height + np.linalg.slogdet(root)[1]))
        advance()
    peaks.sort(key=lambda peak: -peak.log_evidence)
    return [peak for peak in peaks if peak.log_evidence >= peaks[0].log_evidence - NEGLIGIBLE]


def _known(vector: np.ndarray, peaks: list[Peak]) -> bool:
    return any(np.linalg.norm(np.linalg.solve(p.root, vector - p.vector)) < 2 for p in peaks)


def _whitened(density: LogDensity, centre: np.ndarray, root: np.ndarray) -> LogDensity:
    def inner(white: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = density(centre + root @ white)
        return value, gradient @ root

    return inner


def _climb(
    density: LogDensity, start: np.ndarray, root: np.ndarray, steps: int
) -> tuple[np.ndarray, float]:
    mode = find_mode(_whitened(density, start, root), [np.zeros(len(start))], steps=steps)
    return start + root @ mode.vector, mode.log_density


def _root(density: LogDensity, centre: np.ndarray, guess: np.ndarray) -> np.ndarray:
    return guess @ covariance_root(_whitened(density, centre, guess), np.zeros(len(centre)))
