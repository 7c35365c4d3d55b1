"""Fit one candidate form at its posterior mode, and score it on runs that it has not seen."""

from typing import NamedTuple

import numpy as np

from emucal.emulators import basis
from emucal.emulators.layers import Ridge
from emucal.emulators.plan import Form, Values, effective_count
from emucal.emulators.step_a import starting_points, step_a_density
from emucal.emulators.warp_error import spread_of
from emucal.folds import folds, some_rows
from emucal.gp.exact import JITTER, Exact
from emucal.gp.kernels import Kernel
from emucal.sampling.laplace import find_mode
from emucal.scores import normal_crps

# Candidates are fitted to at most this many runs, and scored on at most the second number.
SEARCH_RUNS, SCORE_RUNS = 300, 1500
FOLDS = 8
# This many runs outside the search make a test set, and folds are not needed.
SPARE_RUNS = 150
# The degrees of freedom of the Student t that keeps a few wild errors from deciding a score.
TAILS = 4
# Scatter above this share of the outputs' sd is more than rounding.
VISIBLE_NOISE = 1e-3


class HeldOut(NamedTuple):
    """Each run's squared error and predicted variance, from hyperparameters fitted without it."""

    squares: np.ndarray
    variances: np.ndarray

    @property
    def ratio(self) -> float:
        """The factor by which the variance was too small."""
        return float((self.squares / self.variances).mean())

    @property
    def log_loss(self) -> float:
        """The mean negative log density, less a constant."""
        return float(np.log(self.variances).mean() + self.ratio) / 2

    @property
    def typical_ratio(self) -> float:
        """Like :attr:`ratio`, from the squared scale of a Student t."""
        squares, scale = self.squares / self.variances, 1.0
        for _ in range(30):
            scale = max(((TAILS + 1) * squares / (TAILS + squares / scale)).mean(), 1e-12)
        return float(scale)

    @property
    def robust_loss(self) -> float:
        """The mean of log CRPS and a Student t's log loss: both grow as the error's logarithm.

        Alone, CRPS sees only the hardest runs, and a log score is won on the easiest.
        """
        variances = self.variances * max(self.typical_ratio, 1.0)
        tails = (TAILS + 1) * np.log1p(self.squares / variances / TAILS)
        crps = normal_crps(np.sqrt(self.squares), np.sqrt(variances)).mean()
        return float(np.log(crps) + (np.log(variances) + tails).mean() / 2) / 2


class Trial(NamedTuple):
    """One form at its posterior mode."""

    form: Form
    start: Values  # unconstrained
    values: Values
    errors: np.ndarray  # leave-one-out, in the weights' units
    score: float
    log_density: float
    # Without a nugget, it fits scatter by a variance so vast that the jitter becomes one.
    hides_noise: bool = False


def try_form(form: Form, u: np.ndarray, weights: np.ndarray, near: Trial | None = None) -> Trial:
    """Fit ``form``, starting from the mode of a ``near`` one if there is one."""
    form = form.over(u)
    size = basis.weight_scale(form, weights)
    rows, scored = some_rows(len(u), SEARCH_RUNS), some_rows(len(u), SCORE_RUNS)
    density = step_a_density(form, u[rows], weights[rows] / size)
    starts = starting_points(form, u[rows])
    if near is not None and isinstance(form.layer, Ridge):
        starts = [{**own, **near.start} for own in starts]
    elif near is not None:
        starts = [{**starts[0], **near.start}, *(starts[1:] if len(u) < 100 else [])]
    mode = find_mode(density, map(density.pack, starts))
    values = density.constrain(mode.vector)
    try:
        gp = form.condition(values, u[scored], weights[scored])
    except np.linalg.LinAlgError:
        return Trial(form, {}, values, np.full_like(weights[scored], np.inf), np.inf, -np.inf)
    errors, variances = gp.leave_one_out()
    sd = np.sqrt(variances * gp.terms.quadratic / gp.terms.dof)
    score = normal_crps(np.linalg.norm(errors, axis=1), sd).mean()
    jitter_sd = np.sqrt(JITTER * gp.terms.quadratic / gp.terms.dof)
    visible = jitter_sd > VISIBLE_NOISE * np.sqrt(weights.var(axis=0).sum())
    hides = bool(not form.nugget and visible and np.median(variances) < 10 * JITTER)
    return Trial(form, density.unpack(mode.vector), values, errors, score, mode.log_density, hides)


def count_functions(trial: Trial, u: np.ndarray, weights: np.ndarray) -> float:
    """The effective count of what the fitted GP leaves to chance: its whitened residuals.

    One smooth trend can dominate the weights, while their innovations are many and alike.
    """
    rows = some_rows(len(u), SEARCH_RUNS)
    points = trial.form.points(trial.values, u[rows])
    gp = Exact(Kernel.named(trial.form.kernel), trial.values["beta"], points, weights[rows])
    return effective_count(np.linalg.solve(gp.whiten.T, gp.alpha))


def cross_validate(trial: Trial, u: np.ndarray, weights: np.ndarray) -> HeldOut | None:
    """Score each run with hyperparameters that were fitted without it; ``None`` if singular.

    Plain leave-one-out flatters: smooth kernels and, above all, warps tune themselves to the runs.
    """
    rows, scored = some_rows(len(u), SEARCH_RUNS), some_rows(len(u), SCORE_RUNS)
    weights = weights / basis.weight_scale(trial.form, weights)
    try:
        if len(u) < SEARCH_RUNS + SPARE_RUNS:
            parts = [_fold(trial, u[rows], weights[rows], held) for held in folds(len(rows), FOLDS)]
            return HeldOut(*np.hstack(parts))
        u, weights, spare = u[scored], weights[scored], ~np.isin(scored, rows)
        found = _score(trial.form, trial.values, u, weights, np.ones_like(spare))
        return HeldOut(*found[:, spare])
    except np.linalg.LinAlgError:
        return None


def _fold(trial: Trial, u: np.ndarray, weights: np.ndarray, held: np.ndarray) -> np.ndarray:
    form = trial.form.over(u[~held])
    density = step_a_density(form, u[~held], weights[~held])
    # A warp remembers single runs, so it starts again from nothing.
    blank = {name: np.zeros(shape) for name, shape in form.coefficients(u.shape[1]).items()}
    fresh = [{name: own[name] for name in blank} for own in starting_points(form, u)]
    fresh = fresh if isinstance(form.layer, Ridge) else [blank]
    starts = [density.pack({**trial.start, **own}) for own in fresh]
    mode = find_mode(density, starts, steps=40 if blank else 15).vector
    found = _score(form, density.constrain(mode), u, weights, ~held)
    if blank:
        features = form.features(u)

        def errors(values: Values) -> np.ndarray:
            return form.condition(values, u, weights, features).leave_one_out()[0]

        found[1] += spread_of(errors, density, mode)
    return found[:, held]


def _score(
    form: Form, values: Values, u: np.ndarray, weights: np.ndarray, seen: np.ndarray
) -> np.ndarray:
    """(2, n) leave-one-out squared errors and variances, the GP's variance being from ``seen``."""
    whole = form.condition(values, u, weights)
    fitted = whole if seen.all() else form.condition(values, u[seen], weights[seen])
    errors, relative = whole.leave_one_out()
    # The GP's variance, estimated as a Draw estimates it.
    spread = fitted.terms.quadratic / max(fitted.terms.dof - 2, 1)
    if weights.shape[1] > 1:
        inside, expected = fitted.leave_one_out()
        spread = ((inside**2).sum(axis=1) / expected).mean()
    return np.array([(errors**2).sum(axis=1), max(spread, 1e-12) * relative])
