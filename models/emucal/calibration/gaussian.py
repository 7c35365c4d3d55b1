"""A batch of multivariate normals whose covariances are kept in their cheapest form."""

from dataclasses import dataclass

import numpy as np

from emucal.emulators.interface import root_of
from emucal.sampling import CHUNK


@dataclass(frozen=True, eq=False)
class Gaussians:
    """``B`` normals over ``U`` sites. A leading axis of length one is shared by the batch.

    The covariance is ``diag(diagonal) + matrix``, or ``diag(diagonal) + F F'`` with
    ``F = factor * scale``.
    """

    mean: np.ndarray  # (B, U)
    diagonal: np.ndarray  # (B, U)
    matrix: np.ndarray | None = None  # (B, U, U)
    factor: np.ndarray | None = None  # (B, U, R)
    scale: np.ndarray | None = None  # (B, R)

    def dense(self) -> np.ndarray:
        """The covariances (B, U, U)."""
        size = self.mean.shape[1]
        total = np.zeros((len(self.mean), size, size))
        if self.matrix is not None:
            total += self.matrix
        if self.factor is not None:
            total += self.scaled @ self.scaled.mT
        total[:, range(size), range(size)] += self.diagonal
        return total

    @property
    def scaled(self) -> np.ndarray:
        assert self.factor is not None
        return self.factor if self.scale is None else self.factor * self.scale[:, None, :]

    def _capacitance(self) -> tuple[np.ndarray, np.ndarray]:
        """Woodbury's ``I + F' D^-1 F``, and the factor over the diagonal."""
        assert self.factor is not None
        weighted = self.factor / self.diagonal[:, :, None]
        inner = weighted.mT @ self.factor
        if self.scale is not None:
            inner = inner * self.scale[:, :, None] * self.scale[:, None, :]
        return inner + np.eye(inner.shape[-1]), weighted

    def terms(self, value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log determinants (B,), and the squared Mahalanobis distances of ``value``."""
        residual = value - self.mean
        if self.matrix is not None:
            return _cholesky_terms(self.dense(), residual)
        log_det = np.log(self.diagonal).sum(axis=1)
        distance = (residual**2 / self.diagonal).sum(axis=1)
        if self.factor is None:
            return log_det, distance
        weighted = self.factor / self.diagonal[:, :, None]
        along = residual @ weighted[0] if len(weighted) == 1 else np.vecmat(residual, weighted)
        # With the scale S, I + S G S is S (G + S^-2) S, and the batch may share G.
        variance = np.ones((1, 1)) if self.scale is None else np.maximum(self.scale**2, 1e-200)
        more, less = _cholesky_terms(weighted.mT @ self.factor, along, 1 / variance)
        return log_det + more + np.log(variance).sum(axis=1), np.maximum(distance - less, 0.0)

    def solve(self, right: np.ndarray) -> np.ndarray:
        """The inverse covariances times ``right`` (B, U, k)."""
        if self.matrix is not None:
            return np.linalg.solve(self.dense(), right)
        plain = right / self.diagonal[:, :, None]
        if self.factor is None:
            return plain
        inner = np.linalg.solve(self._capacitance()[0], self.scaled.mT @ plain)
        return plain - self.scaled @ inner / self.diagonal[:, :, None]

    def inverse(self, value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse covariances times the residuals (B, U) of ``value``, and their diagonals."""
        residual = value - self.mean
        if self.matrix is not None:
            precision = np.linalg.inv(self.dense())
            return np.matvec(precision, residual), np.einsum("bii->bi", precision)
        if self.factor is None:
            return residual / self.diagonal, np.broadcast_to(1 / self.diagonal, residual.shape)
        inner, weighted = self._capacitance()
        mixing = np.linalg.inv(inner)
        if self.scale is not None:
            mixing = mixing * self.scale[:, :, None] * self.scale[:, None, :]
        if len(weighted) == 1 and weighted[0].size * len(mixing.T) <= CHUNK:
            # A factor that the batch shares turns the work into two large products.
            own = weighted[0]
            pairs = (own[:, :, None] * own[:, None, :]).reshape(len(own), -1)
            less, lost = (
                np.matvec(mixing, residual @ own) @ own.T,
                mixing.reshape(len(mixing), -1) @ pairs.T,
            )
        else:
            gain = weighted @ mixing
            less, lost = np.matvec(gain, np.vecmat(residual, weighted)), np.vecdot(gain, weighted)
        return residual / self.diagonal - less, np.maximum(
            1 / self.diagonal - lost, 1e-12 / self.diagonal
        )

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """One draw (B, U) from each."""
        drawn = self.mean + np.sqrt(self.diagonal) * rng.standard_normal(self.mean.shape)
        if self.matrix is None and self.factor is None:
            return drawn
        root = self.factor if self.matrix is None else _root(self.matrix)
        assert root is not None
        normals = rng.standard_normal((len(drawn), root.shape[-1]))
        normals *= 1.0 if self.scale is None else self.scale
        return drawn + (normals @ root[0].T if len(root) == 1 else np.matvec(root, normals))


def _root(matrix: np.ndarray) -> np.ndarray:
    """Cholesky's root is ten times quicker, but needs a little added to the diagonal."""
    try:
        return np.linalg.cholesky(matrix * (1 + 1e-9 * np.eye(matrix.shape[-1])))
    except np.linalg.LinAlgError:
        return root_of(matrix)


def _cholesky_terms(
    matrix: np.ndarray, vector: np.ndarray, diagonal: np.ndarray | float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    # NumPy has no batched triangular solve, but a bordered matrix's factor ends in its result.
    size = vector.shape[1]
    bordered = np.empty((len(vector), size + 1, size + 1))
    bordered[:, :size, :size] = matrix
    np.einsum("bii->bi", bordered)[:, :size] += diagonal
    bordered[:, size, :size] = bordered[:, :size, size] = vector
    bordered[:, size, size] = 1e300
    try:
        lower = np.linalg.cholesky(bordered)
    except np.linalg.LinAlgError:
        # Rounding in a nearly singular emulator covariance can exceed a minute noise.
        values, axes = np.linalg.eigh(bordered[:, :size, :size])
        values = np.maximum(values, np.maximum(-values[:, :1], 1e-15 * values[:, -1:]))
        return np.log(values).sum(axis=1), (np.vecmat(vector, axes) ** 2 / values).sum(axis=1)
    pivots = np.diagonal(lower, axis1=1, axis2=2)[:, :size]
    return 2 * np.log(pivots).sum(axis=1), (lower[:, size, :size] ** 2).sum(axis=1)
