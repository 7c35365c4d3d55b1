"""Sum each star's mass and mass ratio out, over the few cells that lie near it.

In a cell, a star is normal with covariance ``diag(noise + scatter) + depth g g' + d d' + e e'``:
``g`` moves all magnitudes together, and ``d`` and ``e`` are the cell's sides. Woodbury's identity
inverts it at a cost linear in the number of bands.
"""

import math
from typing import NamedTuple

import numpy as np

from emucal.stellar.cluster.cells import ACROSS, ALONG, CENTRE, RATIOS, compiled

# Cells more than this many sds from a star are skipped: they hold 1e-6 of the peak density.
REACH = 5.3
# Cells with less than this share of a star's probability add nothing to the gradient.
NEGLIGIBLE = 1e-7
# A star's probability of being a member, and that times its expectation of each of the others.
MEMBER, BINARY, PLACE, PLACE_SQUARED = range(4)


class Stars(NamedTuple):
    values: np.ndarray  # (n, k)
    noise: np.ndarray  # (n, k) variances
    depth: np.ndarray  # (n,) variance along g
    log_odds: np.ndarray  # (n,) the prior odds of membership, over the field's density


class Sheet(NamedTuple):
    cells: np.ndarray  # (s, Q, k, 3)
    weights: np.ndarray  # (s, Q); the gradient is in their logarithms
    scatter: np.ndarray  # (s, k) variances
    depth: np.ndarray  # (s,) variance along g


def sum_out(
    stars: Stars, seen: np.ndarray, sheet: Sheet, grey: np.ndarray
) -> tuple[float, Stars, Sheet, np.ndarray]:
    """The log of the stars' density over the field's, its gradients, and moments (n, 4).

    A star's place is counted in points along the isochrone.
    """
    by_stars = Stars(*(np.zeros(array.shape) for array in stars))
    by_sheet = Sheet(*(np.zeros(array.shape) for array in sheet))
    moments = np.zeros((len(seen), 4))
    # A tuple's length is known when compiling, which unrolls the loops over columns.
    fixed, boxes = tuple(grey.tolist()), _boxes(sheet.cells)
    total = _sum_out(*stars, *sheet, *by_stars[:3], *by_sheet, seen, fixed, boxes, moments)
    return total, by_stars._replace(log_odds=moments[:, MEMBER]), by_sheet, moments


@compiled
def _boxes(cells: np.ndarray) -> np.ndarray:
    """(k, 2, s): the range in each column that a segment's cells reach."""
    segments, strips, columns, _ = cells.shape
    boxes = np.empty((columns, 2, segments))
    for j in range(segments):
        for k in range(columns):
            low, high, side = 1e30, -1e30, 0.0
            for q in range(strips):
                low, high = min(low, cells[j, q, k, CENTRE]), max(high, cells[j, q, k, CENTRE])
                side = max(side, cells[j, q, k, ALONG] ** 2 + cells[j, q, k, ACROSS] ** 2)
            boxes[k, 0, j] = low - REACH * math.sqrt(side)
            boxes[k, 1, j] = high + REACH * math.sqrt(side)
    return boxes


