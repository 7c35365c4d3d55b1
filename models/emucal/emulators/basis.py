"""Outputs as ``offset + weights @ basis``, and the error of keeping only some weights."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np
import xarray as xr

from emucal.emulators.plan import Form, Plan
from emucal.errors import InputError
from emucal.folds import folds
from emucal.tables.data import Outputs

FOLDS = 10
MAX_COMPONENTS = 256
# Truncation error keeps this many correlated directions; the rest is independent by column.
ERROR_RANK = 20
DOUBT_RANK = 48
# K keeps the held-out RMSE within this factor of its least, and if it can, what it drops within
# this share of that RMSE: differences between outputs, such as colours, live in late components.
TOLERANCE, NEGLIGIBLE = 1.01, 0.03
# A passive output counts as if it varied this many times less.
PASSIVE = 30.0


def column_scales(y: np.ndarray, outputs: Outputs) -> np.ndarray:
    """Each output's spread between runs, pooled along its curve; zero where it never varies."""
    size = np.nanmax(np.abs(y), axis=0)
    varies = np.nanmax(y, axis=0) - np.nanmin(y, axis=0) > 1e-14 * size
    variance = np.nanvar(y, axis=0) * varies
    for columns in outputs.columns.values():
        variance[columns] = variance[columns].mean()
    return np.sqrt(variance) * varies * np.where(np.isin(outputs.name, outputs.passive), PASSIVE, 1)


def standardise(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return values / np.where(scales > 0, scales, np.inf)


def principal(matrix: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Scores (n, r) and orthonormal axes (r, p) by thin SVD, down to rounding error."""
    left, values, axes = np.linalg.svd(matrix, full_matrices=False)
    rank = min(int((values > 1e-11 * values.max(initial=0)).sum()), most)
    return left[:, :rank] * values[:rank], axes[:rank]


def _held_out(scores: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each fold: its rows, and the centre and axes of the other runs."""
    for held in folds(len(scores), FOLDS):
        others = scores[~held]
        centre = others.mean(axis=0)
        yield held, centre, principal(others - centre, MAX_COMPONENTS)[1]


def choose_components(scores: np.ndarray, errors: np.ndarray) -> int:
    """The fewest components that predict about as well as any number, with a held-out basis.

    ``errors`` (n, r) are the leave-one-out errors of predicting all of ``scores``.
    """
    loss = np.zeros(scores.shape[1])
    for rows, centre, axes in _held_out(scores):
        true, missed = (scores[rows] - centre) @ axes.T, errors[rows] @ axes.T
        outside = ((scores[rows] - centre - true @ axes) ** 2).sum()
        totals = np.cumsum((missed**2).sum(axis=0)) + _dropped(true)
        if len(totals):
            loss += np.pad(totals, (0, len(loss) - len(totals)), mode="edge")
        loss += outside
    good = np.flatnonzero(loss <= TOLERANCE**2 * loss.min())
    enough = good[_dropped(scores)[good] <= NEGLIGIBLE**2 * loss.min()]
    return int(enough[0] if len(enough) else good[-1]) + 1


def _dropped(scores: np.ndarray) -> np.ndarray:
    """The sum of squares that is lost by keeping one, two, ... of the columns."""
    return np.cumsum((scores**2).sum(axis=0)[::-1])[::-1] - (scores**2).sum(axis=0)


def _truncate(centred: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Scores, axes, and what each run loses to a basis that was found without it."""
    scores, axes = principal(centred, max(count, MAX_COMPONENTS))
    lost = centred - scores @ axes
    for rows, centre, others in _held_out(scores):
        held, others = scores[rows] - centre, others[:count]
        lost[rows] += (held - held @ others.T @ others) @ axes
    return scores[:, :count], axes[:count], lost


@dataclass(frozen=True, eq=False)
class Reduction:
    """The part of an emulator that does not depend on hyperparameters, in the outputs' units."""

    offset: np.ndarray  # (p,)
    basis: np.ndarray  # (K, p)
    weights: np.ndarray  # (n, K)
    truncation: np.ndarray  # (r, p) factor of the truncation error's covariance
    leftover: np.ndarray  # (p,) the variance that the factor leaves
    doubt_weights: np.ndarray  # (n, G); times the next, the sd of each filled-in output
    doubt_basis: np.ndarray  # (G, p)

    def to_dataset(self) -> xr.Dataset:
        dims = [
            ("column",),
            ("weight", "column"),
            ("run", "weight"),
            ("truncation_axis", "column"),
            ("column",),
            ("run", "doubt_axis"),
            ("doubt_axis", "column"),
        ]
        pairs = zip(fields(self), dims, strict=True)
        return xr.Dataset({field.name: (dim, getattr(self, field.name)) for field, dim in pairs})

    @classmethod
    def from_dataset(cls, stored: xr.Dataset) -> "Reduction":
        return cls(*(stored[field.name].values for field in fields(cls)))


def reduce_outputs(plan: Plan, y: np.ndarray, doubt: np.ndarray, outputs: Outputs) -> Reduction:
    """``y`` (n, p) is complete; ``doubt`` is the sd of each entry that had to be filled in."""
    offset, scales = y.mean(axis=0), column_scales(y, outputs)
    if not scales.any():
        raise InputError("no output varies between the runs, so there is nothing to emulate")
    lost = np.zeros_like(y)
    if plan.basis == "outputs":
        if plan.forms[0].mean == "zero":
            offset = np.where(scales > 0, 0.0, offset)
        varying = np.flatnonzero(scales)
        weights, basis = (y - offset)[:, varying], np.equal.outer(varying, range(len(scales))) * 1.0
    else:
        blocks = [np.arange(len(scales))]
        if plan.basis == "by_output":
            blocks = [columns for columns in outputs.columns.values() if scales[columns].any()]
        centred, parts = standardise(y - offset, scales), []
        for columns in blocks:
            count = -(-plan.components // len(blocks))
            scores, axes, lost[:, columns] = _truncate(centred[:, columns], count)
            rows = np.zeros((len(axes), len(scales)))
            rows[:, columns] = axes * scales[columns]
            parts.append((scores, rows))
        weights, basis = np.hstack([p[0] for p in parts]), np.vstack([p[1] for p in parts])
    for form, group in zip(plan.forms, plan.groups(len(basis)), strict=False):
        size = weight_scale(form, weights[:, group])
        weights[:, group], basis[group] = weights[:, group] / size, basis[group] * size
    lost[np.abs(lost) < 1e-10] = 0.0
    scores, axes = principal(lost, min(ERROR_RANK, max(len(y) // 3, 1)))
    truncation = np.sqrt((scores**2).mean(axis=0))[:, None] * axes * scales
    leftover = ((lost - scores @ axes) ** 2).mean(axis=0) * scales**2
    if plan.basis == "joint" and len(basis) >= len(y) - 1:
        # A complete basis holds each run's own direction, so the weights' error already counts
        # what a held-out run loses. Only the diffuse part points outside the runs' span.
        truncation = truncation[:0]
    doubt_weights, doubt_axes = principal(standardise(doubt, scales), DOUBT_RANK)
    return Reduction(
        offset, basis, weights, truncation, leftover, doubt_weights, doubt_axes * scales
    )


def weight_scale(form: Form, weights: np.ndarray) -> float:
    """The one divisor that gives a group of weights unit variance for each function they hold."""
    variance = (weights**2).sum() / len(weights) / form.functions(weights)
    return float(np.sqrt(variance)) if form.scaled else 1.0
