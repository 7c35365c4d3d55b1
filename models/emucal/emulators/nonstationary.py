"""Add a latent layer or uneven noise to a stationary GP, where cross-validation shows a gain."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import ks_1samp, uniform

from emucal.emulators.layers import Latent, Layer, Monotone, Ridge, Turned
from emucal.emulators.plan import Form
from emucal.emulators.specs import GP, DeepGP
from emucal.emulators.trials import HeldOut, Trial, cross_validate, try_form
from emucal.errors import InputError
from emucal.gp.kernels import NAMED

# What each has to gain in ``HeldOut.robust_loss``: about that share of the error.
COSTS = {"gentle": 0.06, "turned": 0.07, "ridge": 0.1, "smooth": 0.1, "rough": 0.35, "latent": 0.4}
UNEVEN_COST, LINEAR_COST = 0.05, 0.03
GENTLE = Monotone(style="gentle")
# Turning the axes takes a coefficient for each pair of inputs, and so many runs.
TURNED_RUNS, TURNED_INPUTS = 450, range(2, 16)
# Unless it is asked for, a plain GP is left stationary below this many runs, and runs an input.
MIN_RUNS, MIN_RUNS_AN_INPUT = 20, 5
# With fewer runs an input than this, an uneven nugget is unbounded in the corners.
UNEVEN_RUNS = 24
# Ranks are tried when some input's distribution is this far from uniform.
UNEVEN_DESIGN = 0.15
# Averaging over a deep layer adds most of what its mode's variance lacks.
MAX_DEEP_WIDEN = 4.0


class Judged(NamedTuple):
    loss: float
    trial: Trial
    held: HeldOut


def extend(
    spec: GP, base: Trial, held: HeldOut | None, u: np.ndarray, weights: np.ndarray, log: list[Any]
) -> Trial:
    """``base``, the best stationary form, or a better one. ``held`` is its score, if known."""
    # Naming a kernel or a prior on its length scales asks for that very GP.
    free = spec.kernel is None and "beta" not in spec.priors
    free &= len(u) >= max(MIN_RUNS, MIN_RUNS_AN_INPUT * u.shape[1])
    warp = (free or isinstance(spec, DeepGP)) if spec.warp is None else spec.warp
    uneven = spec.uneven_noise
    if uneven is None:
        uneven = free and len(u) * base.form.count >= UNEVEN_RUNS * u.shape[1]
    linear = free and spec.mean is None
    if not (warp or linear or (uneven and base.form.nugget)):
        return base

    def judge(trial: Trial, found: HeldOut | None = None) -> list[Judged]:
        found = found or (cross_validate(trial, u, weights) if trial.start else None)
        if found is None:
            return []
        form = trial.form
        cost = UNEVEN_COST * form.uneven + (COSTS[form.layer.style] if form.layer else 0.0)
        if form.layer in (GENTLE, Turned()) and weights.shape[1] > 1:
            # Many weights hold a shared warp in check: where it does not help, it hardly harms.
            cost -= COSTS["gentle"]
        cost += LINEAR_COST * (form.mean != base.form.mean)
        if trial is not base:
            log.append(form.summary() | {"log_loss": found.log_loss})
        return [Judged(found.robust_loss + cost, trial, found)]

    field = judge(base, held)
    if warp:
        forced = spec.warp or (isinstance(spec, DeepGP) and spec.layer is not None)
        field = [] if forced else field
        for layer in _layers(spec, u):
            for trial in _finalists(spec, base, layer, u, weights):
                # Leave-one-out flatters a warp, so one that loses by it needs no folds.
                if not field or trial.score < 1.1 * base.score:
                    field += judge(trial)
    if not field:
        raise InputError("these runs are too close together for the model; allow it a nugget")
    best = min(field, key=lambda entry: entry.loss)

    def change(best: Judged, *, forced: bool = False, **changes: Any) -> Judged:
        rival = judge(try_form(best.trial.form.but(widen=1.0, **changes), u, weights, best.trial))
        return min(rival if forced and rival else [best, *rival], key=lambda entry: entry.loss)

    if linear and not best.trial.form.deep:
        best = change(best, mean="linear")
    if best.trial.form.layer == GENTLE and len(u) >= TURNED_RUNS and u.shape[1] in TURNED_INPUTS:
        best = change(best, layer=Turned())
    if uneven and best.trial.form.nugget:
        best = change(best, forced=bool(spec.uneven_noise), uneven=True)
    _, trial, found = best
    if spec.kernel or trial is base:
        return trial
    ratio = min(1.5 * found.typical_ratio, MAX_DEEP_WIDEN) if trial.form.deep else found.ratio
    return trial._replace(form=trial.form.but(widen=max(ratio, 1.0)))


def _layers(spec: GP, u: np.ndarray) -> Iterator[Layer]:
    # With one input, runs lie so close that folds cannot tell a gentle warp's gain from luck.
    gentle = [GENTLE] if spec.warp or u.shape[1] > 1 else []
    if not isinstance(spec, DeepGP):
        yield from gentle
        return
    if spec.layer == "ridge":
        yield Ridge()
        return
    inputs = u.shape[1]
    if spec.layer is None and not spec.warp:
        yield from gentle
    if spec.layer != "latent":
        gap = max(ks_1samp(column, uniform.cdf).statistic for column in u.T)
        for layer in (Monotone.deep("smooth", inputs), Monotone.deep("rough", inputs)):
            yield layer
            if gap > UNEVEN_DESIGN:
                yield layer.ranked(u)
    if spec.layer != "monotone":
        yield Latent(inputs=inputs)


def _finalists(
    spec: GP, base: Trial, layer: Layer, u: np.ndarray, weights: np.ndarray
) -> list[Trial]:
    """The likeliest kernels over ``layer``. A warp can take the place of roughness or a nugget."""
    names = list(NAMED)
    kernels = [spec.kernel] if spec.kernel else names[:4]
    nuggets = [False, True] if spec.nugget is None and base.form.nugget else [base.form.nugget]
    plain: Form = base.form.but(layer=layer, widen=1.0)
    if not plain.deep:
        kernels, nuggets = [plain.kernel], [plain.nugget]
        if not spec.kernel and plain.kernel != names[0]:
            kernels.append(names[names.index(plain.kernel) - 1])
        if not spec.kernel and weights.shape[1] == 1 and not plain.pinned(u):
            # Over a loose warp the smoothest kernel is overconfident, and predicts no better.
            kernels = [kernel for kernel in kernels if kernel != names[0]] or [names[1]]
    found = []
    for nugget in nuggets:
        trials = [try_form(plain.but(kernel=k, nugget=nugget), u, weights, base) for k in kernels]
        trials = [trial for trial in trials if not (trial.hides_noise and len(nuggets) > 1)]
        count = 2 if plain.deep and layer.style != "latent" and nugget == nuggets[0] else 1
        found += sorted(trials, key=lambda trial: -trial.log_density)[:count]
    return found
