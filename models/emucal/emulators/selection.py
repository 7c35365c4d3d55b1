"""Make the choices that a specification leaves open, by cross-validation at the mode."""

from typing import Any, Literal

import numpy as np

from emucal.emulators import basis
from emucal.emulators.many_runs import approximate
from emucal.emulators.nonstationary import extend
from emucal.emulators.plan import Form, Plan, Values
from emucal.emulators.specs import GP, PCAGP, DeepGP, Model, weight_model
from emucal.emulators.trials import (
    SCORE_RUNS,
    HeldOut,
    Trial,
    count_functions,
    cross_validate,
    try_form,
)
from emucal.errors import InputError
from emucal.folds import some_rows
from emucal.gp.kernels import NAMED
from emucal.tables.data import Outputs

# The best candidates by leave-one-out are refitted in folds; more if these are overconfident.
FINALISTS = 3
# Extra structure has to earn its place: in log density for each run, and as a share of the RMSE.
NUGGET_COST, SEPARATE_GAIN = 0.03, 0.93
# A gentle warp for each weight flatters it further, and takes ten times as long to fit.
SEPARATE_WARPS_GAIN = 0.6
# At most this many weights get hyperparameters of their own, unless the user asks for that.
MAX_SEPARATE = 12


def best_form(spec: GP, u: np.ndarray, weights: np.ndarray, log: list[Any]) -> Trial:
    """The form that predicts best. The finalists' scores go into ``log``."""
    return extend(spec, *_best_stationary(spec, u, weights, log), u, weights, log)


def _best_stationary(
    spec: GP, u: np.ndarray, weights: np.ndarray, log: list[Any]
) -> tuple[Trial, HeldOut | None]:
    """The best kernel, with a nugget if that helps, and its score if it had rivals."""
    trials: list[Trial] = []
    mean = spec.mean or "constant"
    priors = {str(name): prior for name, prior in spec.priors.items()}
    for nugget in [False, True] if spec.nugget is None else [spec.nugget]:
        own: list[Trial] = []
        for kernel in [spec.kernel] if spec.kernel else NAMED:
            form = Form(kernel=kernel, mean=mean, nugget=nugget, priors=priors, scaled=spec.scale)
            own.append(try_form(form, u, weights, own[-1] if own else None))
            # Kernels run from smooth to rough: stop once roughness has clearly stopped helping.
            if len(own) > 2 and own[-1].score > 1.1 * min(trial.score for trial in own):
                break
        trials += [trial for trial in own if not (trial.hides_noise and spec.nugget is None)]
    finalists = sorted((t for t in trials if np.isfinite(t.score)), key=lambda trial: trial.score)
    if not finalists:
        raise InputError("these runs are too close together for the model; allow it a nugget")
    if weights.shape[1] > 1:
        # One count for all, as it sets the scale on which they are scored.
        counted = count_functions(finalists[0], u, weights)
        finalists = [try_form(t.form.but(count=counted), u, weights, t) for t in finalists]
    if spec.kernel and spec.nugget is not None:
        return finalists[0], None
    best: tuple[float, Trial, HeldOut | None] = (np.inf, finalists[0], None)
    for count, trial in enumerate(finalists, start=1):
        if held := cross_validate(trial, u, weights):
            form = trial.form if spec.kernel else trial.form.but(widen=max(held.ratio, 1.0))
            log.append(form.summary() | {"log_loss": held.log_loss})
            if (loss := held.log_loss + NUGGET_COST * form.nugget) < best[0]:
                best = loss, trial._replace(form=form), held
        if count >= FINALISTS and best[2] and best[2].ratio < 3:
            break
    return best[1:]


