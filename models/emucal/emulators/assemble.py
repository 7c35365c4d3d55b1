"""Run Step A's parts in order, and lay out what they found as inference data."""

from typing import Any

import numpy as np
import xarray as xr
from threadpoolctl import threadpool_limits

from emucal.emulators.basis import MAX_COMPONENTS, Reduction, reduce_columns
from emucal.emulators.emulator import member_group
from emucal.emulators.form import FIT_RUNS, Form, Training, Values
from emucal.emulators.latent import Latent, find_series
from emucal.emulators.many_runs import approximate
from emucal.emulators.missing import fill_missing
from emucal.emulators.plan import Plan
from emucal.emulators.posterior import ProcessDraws, from_modes, sample_process
from emucal.emulators.scaling import Scaling
from emucal.emulators.selection.members import Choice, Chosen, choose
from emucal.emulators.selection.score import rescaled
from emucal.emulators.selection.search import Search
from emucal.emulators.specs import Model, Sampler, weight_model
from emucal.findings import Finding
from emucal.gp.threads import threads_for
from emucal.progress import progress
from emucal.storage import new_result
from emucal.tables.data import Runs

# Each member but the leading one keeps this many draws, which is more than it is ever asked for.
MINOR = Sampler(method="laplace", draws=32, chains=1)
# The log likelihood is kept by default while runs^3 x draws x GPs stays below this: a few seconds.
POINTWISE_COST = 3e10


def choose_and_fit(
    runs: Runs,
    model: Model,
    log: tuple[str, ...],
    asked: Sampler,
    seed: int,
    pointwise: bool | None,
    progressbar: bool,
) -> xr.DataTree:
    spec = weight_model(model)
    scaling = Scaling.of(runs, scale=spec.scale, log=log)
    u, y, sd = scaling.inputs(runs.x), scaling.outputs(runs.y), scaling.output_sd(runs)

    def filler(data: Training) -> tuple[Form, Values]:
        # Gaps often need extrapolation, where the smoothest kernels are overconfident.
        stationary = spec.but(kernel=spec.kernel or "matern52", mean="constant")
        peak = Search(stationary, data, np.eye(data.weights.shape[1], MAX_COMPONENTS)).plain.peaks[
            0
        ]
        return approximate(peak.form, peak.values, spec.neighbours, len(runs), 1), peak.values

    candidates: list[Any] = []
    with threadpool_limits(1), progress("Choosing the emulator", None, progressbar):
        filled = fill_missing(u, y, runs.outputs, filler)
        series = find_series(runs.outputs, filled[0]) if spec.averaged else ()
        plan = Plan(parts=(), noisy=spec.noisy, scale=spec.scale, log=log, series=series)
        latent = Latent.of(filled, sd, runs.outputs, series)
        chosen = choose(model, plan, latent, u, runs.outputs, candidates)
    forms, fitted = chosen[0].plan.forms, min(len(runs), FIT_RUNS)
    flexible = any(form.flexible for form in forms)
    sampler = asked.resolve(fitted, len(forms), flexible=flexible, averaged=spec.averaged)
    if pointwise is None:
        pointwise = fitted**3 * sampler.chains * (sampler.draws or 1) * len(forms) < POINTWISE_COST
    pointwise &= len(runs) <= FIT_RUNS and not forms[0].approximation
    groups, listed, rng = {"runs": runs.to_dataset()}, [], np.random.default_rng(seed)
    done: dict[int, tuple[list[Form], list[ProcessDraws]]] = {}
    with (
        threads_for(len(runs)),
        progress("Step A", sampler.steps(len(forms)), progressbar) as advance,
    ):
        for k, member in enumerate(chosen):
            latent = Latent.of(filled, sd, runs.outputs, series, *member.plan.maps())
            reduction = reduce_columns(member.plan, latent, u)
            how = (MINOR, False) if k else (sampler, pointwise)
            plan, sampled = _sample_member(member, reduction, u, *how, done, rng, advance)
            own = {"reduction": reduction.to_dataset()}
            if k:
                sampled = [_thinned(part) for part in sampled]
            else:
                finding = _judge(plan, sampled, asked, len(runs))
                own |= _diagnostics(plan, sampled, reduction, latent, scaling, y)
            own["posterior"] = stack([part.values for part in sampled], scaling.names)
            groups |= {f"{member_group(k)}/{name}".removeprefix("./"): v for name, v in own.items()}
            listed.append(
                {
                    "kind": "GPMember",
                    "share": member.share,
                    "from_folds": bool(member.choices[0].folds),
                    "plan": plan.model_dump(),
                    "representative": [part.representative for part in sampled],
                }
            )
    if not finding.ok and spec.averaged and asked.draws is None:
        # An average's chains are short, which is seldom too short. Then they get one longer try.
        longer = sampler.but(draws=4 * (sampler.draws or 1), tune=2 * (sampler.tune or 1))
        return choose_and_fit(runs, model, log, longer, seed, pointwise, progressbar)
    return new_result(
        "emulator",
        groups,
        model=model.model_dump(),
        candidates=candidates,
        members=listed,
        sampler=sampler.model_dump(),
        seed=seed,
        findings=[finding],
    )


