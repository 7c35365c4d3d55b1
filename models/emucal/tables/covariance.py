"""Read the full covariance of the observations' noise."""

import numpy as np

from emucal.errors import InputError
from emucal.tables.arrays import array_table, as_array
from emucal.tables.sources import Source, has_names, read_table


def read_covariance(source: Source, n: int) -> np.ndarray:
    """An (n, n) symmetric, positive definite matrix, in the order of the observations' entries.

    Parameters
    ----------
    source : path, DataFrame or array
        A file may have a header row and a first column of labels; they are not used.
    """
    if has_names(source):
        table = read_table(source, header_optional=True)
    else:
        array = np.atleast_2d(as_array(source, "the covariance"))
        table = array_table(array, [str(k) for k in range(array.shape[1])], "the covariance")
    columns = [column for column in table.columns if column not in table.index]
    # A header of 0, 1, 2, ..., as pandas writes by default, looks like a row of the matrix.
    counts = len(table) == n + 1 and any(
        np.array_equal(table.values[0, -n:], np.arange(n) + first) for first in (0, 1)
    )
    if len(columns) == n + 1 and len(table) - counts == n:
        labels, bad = (part[int(counts) :] for part in table.lenient(columns[0]))
        if bad.all() or (np.diff(labels) == 1).all():
            columns = columns[1:]
    if (len(table) - counts, len(columns)) != (n, n):
        raise InputError(
            f"{table.where}: expected a {n} x {n} matrix, one row and column for each observed "
            f"value, got {len(table)} x {len(columns)}"
        )
    matrix = table.matrix(columns, complete=True)[int(counts) :]
    variance = np.diag(matrix)
    for k in np.flatnonzero(variance <= 0)[:1]:
        place = table.place(k + counts, columns[k])
        raise InputError(f"{place}: a variance must be positive, got {variance[k]:g}")
    scale = np.sqrt(variance)
    correlation = matrix / scale / scale[:, None]
    for i, j in np.argwhere(np.abs(correlation - correlation.T) > 1e-6)[:1]:
        raise InputError(
            f"{table.place(i + counts, columns[j])}: the covariance is not symmetric: "
            f"{matrix[i, j]:.10g} here, {matrix[j, i]:.10g} across the diagonal"
        )
    try:
        np.linalg.cholesky((correlation + correlation.T) / 2)
    except np.linalg.LinAlgError as error:
        raise InputError(f"{table.where}: the covariance is not positive definite") from error
    return (matrix + matrix.T) / 2
