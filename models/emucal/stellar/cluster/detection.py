"""The sample's faint limit.

A star of measured magnitude ``y`` is detected with probability ``Phi((faint_limit - y) / width)``.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import log_ndtr

from emucal.stellar.cluster.cells import ACROSS, ALONG, CENTRE, detected
from emucal.stellar.cluster.depth import modulus_variance
from emucal.stellar.cluster.mixture import Sheet
from emucal.stellar.cluster.observed import Observed
from emucal.stellar.cluster.parameters import Gradient, Parameters
from emucal.stellar.distance import POGSON

# The sharpest faint limit, in magnitudes.
LEAST_WIDTH = 0.1


class Detection:
    def __init__(self, observed: Observed) -> None:
        self._column, self._brightness = observed.reference, observed.brightness
        # The typical star's noise blurs the faint limit: its stated part, and each scatter's share.
        seen = observed.seen[:, observed.reference]
        self._stated = np.median(observed.variance[seen, observed.reference])
        levels = observed.level[seen, observed.reference]
        self._levels = np.bincount(levels, minlength=len(observed.levels)) / len(levels)

    def __call__(
        self, at: Parameters, sheet: Sheet
    ) -> tuple[np.ndarray, Callable[[np.ndarray, Sheet, Gradient], None]]:
        """(n,): the log of each star's chance of detection, over the sheet's detected weight.

        Its ``backward`` adds to the gradient in the sheet, as well as to that in the parameters.
        """
        column, width = self._column, np.hypot(at.faint_width, LEAST_WIDTH)
        margin = (at.faint_limit - self._brightness) / width
        log_seen = log_ndtr(margin)
        deep = modulus_variance(at.distance_modulus, at.depth)
        shared = width**2 + deep + self._stated + self._levels @ at.scatter**2
        blur = sheet.scatter[:, column] + sheet.depth + shared
        share, slopes = detected(sheet.cells, column, at.faint_limit, blur)
        total = np.vdot(sheet.weights, share) + 1e-30

        def backward(by: np.ndarray, by_sheet: Sheet, gradient: Gradient) -> None:
            by_share = -by.sum() / total * sheet.weights
            by_limit, by_variance = by_share * slopes
            by_blur = by_variance.sum(axis=1)
            by_sheet.weights[:] += by_share * share
            by_sheet.scatter[:, column] += by_blur
            by_sheet.depth[:] += by_blur
            cells, by_cells = sheet.cells[:, :, column], by_sheet.cells[:, :, column]
            by_cells[..., CENTRE] -= by_limit
            for side in (ALONG, ACROSS):
                by_cells[..., side] += 2 * by_variance * cells[..., side]

            by_shared = by_blur.sum()
            by_margin = by * np.exp(-(margin**2) / 2 - log_seen) / np.sqrt(2 * np.pi)
            by_width = 2 * width * by_shared - by_margin @ margin / width
            gradient["faint_limit"] = by_margin.sum() / width + by_limit.sum()
            gradient["faint_width"] = by_width * at.faint_width / width
            gradient["scatter"] += 2 * by_shared * self._levels * at.scatter
            gradient["depth"] += 2 * by_shared * at.depth * modulus_variance(at.distance_modulus, 1)
            gradient["distance_modulus"] -= by_shared * deep / POGSON

        return log_seen - np.log(total), backward
