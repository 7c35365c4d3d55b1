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
from emucal.emulators.posterior import ProcessDraws, sample_process
from emucal.emulators.scaling import Scaling
from emucal.emulators.selection import best_form, choose
from emucal.emulators.specs import DeepGP, Model, Sampler, weight_model
from emucal.emulators.trials import SEARCH_RUNS, try_form
from emucal.emulators.warp_error import hold_if_safe
from emucal.findings import Finding
from emucal.gp.threads import threads_for
from emucal.progress import progress
from emucal.sampling.convergence import judge_chains
from emucal.storage import new_result
from emucal.tables.data import Runs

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
    chosen = not isinstance(spec, DeepGP) and spec.kernel is None
    hold = [chosen and form.layer is not None for form in plan.forms]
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
    hold = [form.held is not None for form in plan.forms]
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
    hold: Sequence[bool],
) -> xr.DataTree:
    scaling = Scaling.of(runs, scale=plan.scale, log=plan.log)
    reduction = reduce_outputs(plan, *filled, runs.outputs)
    groups, u = plan.groups(len(reduction.basis)), scaling.inputs(runs.x)
    weights = [reduction.weights[:, group] for group in groups]
    forms, starts = [form.over(u) for form in plan.forms[: len(groups)]], list(starts)
    with threads_for(len(runs)):
        for k, form in enumerate(forms):
            if hold[k]:
                forms[k], starts[k] = hold_if_safe(form, u, weights[k], starts[k])
        sampler = asked.resolve(
            min(len(runs), FIT_RUNS), len(forms), flexible=any(form.flexible for form in forms)
        )
        rngs = np.random.default_rng(seed).spawn(len(forms))
        with progress("Step A", sampler.steps(len(forms)), progressbar) as advance:
            sampled = [
                sample_process(form, u, weights[k], starts[k], sampler, rngs[k], advance)
                for k, form in enumerate(forms)
            ]
        forms = [rescale(form, sampled[k].typical, u, weights[k]) for k, form in enumerate(forms)]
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
        representative=[part.representative for part in sampled],
        findings=[_judge(plan, sampled, asked, len(runs))],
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


def _judge(plan: Plan, sampled: list[ProcessDraws], asked: Sampler, runs: int) -> Finding:
    if not sampled[0].statistics:
        why = "" if asked.method else ", as NUTS would have taken over a minute"
        if blocks := plan.forms[0].approximation:
            why += f"; the GP is approximated in blocks of {blocks.neighbours} neighbours"
        elif runs > FIT_RUNS:
            why += f"; hyperparameters come from {FIT_RUNS} of the {runs} runs"
        return Finding("converged", f"Step A used the Laplace approximation at the mode{why}.")
    fixed = {name for name, prior in plan.forms[0].priors.items() if prior.family == "Fixed"}
    quantities: dict[str, np.ndarray] = {}
    for k, part in enumerate(sampled):
        own = part.values if part.probes is None else {"the predictions": part.probes}
        where = f" of component {k}" if len(sampled) > 1 else ""
        quantities |= {name + where: values for name, values in own.items() if name not in fixed}
    flags = [part.statistics["diverging"] for part in sampled if "diverging" in part.statistics]
    label = "Step A" if all(part.probes is None for part in sampled) else "Step A's predictions"
    return judge_chains(quantities, label=label, diverging=np.array(flags) if flags else None)
