"""Each star's posterior, by importance sampling from the boxes that can explain it.

The search descends the tree, keeping each box with a known probability that follows its share
of the posterior. No start is needed, and every mode gets its own weight. Distance and
extinction are linear in the magnitudes, so they are drawn from nearly their exact conditional.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtri, ndtri_exp
from scipy.stats import chi2, qmc

from emucal.stellar.field.setting import RESULTS, Measured, mean_extinction, parallax_of
from emucal.stellar.field.tree import FAN, Tree

# The first attempt keeps this many boxes a level and draws this many stars. Each next takes more.
BOXES, POINTS, GROWTH, ATTEMPTS = 256, 2048, 4, 4
EFFECTIVE_DRAWS = 300
# Boxes are chosen by this power of their posterior share, which is only approximate.
CAUTION = 0.85
# A star is beyond the models if its misfit would be this rare by chance.
NO_FIT = 1e-5
QUANTILES = np.array([0.5, 0.025, 0.975])
# Arrays of about this many model stars stay in the processor's cache.
BATCH = 16384


class Summary(NamedTuple):
    quantiles: np.ndarray  # (n, len(RESULTS), 3)
    draws: np.ndarray  # (n,) their effective number
    misfit: np.ndarray  # (n,) the median chi-square
    stage: np.ndarray  # (n,) the median, as a share of the isochrone's length


class Stars(NamedTuple):
    """Measured stars, with a normal approximation to distance before photometry is seen."""

    measured: Measured
    centre: np.ndarray  # (n, 1)
    precision: np.ndarray  # (n, 1)


class Chosen(NamedTuple):
    boxes: np.ndarray  # (n, m) among the finest
    log_chance: np.ndarray  # (n, m) of taking each
    noise: np.ndarray  # (n,) what dropping boxes adds to one over the effective number of draws


def summarise(tree: Tree, measured: Measured, seed: int) -> Summary:
    """Every star uses the same random numbers, so its result does not depend on the others."""
    count = len(measured.known)
    found = Summary(np.empty((count, len(RESULTS), 3)), *np.empty((3, count)))
    left, rng = np.arange(count), np.random.default_rng(seed)
    for effort in (GROWTH**attempt for attempt in range(ATTEMPTS)):
        luck = [-np.log(rng.random(len(level.log_prior))) for level in tree.levels]
        uniforms = qmc.Sobol(8, rng=rng).random(POINTS * effort).T.clip(1e-9, 1 - 1e-9)
        step = max(BATCH // (POINTS * effort), 1)
        for rows in (left[start : start + step] for start in range(0, len(left), step)):
            with np.errstate(all="ignore"):
                stars = _with_distances(tree, measured.take(rows))
                chosen = _choose_boxes(tree, stars, BOXES * effort, luck, uniforms[7])
                parts = _sample(tree, stars, chosen, uniforms)
            for whole, part in zip(found, parts, strict=True):
                whole[rows] = part
        fits = fitting(found.misfit, measured)[left]
        left = left[~(found.draws[left] >= EFFECTIVE_DRAWS) & (fits | (effort < GROWTH))]
        if not len(left):
            break
    return found


def fitting(misfit: np.ndarray, measured: Measured) -> np.ndarray:
    """Whether each star's median chi-square is one that the models could give."""
    return misfit < chi2.isf(NO_FIT, measured.known)


def _log_distance(tree: Tree, measured: Measured, modulus: np.ndarray) -> tuple[np.ndarray, ...]:
    """The log of prior times parallax likelihood at moduli (..., n, m), and that chi-square."""
    misfit = (
        (parallax_of(modulus) - measured.parallax[:, None]) / measured.parallax_sd[:, None]
    ) ** 2
    return tree.priors["distance_modulus"](modulus) - misfit / 2, misfit


def _with_distances(tree: Tree, measured: Measured) -> Stars:
    allowed = tree.priors["distance_modulus"].x[::16]
    near = measured.parallax[:, None] + measured.parallax_sd[:, None] * np.linspace(-6, 6, 49)
    moduli = (10 - 5 * np.log10(near.clip(min=1e-9))).clip(allowed[0], allowed[-1])
    moduli = np.sort(np.hstack([moduli, np.tile(allowed, (len(near), 1))]))
    middles, widths = (moduli[:, 1:] + moduli[:, :-1]) / 2, np.diff(moduli)
    weights = _shares(_log_distance(tree, measured, middles)[0] + np.log(widths))
    centre = (weights * middles).sum(axis=1, keepdims=True)
    variance = (weights * ((middles - centre) ** 2 + widths**2 / 12)).sum(axis=1, keepdims=True)
    return Stars(measured, centre, 1 / (1.4 * variance))