@compiled
def _sum_out(
    values: np.ndarray,
    noise: np.ndarray,
    star_depth: np.ndarray,
    log_odds: np.ndarray,
    cells: np.ndarray,
    weights: np.ndarray,
    scatter: np.ndarray,
    depth: np.ndarray,
    by_values: np.ndarray,
    by_noise: np.ndarray,
    by_star_depth: np.ndarray,
    by_cells: np.ndarray,
    by_weights: np.ndarray,
    by_scatter: np.ndarray,
    by_depth: np.ndarray,
    seen: np.ndarray,
    response: tuple[float, ...],
    boxes: np.ndarray,
    moments: np.ndarray,
) -> float:
    segments, strips, columns, grey = len(cells), len(RATIOS), len(response), np.array(response)
    near, kept = np.empty((segments * strips, 2), np.uint64), np.empty((segments * strips, 11))
    precision, far, total = np.empty((segments, columns)), np.empty(segments), 0.0
    spread = np.empty((columns, segments))
    for k in range(columns):
        for j in range(segments):
            spread[k, j] = scatter[j, k] + depth[j] * grey[k] ** 2
    for i in range(len(values)):
        far[:] = 0.0
        for k in range(columns):
            if seen[i, k]:
                y, own = values[i, k], noise[i, k] + star_depth[i] * grey[k] ** 2
                for j in range(segments):
                    gap = max(boxes[k, 0, j] - y, y - boxes[k, 1, j], 0.0)
                    far[j] = max(far[j], gap * gap - REACH**2 * (own + spread[k, j]))
        count, density = 0, 0.0
        for j in range(segments):
            if far[j] > 0:
                continue
            gg, volume = 0.0, 1.0
            for k in range(columns):
                precision[j, k] = 1 / (noise[i, k] + scatter[j, k]) if seen[i, k] else 0.0
                volume *= precision[j, k] / (2 * np.pi) if seen[i, k] else 1.0
                gg += precision[j, k] * grey[k] ** 2
            v = star_depth[i] + depth[j]
            h, volume = v / (1 + v * gg), volume / (1 + v * gg)
            for q in range(strips):
                # Products of the residual r, d, e and g, under the diagonal precision.
                rr = rd = re = rg = dd = de = dg = ee = eg = 0.0
                for k in range(columns):
                    r, g = values[i, k] - cells[j, q, k, CENTRE], grey[k]
                    d, e, w = cells[j, q, k, ALONG], cells[j, q, k, ACROSS], precision[j, k]
                    rr, rd, re, rg = rr + w * r * r, rd + w * r * d, re + w * r * e, rg + w * r * g
                    dd, de, dg = dd + w * d * d, de + w * d * e, dg + w * d * g
                    ee, eg = ee + w * e * e, eg + w * e * g
                rr, rd, re = rr - h * rg * rg, rd - h * rg * dg, re - h * rg * eg
                dd, de, ee = 1 + dd - h * dg * dg, de - h * dg * eg, 1 + ee - h * eg * eg
                over = 1 / (dd * ee - de * de)
                t, s = (ee * rd - de * re) * over, (dd * re - de * rd) * over
                distance = rr - t * rd - s * re
                if distance < REACH**2:
                    own = weights[j, q] * math.exp(-distance / 2) * math.sqrt(volume * over)
                    near[count, 0], near[count, 1] = j, q
                    found = (own, t, s, ee * over, -de * over, dd * over, h, rg, dg, eg, gg)
                    for place in range(11):
                        kept[count, place] = found[place]
                    count, density = count + 1, density + own
        if density < 1e-250:
            continue
        odds = log_odds[i] + math.log(density)
        gain = max(odds, 0.0) + math.log1p(math.exp(-abs(odds)))
        total, member = total + gain, math.exp(odds - gain)
        moments[i, MEMBER] = member
        for c in range(count):
            share = member * kept[c, 0] / density
            if share < NEGLIGIBLE:
                continue
            a, b = near[c, 0], near[c, 1]
            t, s, dd, de, ee = kept[c, 1], kept[c, 2], kept[c, 3], kept[c, 4], kept[c, 5]
            h, rg, dg, eg, gg = kept[c, 6], kept[c, 7], kept[c, 8], kept[c, 9], kept[c, 10]
            for k in range(columns):
                w, g = precision[a, k], grey[k]
                d = w * (cells[a, b, k, ALONG] - h * g * dg)
                e = w * (cells[a, b, k, ACROSS] - h * g * eg)
                # The whole inverse covariance, times the residual and times each side.
                pull = w * (values[i, k] - cells[a, b, k, CENTRE] - h * g * rg) - t * d - s * e
                along, across = dd * d + de * e, de * d + ee * e
                by_values[i, k] -= share * pull
                by_cells[a, b, k, CENTRE] += share * pull
                by_cells[a, b, k, ALONG] += share * (pull * t - along)
                by_cells[a, b, k, ACROSS] += share * (pull * s - across)
                slope = share * (pull**2 - w + h * (w * g) ** 2 + d * along + e * across) / 2
                by_noise[i, k] += slope
                by_scatter[a, k] += slope
            left, pull = 1 - h * gg, rg - t * dg - s * eg
            sides = dd * dg * dg + 2 * de * dg * eg + ee * eg * eg
            slope = share * left * (left * (pull**2 + sides) - gg) / 2
            by_star_depth[i] += slope
            by_depth[a] += slope
            by_weights[a, b] += share
            middle = a + (1 + t) / 2
            moments[i, BINARY] += share * (b > 0)
            moments[i, PLACE] += share * middle
            moments[i, PLACE_SQUARED] += share * (middle**2 + dd / 4)
    return total
