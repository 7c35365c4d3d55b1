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
    skip = 1 if len(table) == n + 1 and _counts(table.values[0, -n:]) else 0
    if len(columns) == n + 1 and len(table) - skip == n:
        labels, bad = table.lenient(columns[0])
        if bad[skip:].all() or (np.diff(labels[skip:]) == 1).all():
            columns = columns[1:]
    if (len(table) - skip, len(columns)) != (n, n):
        raise InputError(
            f"{table.where}: expected a {n} x {n} matrix, one row and column for each observed "
            f"value, got {len(table)} x {len(columns)}"
        )
    matrix = table.matrix(columns, complete=True)[skip:]
    variance = np.diag(matrix)
    if (variance <= 0).any():
        k = int(np.argmax(variance <= 0))
        place = table.place(k + skip, columns[k])
        raise InputError(f"{place}: a variance must be positive, got {variance[k]:g}")
    scale = np.sqrt(variance)
    correlation = matrix / scale / scale[:, None]
    if (uneven := np.abs(correlation - correlation.T) > 1e-6).any():
        i, j = np.argwhere(uneven)[0]
        raise InputError(
            f"{table.place(i + skip, columns[j])}: the covariance is not symmetric: "
            f"{matrix[i, j]:.10g} here, {matrix[j, i]:.10g} across the diagonal"
        )
    try:
        np.linalg.cholesky((correlation + correlation.T) / 2)
    except np.linalg.LinAlgError as error:
        raise InputError(f"{table.where}: the covariance is not positive definite") from error
    return (matrix + matrix.T) / 2


def _counts(row: np.ndarray) -> bool:
    """Whether a row is a header of 0, 1, 2, ..., as pandas writes by default, or 1, 2, 3, ..."""
    return row[0] in (0, 1) and bool((np.diff(row) == 1).all())
