"""The sampler of Bajaj's poster, step for step. It is for reproduction, not for inference."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from emucal.calibration.calibrate import read_problem
from emucal.calibration.likelihood import MEDIAN, Likelihood
from emucal.calibration.problem import Problem
from emucal.calibration.response import Response
from emucal.emulators.fit import seed_of
from emucal.errors import InputError
from emucal.findings import Finding, warn_of
from emucal.storage import Result, new_result

NO_TARGET = Finding(
    "converged",
    "A chain that redraws the emulator at every step has an answer that moves with its step size.",
    "Use it for reproduction only, and calibrate for inference.",
)


class _Redrawn(Likelihood):
    """``y ~ N(draw, noise)``, with a new ``draw ~ N(mean, diag(variance))`` at every call."""

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        super().__init__(problem, 1)
        self.rng = rng

    def simulator(self, response: Response, index: int) -> np.ndarray:
        return self.rng.normal(response.mean, np.sqrt(response.variance))


def literal_calibration(
    fit: Result,
    observations: Any,
    *,
    case: int,
    step: float,
    priors: Mapping[str, Any] | None = None,
    noise_sd: float | Mapping[str, float] | None = None,
    draws: int = 1000,
    tune: int = 300,
    chains: int = 100,
    random_seed: int | None = None,
) -> xr.DataTree:
    """Random-walk Metropolis as in the poster's Table 1; other options as in ``calibrate``.

    Case 1 plugs in the emulator's mean. At every step, case 2 draws the emulator anew at both the
    current and the proposed point, and case 3 first takes a new draw of the hyperparameters.

    Parameters
    ----------
    step : float
        The proposal's sd, on PyMC's unconstrained scale: a parameter's own, under a normal prior.
    tune : int
        Steps to drop. The step size is never adapted.
    chains : int
        They start from the prior and advance together, sharing each step's hyperparameters.

    Returns
    -------
    DataTree
        ``posterior``, and in ``sample_stats`` whether each step was ``accepted``.
    """
    if case not in (1, 2, 3):
        raise InputError(f"the literal sampler has cases 1, 2 and 3, got {case!r}")
    if not 0 < step < np.inf or draws < 1 or tune < 0 or chains < 1:
        raise InputError("step, draws and chains must be positive, and tune at least 0")
    problem, seed = read_problem(fit, observations, priors, noise_sd), seed_of(random_seed)

    # Only now, so that bad input is refused without the seconds that importing PyMC takes.
    from emucal.calibration.model import step_b_model
    from emucal.sampling.batched import Batched

    rng = np.random.default_rng(seed)
    likelihood = Likelihood(problem, 1) if case == 1 else _Redrawn(problem, rng)
    model = Batched(step_b_model(likelihood), rng)
    x, path, moves = model.draw_prior(chains, rng), [], []
    for _ in range(tune + draws):
        index = int(rng.integers(len(problem.emulator))) if case == 3 else MEDIAN
        proposal = x + step * rng.standard_normal(x.shape)
        current, proposed = model.densities(np.vstack([x, proposal]), index)[1].reshape(2, -1)
        moves.append(proposed > current - rng.exponential(size=chains))
        x = np.where(moves[-1][:, None], proposal, x)
        path.append(x)
    rows = model.constrain(np.vstack(path[tune:])).reshape(draws, chains, -1).T
    dims, coords = ("chain", "draw"), {"chain": np.arange(chains), "draw": np.arange(draws)}
    posterior = {name: (dims, own) for name, own in zip(problem.free, rows, strict=True)}
    groups = {
        "posterior": xr.Dataset(posterior, coords),
        "sample_stats": xr.Dataset({"accepted": (dims, np.transpose(moves[tune:]))}, coords),
    }
    findings = [] if case == 1 else [NO_TARGET]
    warn_of(findings)
    return new_result("literal", groups, case=case, step=step, seed=seed, findings=findings)
