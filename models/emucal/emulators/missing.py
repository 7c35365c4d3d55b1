"""Fill in missing outputs from the runs that have them, and say how well."""

from collections.abc import Callable

import numpy as np
from scipy.spatial.distance import cdist

from emucal.emulators.basis import MAX_COMPONENTS, principal
from emucal.emulators.form import Form, Training, Values
from emucal.emulators.latent import column_scales, standardise
from emucal.emulators.process import Process
from emucal.errors import InputError
from emucal.gp.exact import JITTER
from emucal.tables.data import Outputs

# A column seen in few runs borrows this many runs' worth of variance from the other columns.
BORROWED = 2


def fill_missing(
    u: np.ndarray,
    y: np.ndarray,
    outputs: Outputs,
    fit: Callable[[Training], tuple[Form, Values]],
) -> tuple[np.ndarray, np.ndarray]:
    """``y`` with each NaN replaced by a GP's conditional mean, and the sd of those entries.

    ``fit`` gives the GP. It sees the largest complete block of the table.
    """
    seen, filled, sd = ~np.isnan(y), y.copy(), np.zeros_like(y)
    if seen.all():
        return filled, sd
    if not seen.any(axis=0).all():
        raise InputError(f"no run has a value of {outputs.name[np.argmin(seen.any(axis=0))]}")
    scales = column_scales(y, outputs)
    centre = np.nanmean(y, axis=0)
    standard = standardise(y - centre, scales)
    patterns, pattern_of = np.unique(seen.T, axis=0, return_inverse=True)
    # Runs count for more than columns: they are what tells length scales apart.
    blocks = [(rows, seen[rows].all(axis=0) & (scales > 0)) for rows in patterns]
    rows, complete = max(blocks, key=lambda block: block[0].sum() ** 3 * block[1].sum())
    block = standard[np.ix_(rows, complete)]
    if len(block) < 3 or not block.size:
        raise InputError("too many outputs are missing: no three runs share a varying one")
    form, values = fit(Training(u[rows], principal(block - block.mean(axis=0), MAX_COMPONENTS)[0]))
    form = form.but(mean="constant")
    squares, beyond = np.zeros((2, y.shape[1]))
    for index, rows in enumerate(patterns):
        columns = np.flatnonzero(pattern_of == index)
        gp = Process(form, values, Training(u[rows], standard[np.ix_(rows, columns)]))
        errors, variances = gp.leave_one_out()
        squares[columns] = (errors**2 / variances[:, None]).sum(axis=0)
        if not rows.all():
            (mean, variances), holes = gp.predict(u[~rows]), np.ix_(~rows, columns)
            filled[holes] = centre[columns] + mean * scales[columns]
            sd[holes] = np.sqrt(variances)[:, None]
            beyond[columns] = _block_variance(form, values, u, standard[:, columns], rows)
    counts = seen.sum(axis=0) - 1
    variance = (squares + BORROWED * squares.sum() / counts.sum()) / (counts + BORROWED)
    return filled, sd * np.sqrt(np.maximum(variance, beyond)) * scales


def _block_variance(
    form: Form, values: Values, u: np.ndarray, y: np.ndarray, seen: np.ndarray
) -> np.ndarray:
    """Each column's GP variance, as judged by predicting the runs nearest the hole from the rest.

    Holes tend to fill a region, and single left-out runs say little about extrapolating into it.
    """
    count = min((~seen).sum(), seen.sum() // 3)
    if not count:
        return np.zeros(y.shape[1])
    order = np.flatnonzero(seen)[np.argsort(cdist(u[seen], u[~seen]).mean(axis=1))]
    near, far = order[:count], order[count:]
    mean, variances = Process(form, values, Training(u[far], y[far])).predict(u[near])
    return ((y[near] - mean) ** 2 / (variances[:, None] + JITTER)).mean(axis=0)