def _sample_member(
    member: Chosen,
    reduction: Reduction,
    u: np.ndarray,
    sampler: Sampler,
    pointwise: bool,
    done: dict[int, tuple[list[Form], list[ProcessDraws]]],
    rng: np.random.Generator,
    advance: Any,
) -> tuple[Plan, list[ProcessDraws]]:
    """Members may share their choice for some part. It is sampled once, and kept in ``done``."""

    def sample(choice: Choice, first: int) -> tuple[list[Form], list[ProcessDraws]]:
        forms, sampled = [], []
        for k, form in enumerate(choice.part.forms):
            data, own = reduction.training(u, first + k), rng.spawn(1)[0]
            if choice.folds:
                found = from_modes(form, data, [fold[k] for fold in choice.folds], own)
            else:
                start = choice.starts[k]
                found = sample_process(
                    form, data, start, sampler, own, advance, pointwise=pointwise
                )
            # A variance that was learned from some runs need not suit the distances between all.
            many = len(u) > FIT_RUNS and "precision" not in form.priors
            forms.append(rescaled(form, found.typical, data) if many else form)
            sampled.append(found)
        return forms, sampled

    forms: list[Form] = []
    sampled: list[ProcessDraws] = []
    for choice in member.choices:
        if id(choice) not in done:
            done[id(choice)] = sample(choice, len(forms))
        forms += done[id(choice)][0]
        sampled += done[id(choice)][1]
    return member.plan.with_forms(forms), sampled


def _thinned(part: ProcessDraws) -> ProcessDraws:
    """One chain of ``MINOR.draws``, evenly spread over the draws that there are."""
    flat = {name: np.concatenate(own) for name, own in part.values.items()}
    count = MINOR.draws or 1
    rows = np.arange(count) * len(flat["beta"]) // count
    return ProcessDraws({name: own[None, rows] for name, own in flat.items()})


def _diagnostics(
    plan: Plan,
    sampled: list[ProcessDraws],
    reduction: Reduction,
    latent: Latent,
    scaling: Scaling,
    y: np.ndarray,
) -> dict[str, xr.Dataset]:
    """The leading member's ``sample_stats`` and ``log_likelihood``, where it has them."""
    found = {}
    if sampled[0].statistics:
        found["sample_stats"] = stack([part.statistics for part in sampled], scaling.names)
    densities = [part.log_likelihood for part in sampled if part.log_likelihood is not None]
    if not densities:
        return found
    # The Jacobian takes the density from standardised weights to the outputs' own units, so that
    # models with other warps or scales can be compared.
    total, warp = np.sum(densities, axis=0), plan.maps()[0]
    for k, form in enumerate(plan.forms):
        rows = reduction.basis[reduction.process == k]
        total -= form.functions(rows.T) * np.log(np.linalg.norm(rows, axis=1)).mean()
    if not plan.alignment:
        alone = [part.columns for part in plan.parts if part.basis == "outputs"]
        slopes = np.log(warp.slope(latent.y)) if warp else 0 * latent.y
        slopes += np.nan_to_num(y) * scaling.log_outputs
        total -= sum(slopes[:, list(columns)].sum(axis=1) for columns in alone if columns)
    coords = dict(zip(("chain", "draw", "run"), map(np.arange, total.shape), strict=True))
    found["log_likelihood"] = xr.Dataset({"runs": (tuple(coords), total)}, coords)
    return found


def stack(parts: list[dict[str, np.ndarray]], inputs: tuple[str, ...]) -> xr.Dataset:
    """Label arrays (chain, draw, ...), with a ``component`` axis if there are several GPs.

    A GP without some other's warp or nugget has zeros for it, which is none.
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
        why = "" if asked.method else ", as NUTS would have taken too long"
        if blocks := plan.forms[0].approximation:
            why += f"; the GP is approximated in blocks of {blocks.neighbours} neighbours"
        elif runs > FIT_RUNS:
            why += f"; hyperparameters come from {FIT_RUNS} of the {runs} runs"
        return Finding("converged", f"Step A used the Laplace approximation at the mode{why}.")
    from emucal.sampling.convergence import judge_chains

    fixed = {name for name, prior in plan.forms[0].priors.items() if prior.family == "Fixed"}
    quantities: dict[str, np.ndarray] = {}
    for k, part in enumerate(sampled):
        own = part.values if part.probes is None else {"the predictions": part.probes}
        where = f" of component {k}" if len(sampled) > 1 else ""
        quantities |= {name + where: values for name, values in own.items() if name not in fixed}
    flags = [part.statistics["diverging"] for part in sampled if "diverging" in part.statistics]
    label = "Step A" if all(part.probes is None for part in sampled) else "Step A's predictions"
    return judge_chains(quantities, label=label, diverging=np.array(flags) if flags else None)
