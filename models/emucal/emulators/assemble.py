"""Run Step A's parts in order, and lay out what they found as inference data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from threadpoolctl import threadpool_limits

from emucal.emulators.basis import reduce_outputs
from emucal.emulators.emulator import Emulator
from emucal.emulators.many_runs import approximate, rescale
from emucal.emulators.missing import fill_missing
from emucal.emulators.plan import FIT_RUNS, Form, Plan, Values
from emucal.emulators.posterior import Sampled, mode_of, probe, sample_process
from emucal.emulators.scaling import Scaling
from emucal.emulators.selection import best_form, choose
from emucal.emulators.specs import DeepGP, Model, Sampler, weight_model
from emucal.emulators.trials import SEARCH_RUNS, try_form
from emucal.findings import Finding
from emucal.progress import progress
from emucal.sampling.convergence import judge_chains
from emucal.storage import new_result
from emucal.tables.data import Runs

# Below this many runs, threads in the linear algebra cost more than they give.
THREADED_RUNS = 600
# Missing outputs are filled in by a stationary GP.
STATIONARY = {"mean": "constant", "warp": False, "uneven_noise": False}


def choose_and_fit(
    runs: Runs,
    model: Model,
    scaling: Scaling,
    log: tuple[str, ...],
    sampler: Sampler,
    seed: int,
    progressbar: bool,
) -> xr.DataTree:
    spec, u = weight_model(model), scaling.inputs(runs.x)

    def filler(u: np.ndarray, weights: np.ndarray) -> tuple[Form, Values]:
        trial = best_form(spec.but(scale=True, **STATIONARY), u, weights, [])
        return approximate(trial.form, trial.values, spec.neighbours, len(runs), 1), trial.values

    with threadpool_limits(1), progress("Choosing the emulator", None, progressbar):
        filled = fill_missing(u, scaling.outputs(runs.y), runs.outputs, filler)
        settings = {"noisy": spec.noisy, "scale": spec.scale, "log": log}
        plan, starts, candidates = choose(model, settings, u, filled[0], runs.outputs)
    hold = not isinstance(spec, DeepGP) and spec.kernel is None
    record = {"model": model.model_dump(), "candidates": candidates}
    return _fit_plan(runs, plan, filled, starts, sampler, seed, progressbar, record, hold=hold)


def refit(emulator: Emulator, runs: Runs, *, seed: int) -> Emulator:
    """The same plan on other runs: the basis, hyperparameters and warps are found again."""
    plan = emulator.plan
    scaling = Scaling.of(runs, scale=plan.scale, log=plan.log)

    def filler(u: np.ndarray, weights: np.ndarray) -> tuple[Form, Values]:
        trial = try_form(plan.forms[-1].but(layer=None, uneven=False, mean="constant"), u, weights)
        return trial.form, trial.values

    with threadpool_limits(1):
        filled = fill_missing(scaling.inputs(runs.x), scaling.outputs(runs.y), runs.outputs, filler)
    sampler = Sampler(method="laplace", draws=32, chains=1)
    if any(form.deep for form in plan.forms) and len(runs) <= SEARCH_RUNS:
        # Normal draws of a deep layer stray from the warps that fit.
        sampler = Sampler(method="nuts", draws=32, tune=60, chains=1)
    starts = [None] * len(plan.forms)
    hold = any(form.held for form in plan.forms)
    return Emulator(_fit_plan(runs, plan, filled, starts, sampler, seed, False, {}, hold=hold))


def _fit_plan(
    runs: Runs,
    plan: Plan,
    filled: tuple[np.ndarray, np.ndarray],
    starts: Sequence[Values | None],
    asked: Sampler,
    seed: int,
    progressbar: bool,
    record: dict[str, Any],
    *,
    hold: bool,
) -> xr.DataTree:
    scaling = Scaling.of(runs, scale=plan.scale, log=plan.log)
    reduction = reduce_outputs(plan, *filled, runs.outputs)
    groups, u = plan.groups(len(reduction.basis)), scaling.inputs(runs.x)
    forms, starts = [form.over(u) for form in plan.forms], list(starts)
    for k, group in enumerate(groups):
        if hold and forms[k].layer:
            with threadpool_limits(1 if len(runs) < THREADED_RUNS else None):
                mode = mode_of(forms[k].but(held=None), u, reduction.weights[:, group], starts[k])
            starts[k], forms[k] = mode, forms[k].hold(mode)
    plan = plan.but(forms=tuple(forms))
    flexible = any(form.flexible for form in plan.forms)
    sampler = asked.resolve(min(len(runs), FIT_RUNS), len(groups), flexible=flexible)
    steps = len(groups) * sampler.chains * ((sampler.draws or 0) + sampler.tune)
    rngs = np.random.default_rng(seed).spawn(len(groups))
    with (
        threadpool_limits(1 if len(runs) < THREADED_RUNS else None),
        progress("Step A", steps if sampler.method == "nuts" else None, progressbar) as advance,
    ):
        sampled = [
            sample_process(form, u, reduction.weights[:, group], start, sampler, rng, advance)
            for form, group, start, rng in zip(plan.forms, groups, starts, rngs, strict=False)
        ]
        probes = {
            k: probe(form, part, u, reduction.weights[:, group])
            for k, (form, part, group) in enumerate(zip(plan.forms, sampled, groups, strict=False))
            if form.flexible and part.statistics
        }
        forms = [
            rescale(form, _typical(part, probes.get(k)), u, reduction.weights[:, group])
            for k, (form, part, group) in enumerate(zip(plan.forms, sampled, groups, strict=False))
        ]
    plan = plan.but(forms=(*forms, *plan.forms[len(forms) :]))
    parts = {
        "posterior": _stack([part.values for part in sampled], scaling.names),
        "runs": runs.to_dataset(),
        "reduction": reduction.to_dataset(),
    }
    if sampled[0].statistics:
        parts["sample_stats"] = _stack([part.statistics for part in sampled], scaling.names)
    return new_result(
        "emulator",
        parts,
        **record,
        plan=plan.model_dump(),
        sampler=sampler.model_dump(),
        seed=seed,
        representative=[_central(probes[k]) if k in probes else None for k in range(len(groups))],
        findings=[_judge(plan, sampled, probes, asked, len(runs))],
    )


def _stack(parts: list[dict[str, np.ndarray]], inputs: tuple[str, ...]) -> xr.Dataset:
    """Label arrays (chain, draw, ...), with a ``component`` axis if there are several GPs.

    A GP without some other's warp has zeros for it, which is no warp.
    """
    stacked = xr.Dataset()
    for name, like in {name: own for part in parts for name, own in part.items()}.items():
        values = np.stack([part.get(name, np.zeros_like(like)) for part in parts], axis=2)
        own = ["input", f"{name}_term"][: like.ndim - 2]
        stacked[name] = (("chain", "draw", "component", *own), values)
    coords = {name: np.arange(stacked.sizes[name]) for name in ("chain", "draw", "component")}
    stacked = stacked.assign_coords(coords | ({"input": list(inputs)} if "beta" in stacked else {}))
    return stacked if len(parts) > 1 else stacked.squeeze("component", drop=True)


def _central(predictions: np.ndarray) -> int:
    """The draw whose ``predictions`` (chain, draw, probe) are nearest the mean of all."""
    flat = predictions.reshape(-1, predictions.shape[-1])
    return int(((flat - flat.mean(axis=0)) ** 2).sum(axis=1).argmin())


def _typical(sampled: Sampled, predictions: np.ndarray | None) -> Values:
    """The hyperparameters that case 2 holds fixed."""
    flat = {name: own.reshape(-1, *own.shape[2:]) for name, own in sampled.values.items()}
    if predictions is None:
        return {name: np.median(own, axis=0) for name, own in flat.items()}
    return {name: own[_central(predictions)] for name, own in flat.items()}


def _judge(
    plan: Plan, sampled: list[Sampled], probes: dict[int, np.ndarray], asked: Sampler, runs: int
) -> Finding:
    if not sampled[0].statistics:
        why = "" if asked.method else ", as NUTS would have taken minutes"
        if blocks := plan.forms[0].approximation:
            why += f"; the GP is approximated in blocks of {blocks.neighbours} neighbours"
        elif runs > FIT_RUNS:
            why += f"; hyperparameters come from {FIT_RUNS} of the {runs} runs"
        return Finding("converged", f"Step A used the Laplace approximation at the mode{why}.")
    fixed = {name for name, prior in plan.forms[0].priors.items() if prior.family == "Fixed"}
    quantities: dict[str, np.ndarray] = {}
    for k, part in enumerate(sampled):
        own = {"the predictions": probes[k]} if k in probes else part.values
        where = f" of component {k}" if len(sampled) > 1 else ""
        quantities |= {name + where: values for name, values in own.items() if name not in fixed}
    flags = [part.statistics["diverging"] for part in sampled if "diverging" in part.statistics]
    label = "Step A's predictions" if probes else "Step A"
    return judge_chains(quantities, label=label, diverging=np.array(flags) if flags else None)
