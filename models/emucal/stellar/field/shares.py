"""Importance weights, with one row for each star."""

import numpy as np


def shares_of(log_weights: np.ndarray) -> np.ndarray:
    """Weights that sum to one in each row; equal ones where nothing is possible."""
    log_weights = np.fmax(log_weights, -1e30)
    weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def resample_rows(shares: np.ndarray, count: int, offset: float) -> np.ndarray:
    """Flat indices (n, count) into ``shares`` (n, m), by systematic resampling of each row."""
    ends = shares.cumsum(axis=1)
    repeats = np.diff((ends / ends[:, -1:] * count + offset).astype(int), prepend=0)
    return np.repeat(np.arange(shares.size), repeats.ravel()).reshape(len(shares), count)
