"""Step B as a PyMC model, and its sampling in each case."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from emucal.calibration.likelihood import MEDIAN, Case, Likelihood
from emucal.calibration.problem import Problem
from emucal.errors import InputError
from emucal.findings import Finding
from emucal.sampling.batched import Batched, RowWise
from emucal.sampling.convergence import judge_chains
from emucal.sampling.cut import Pooled, pool
from emucal.sampling.guide import Guide, explore, thin

MAX_ERROR = 0.025
ANCHORS = 96
MORE = "Do not rely on this result: calibrate again with more draws, or with narrower priors."


def step_b_model(likelihood: Likelihood) -> pm.Model:
    """Priors on the unknowns, and the observations' density given one draw from Step A.

    That draw is data, ``step_a_draw``, and not a variable: this is the cut.
    """
    problem = likelihood.problem
    spans = dict(zip(problem.emulator.runs.inputs, np.ptp(problem.emulator.runs.x, 0), strict=True))
    spans |= {name: unit.max() * problem.sites.spread.min() for name, unit in problem.noise_levels}
    steps = 1e-6 * np.array([spans.get(name) or 1.0 for name in problem.free])
    with pm.Model(check_bounds=False) as model:
        step_a_draw = pm.Data("step_a_draw", np.array(MEDIAN))
        unknowns = pt.stack([problem.priors[name].variable(name) for name in problem.free])
        pm.Potential("observations", RowWise(likelihood, steps)(unknowns, step_a_draw))
    return model


class Calibrated(NamedTuple):
    likelihood: Likelihood
    rows: np.ndarray  # (chains, draws, P)
    outer: np.ndarray  # (chains, draws)
    prior: np.ndarray  # (draws, P)
    finding: Finding
    figures: dict[str, Any]


def sample_step_b(
    problem: Problem,
    case: Case,
    draws: int,
    chains: int,
    seed: int,
    advance: Callable[[], None],
    power: float = 1.0,
) -> Calibrated:
    rng = np.random.default_rng(seed)
    # Case 2's posterior is where those of case 3, the strict cut and the joint model all lie.
    likelihood = Likelihood(problem, 2 if case == "strict" else case, power=power)
    model = Batched(step_b_model(likelihood), rng)
    prior = model.draw_prior(8000, rng)
    if not np.isfinite(model.densities(prior[:200], MEDIAN)[1]).any():
        raise InputError("the priors allow no value at which the emulator can be evaluated")
    count = max(int(np.clip(0.02 / likelihood.cost, 300, 1500)), 40 * len(problem.free))
    particles, agreed = explore(model, MEDIAN, count, rng, advance)
    figures: dict[str, Any] = {}
    if case == "strict":
        anchors = thin(particles, max(ANCHORS // len(problem.sites.settings), 4))
        figures["anchors"] = model.constrain(anchors).tolist()
        likelihood = Likelihood(
            problem, case, power=power, anchors=np.array(figures["anchors"]), seed=seed
        )
        model = Batched(step_b_model(likelihood), rng)
    guide = Guide.fit(model, particles, rng)
    if case in (1, 2):
        runs = [guide.sample(MEDIAN, draws, rng)[0] for _ in range(chains)]
        x, outer = np.array([run.x for run in runs]), np.full((chains, draws), MEDIAN)
        finding = judge_chains(
            dict(zip(problem.free, x.transpose(2, 0, 1), strict=True)), label="Step B"
        )
        mixed = all(run.mixed for run in runs)
    else:
        available = len(problem.emulator)
        # Drawn functions never run out, even where Step A's draws do.
        order = rng.permutation(max(available, draws * chains) if case == "strict" else available)
        options = {"draws": draws, "chains": chains, "feedback": case == "joint"}
        pooled = pool(guide, order.tolist(), **options, rng=rng, advance=advance)  # type: ignore[arg-type]
        x, outer, mixed = pooled.x, pooled.outer, pooled.unmixed < 0.05
        error = float(np.hypot(pooled.outer_error, (draws * chains) ** -0.5))
        finding = _judge_pool(pooled, error)
        figures |= {"outer_draws": pooled.outer_count, "monte_carlo_error": error}
    if not agreed:
        text = "Step B did not converge: independent searches found different posteriors."
        finding = Finding("converged", text, MORE)
    elif not mixed:
        finding = Finding("converged", "Step B did not converge: its particles did not mix.", MORE)
    rows = model.constrain(np.concatenate(x)).reshape(x.shape)
    return Calibrated(likelihood, rows, outer, model.constrain(prior), finding, figures)


def _judge_pool(pooled: Pooled, error: float) -> Finding:
    figures = f"{pooled.outer_count} draws of Step A, Monte Carlo error {error:.1%} of an sd"
    if pooled.outer_size < min(50, pooled.outer_count / 3):
        return Finding(
            "converged",
            f"Step B did not converge: the observations favour only {pooled.outer_size:.0f} of "
            f"Step A's {pooled.outer_count} draws.",
            "Give Step A more draws, or use case 3.",
        )
    if error > MAX_ERROR:
        advice = f"Use more draws in both steps to bring it under {MAX_ERROR:.1%}."
        return Finding("converged", f"Step B is imprecise: {figures}.", advice)
    return Finding("converged", f"Step B converged: {figures}.")