def choose(
    model: Model, settings: dict[str, Any], u: np.ndarray, y: np.ndarray, outputs: Outputs
) -> tuple[Plan, list[Values], list[Any]]:
    """The plan, a starting point for each of its GPs, and the candidates' scores."""
    log: list[Any] = []
    kind: Literal["outputs", "joint", "by_output"]
    scales = basis.column_scales(y, outputs)
    if not scales.any():
        raise InputError("no output varies between the runs, so there is nothing to emulate")
    if isinstance(model, PCAGP):
        centred = basis.standardise(y - y.mean(axis=0), scales)
        kind = "by_output" if model.by_output else "joint"
        components, trials = _choose_pca(model, u, centred, outputs, log)
    else:
        columns = y[:, scales > 0]
        columns = columns if model.mean == "zero" else columns - columns.mean(axis=0)
        kind, components = "outputs", columns.shape[1]
        trials = _each(model, u, np.hsplit(columns, components), log)
    asked = weight_model(model).neighbours
    forms = tuple(approximate(t.form, t.values, asked, len(u), len(trials)) for t in trials)
    plan = Plan(basis=kind, components=components, forms=forms, **settings)
    return plan, [trial.start for trial in trials], log


def _each(spec: GP, u: np.ndarray, groups: list[np.ndarray], log: list[Any]) -> list[Trial]:
    """A form for each group. All have a nugget or none has, so that runs are known or not."""
    trials = [best_form(spec, u, group, log if len(groups) == 1 else []) for group in groups]
    if any(trial.form.nugget for trial in trials):
        return [
            trial if trial.form.nugget else best_form(spec.but(nugget=True), u, group, [])
            for trial, group in zip(trials, groups, strict=True)
        ]
    return trials


def _choose_pca(
    model: PCAGP, u: np.ndarray, centred: np.ndarray, outputs: Outputs, log: list[Any]
) -> tuple[int, list[Trial]]:
    spec, wanted = model.weights.but(scale=True), model.components
    if model.by_output:
        if wanted is None:
            raise InputError("by_output needs the number of components")
        blocks = [centred[:, columns] for columns in outputs.columns.values()]
        scores = np.hstack([basis.principal(block, wanted)[0] for block in blocks])
        groups = [scores] if model.shared else np.hsplit(scores, scores.shape[1])
        return wanted * sum(bool(block.any()) for block in blocks), _each(spec, u, groups, log)
    scores = basis.principal(centred, wanted or basis.MAX_COMPONENTS)[0]
    count = scores.shape[1]
    if wanted is not None and count < wanted:
        raise InputError(f"{wanted} components were asked for, but the runs hold only {count}")
    if wanted is not None and model.shared is False:
        return count, _each(spec, u, np.hsplit(scores, count), log)
    shared = best_form(spec, u, scores, log)
    if wanted is None:
        count = basis.choose_components(scores[some_rows(len(u), SCORE_RUNS)], shared.errors)
        kept = count_functions(shared, u, scores[:, :count])
        shared = shared._replace(form=shared.form.but(count=kept))
    if model.shared or count == 1:
        return count, [shared]
    single = count if model.shared is False else min(count, MAX_SEPARATE)
    groups = [group for group in np.hsplit(scores[:, :count], range(1, single + 1)) if group.size]
    if model.shared is None and not _separate_helps(shared, u, groups):
        return count, [shared]
    if spec.warp is None and not isinstance(spec, DeepGP) and shared.form.layer is None:
        # A search for each weight would take minutes, and mostly find noise.
        spec = spec.but(warp=False, mean=shared.form.mean, uneven_noise=shared.form.uneven)
    return count, _each(spec, u, groups, [])


def _separate_helps(shared: Trial, u: np.ndarray, groups: list[np.ndarray]) -> bool:
    """Whether the groups predict clearly better with hyperparameters of their own."""
    # A fit flatters its own leave-one-out error, by about this much for each parameter.
    optimism = np.exp(3 * sum(map(np.size, shared.start.values())) / len(shared.errors))
    errors = np.hstack([try_form(shared.form, u, group, shared).errors for group in groups])
    loss = optimism * (errors**2).sum() + (shared.errors[:, errors.shape[1] :] ** 2).sum()
    gain = SEPARATE_WARPS_GAIN if shared.form.layer and not shared.form.deep else SEPARATE_GAIN
    return bool(loss < gain**2 * (shared.errors**2).sum())
