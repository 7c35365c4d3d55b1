"""Fill in missing outputs from the runs that have them, and say how well."""

from collections.abc import Callable

import numpy as np

from emucal.emulators.basis import MAX_COMPONENTS, column_scales, principal, standardise
from emucal.emulators.plan import Form, Values
from emucal.errors import InputError
from emucal.tables.data import Outputs

# A column seen in few runs borrows this many runs' worth of variance from the other columns.
BORROWED = 2


def fill_missing(
    u: np.ndarray,
    y: np.ndarray,
    outputs: Outputs,
    fit: Callable[[np.ndarray, np.ndarray], tuple[Form, Values]],
) -> tuple[np.ndarray, np.ndarray]:
    """``y`` with each NaN replaced by a GP's conditional mean, and the sd of those entries.

    ``fit(u, weights)`` gives the GP. It sees the largest complete block of the table.
    """
    seen, filled, doubt = ~np.isnan(y), y.copy(), np.zeros_like(y)
    if seen.all():
        return filled, doubt
    if not seen.any(axis=0).all():
        raise InputError(f"no run has a value of {outputs.name[np.argmin(seen.any(axis=0))]}")
    scales = column_scales(y, outputs)
    centre = np.nanmean(y, axis=0)
    standard = standardise(y - centre, scales)
    patterns, pattern_of = np.unique(seen.T, axis=0, return_inverse=True)
    # Runs count for more than columns: they are what tells length scales apart.
    blocks = [(rows, seen[rows].all(axis=0) & (scales > 0)) for rows in patterns]
    rows, columns = max(blocks, key=lambda block: block[0].sum() ** 3 * block[1].sum())
    block = standard[np.ix_(rows, columns)]
    if len(block) < 3 or not block.size:
        raise InputError("too many outputs are missing: no three runs share a varying one")
    form, values = fit(u[rows], principal(block - block.mean(axis=0), MAX_COMPONENTS)[0])
    form = form.but(mean="constant")
    squares = np.zeros(y.shape[1])
    for index, rows in enumerate(patterns):
        columns = np.flatnonzero(pattern_of == index)
        gp = form.condition(values, u[rows], standard[np.ix_(rows, columns)])
        errors, variances = gp.leave_one_out()
        squares[columns] = (errors**2 / variances[:, None]).sum(axis=0)
        if not rows.all():
            points = form.points(values, u[~rows])
            found, holes = gp.project(points), np.ix_(~rows, columns)
            filled[holes] = centre[columns] + found.mean * scales[columns]
            doubt[holes] = np.sqrt(found.variance + points.nugget)[:, None]
    counts = seen.sum(axis=0) - 1
    variance = (squares + BORROWED * squares.sum() / counts.sum()) / (counts + BORROWED)
    return filled, doubt * np.sqrt(variance) * scales