def _shares(log_weights: np.ndarray) -> np.ndarray:
    """Weights that sum to one in each row; equal ones where nothing is possible."""
    log_weights = np.fmax(log_weights, -1e30)
    weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def _products(
    tree: Tree, stars: Stars, mean: np.ndarray, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Half the log determinant, and the whitened products (3, 3, n, m) of residual and shifts.

    It is a Cholesky factorisation with the many small matrices along the last axes.
    """
    k, values = len(mean), stars.measured.values[..., None]
    lower = np.empty((k, k + 3, *mean.shape[1:]))
    lower[:, k] = values - tree.shifts[0, :, None, None] * stars.centre - mean
    lower[:, k + 1 :] = tree.shifts.T[..., None, None]
    start, determinant = 0, np.ones(mean.shape[1:])
    for j in range(k):
        column = lower[j, j:]
        column[:-3] = covariance[start : start + k - j]
        column[0] += stars.measured.variances[j, :, None]
        if j:
            column -= np.einsum("ji...,j...->i...", lower[:j, j:], lower[:j, j])
        root = np.sqrt(column[0])
        column *= 1 / root
        determinant *= root
        start += k - j
    return np.log(determinant), np.einsum("ji...,jl...->il...", lower[:, k:], lower[:, k:])


def _weigh(
    tree: Tree,
    stars: Stars,
    mean: np.ndarray,
    covariance: np.ndarray,
    uniform: np.ndarray | float,
    normal: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """Draw distance and extinction for model stars (n, m), from the given random numbers.

    Returns the log of posterior over proposal, the distance modulus, ``av`` and the chi-square.
    """
    half_log_det, ((rr, ra, rd), (_, aa, ad), (_, _, dd)) = _products(tree, stars, mean, covariance)
    total = aa + stars.precision
    if dust := tree.priors.get("av"):
        (place, slope, bend), ends = tree.dust_shape, dust.x[[0, -1]]
    else:
        place, slope, bend = 0.0, -1 / mean_extinction(stars.centre + ra / total), 0.0
        ends = np.array([0.0, np.inf])
    precision = np.maximum(dd - ad**2 / total, 0.01) + bend
    centre = (rd - ra * ad / total + slope + bend * place) / precision
    av, log_proposal = _truncated_normal(centre, precision, ends[0], ends[1], uniform)
    shift = (ra - ad * av) / total + normal / np.sqrt(total)
    modulus = stars.centre + shift
    misfit = rr + shift * (aa * shift + 2 * (ad * av - ra)) + av * (dd * av - 2 * rd)
    log_distance, parallax_misfit = _log_distance(tree, stars.measured, modulus)
    if dust:
        log_dust = dust(av)
    else:
        usual = mean_extinction(modulus)
        log_dust = -av / usual - np.log(usual)
    log_rest = half_log_det + log_proposal + np.log(total) / 2
    log_weight = log_distance + log_dust + (normal**2 - misfit) / 2 - log_rest
    return log_weight, modulus, av, misfit + parallax_misfit


def _truncated_normal(
    centre: np.ndarray, precision: np.ndarray, low: float, high: float, uniform: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Quantiles and their log density, exact also far out in a tail."""
    root = np.sqrt(precision)
    # Mirror so that the interval lies in the lower tail, where the logarithms hold.
    signed = np.where(centre < (low + high) / 2, -root, root)
    a, b = (low - centre) * signed, (high - centre) * signed
    log_top = log_ndtr(np.maximum(a, b))
    below = np.exp(log_ndtr(np.minimum(a, b)) - log_top) if high < np.inf else 0.0
    z = ndtri_exp(log_top + np.log(below + (1 - below) * uniform))
    return (centre + z / signed).clip(low, high), np.log(root / (1 - below)) - z**2 / 2 - log_top


def _choose_boxes(
    tree: Tree, stars: Stars, keep: int, luck: list[np.ndarray], uniforms: np.ndarray
) -> Chosen:
    """For each star, one box for each of ``uniforms``."""
    count = len(stars.centre)
    boxes = np.tile(np.arange(len(tree.levels[0].log_prior)), (count, 1))
    log_chance, noise = np.zeros(boxes.shape), np.zeros(count)
    spread = np.array([-1.5, 0.0, 1.5])[:, None, None]
    for level, own in zip(tree.levels, luck, strict=True):
        mean, covariance = (part.take(boxes, axis=1) for part in (level.mean, level.covariance))
        # The best of three distances: a parallax can make their density lopsided.
        fit = (
            np.fmax.reduce(_weigh(tree, stars, mean, covariance, 0.5, spread)[0])
            + level.log_prior[boxes]
        )
        share = np.fmax(CAUTION * fit - log_chance, -1e9)
        if level is tree.levels[-1]:
            break
        if keep < boxes.shape[1]:
            # Priority sampling: a box is kept with chance min(1, share / threshold).
            priority = share + own[boxes]
            order = np.argpartition(-priority, keep, axis=1)
            threshold = np.take_along_axis(priority, order[:, keep, None], axis=1)
            log_kept = np.minimum(share - threshold, 0).clip(min=-200)
            noise += (_shares(fit - log_chance) ** 2 * np.expm1(-log_kept)).sum(axis=1)
            log_chance = log_chance + log_kept
            boxes = np.take_along_axis(boxes, order[:, :keep], axis=1)
            log_chance = np.take_along_axis(log_chance, order[:, :keep], axis=1)
        boxes = (FAN * boxes[..., None] + np.arange(FAN)).reshape(count, -1)
        log_chance = np.repeat(log_chance, FAN, axis=1)
    shares = _shares(share)
    taken = _resample(shares, len(uniforms), uniforms[0])
    return Chosen(boxes.ravel()[taken], (log_chance + np.log(shares)).ravel()[taken], noise)


def _resample(shares: np.ndarray, count: int, offset: float) -> np.ndarray:
    """Flat indices (n, count) into ``shares`` (n, m), by systematic resampling of each row."""
    ends = shares.cumsum(axis=1)
    repeats = np.diff((ends / ends[:, -1:] * count + offset).astype(int), prepend=0)
    return np.repeat(np.arange(shares.size), repeats.ravel()).reshape(len(shares), count)


def _sample(tree: Tree, stars: Stars, chosen: Chosen, uniforms: np.ndarray) -> Summary:
    boxes, log_chance, noise = chosen
    size = tree.size.take(boxes, axis=1)
    places = (tree.low.take(boxes, axis=1) + size * uniforms[:3, None]).reshape(3, -1)
    models = tree.stars(places)
    mean, covariance = (
        part.reshape(-1, *boxes.shape)
        for part in (models.expected, tree.covariance(models, places))
    )
    fit, modulus, av, misfit = _weigh(
        tree, stars, mean, covariance, uniforms[3], ndtri(uniforms[4])
    )
    prior = models.density.reshape(boxes.shape) * size.prod(axis=0)
    shares = _shares(fit + np.log(prior) - log_chance)
    drawn = tree.parameters(places) | {"distance_modulus": modulus, "av": av}
    surface = np.reshape([models.log_teff, models.log_g], (2, *boxes.shape))
    log_teff, log_g = tree.surface.draw(surface, stars.measured, ndtri(uniforms[5:7, None]))
    drawn |= {"mass": models.log_mass, "teff": log_teff, "log_g": log_g}
    columns = [
        *(drawn[name] for name in RESULTS),
        np.where(fit > -np.inf, misfit, np.inf),
        places[2],
    ]
    taken = _resample(shares, 2 * POINTS, 0.5)
    ordered = np.sort(np.array([column.ravel()[taken] for column in columns], dtype="f4"))
    found = ordered[..., (QUANTILES * 2 * POINTS).astype(int)].swapaxes(0, 1).astype(float)
    logged = np.isin(RESULTS, ("mass", "teff"))[:, None]
    quantiles = np.where(logged, 10 ** found[:, :-2], found[:, :-2])
    stage = found[:, -1, 0] / (tree.shape[2] - 1)
    return Summary(quantiles, 1 / (noise + (shares**2).sum(axis=1)), found[:, -2, 0], stage)
