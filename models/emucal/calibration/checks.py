"""Ask of a posterior whether the data fit, whether the runs cover it, and what was learned."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import betaincc, chdtrc

from emucal.calibration.likelihood import DISCREPANCY_KERNEL, Likelihood
from emucal.calibration.problem import Problem
from emucal.calibration.response import inputs_at
from emucal.calibration.sites import Sites
from emucal.calibration.spacing import far_from_runs
from emucal.emulators.draw import root_of
from emucal.emulators.emulator import Emulator
from emucal.findings import Finding
from emucal.folds import some_rows

# A check fails below this posterior predictive probability.
THRESHOLD = 0.005
PATTERNS = (3, 12)
INFORMED = 0.7


class Checked(NamedTuple):
    replicates: np.ndarray  # (draws, N) of the observations
    size: float  # the probability of residuals so large
    pattern: float  # and of ones so smooth


def check_fit(
    likelihood: Likelihood, rows: np.ndarray, outer: np.ndarray, rng: np.random.Generator
) -> Checked:
    """Posterior predictive checks at the draws ``rows`` (S, P) with their outer indices.

    At a posterior draw, whitened residuals are standard normal if the model holds (Johnson
    2007), so their sum of squares and their projection on smooth patterns are chi-squared.
    """
    problem = likelihood.problem
    count, patterns = len(problem.site_of), _patterns(problem.sites)
    orders = np.setdiff1d(np.minimum(PATTERNS, patterns.shape[1]), [0])
    full = None if problem.noise_covariance is None else root_of(problem.noise_covariance)
    replicates, sizes, smooth = [], [], []
    for row, index in zip(rows, outer.tolist(), strict=True):
        values = problem.named(row[None])
        noise = likelihood.pooled(values)
        normal = likelihood.at_sites(values, index, noise)
        total = (normal.terms(noise.value)[1] + noise.distance)[0]
        sizes.append(chdtrc(count, total))
        solved = normal.solve(patterns[None])[0]
        along, inner = (noise.value - normal.mean)[0] @ solved, patterns.T @ solved
        white = np.linalg.solve(np.linalg.cholesky((inner + inner.T) / 2), along)
        powers = np.cumsum(white**2)[orders - 1]
        # An inferred noise grows to hide the pattern's size, but cannot hide its share.
        share = betaincc(orders / 2, (count - orders) / 2, np.minimum(powers / total, 1.0))
        smooth.append(share if problem.noise_levels else chdtrc(orders, powers))
        errors = rng.standard_normal(count)
        errors = (
            errors * np.sqrt(likelihood.noise_variance(values)[0])
            if full is None
            else full @ errors
        )
        system = likelihood.at_sites(values, index, None).sample(rng)[0]
        replicates.append(system[problem.site_of] + errors)
    pattern = np.mean(smooth, axis=0).min(initial=1.0) * max(len(orders), 1)
    return Checked(np.array(replicates), float(np.mean(sizes)), min(float(pattern), 1.0))


def _patterns(sites: Sites) -> np.ndarray:
    """(U, k) the shapes that a smooth discrepancy would most likely take, likeliest first."""
    some = some_rows(len(sites), 300)
    axes = sites.axes / np.maximum(np.ptp(sites.axes, axis=0), 1e-12)
    alike = sites.series_name[:, None] == sites.series_name[some]
    kernel = alike * DISCREPANCY_KERNEL(axes, axes[some], np.full(axes.shape[1], 10.0))
    values, vectors = np.linalg.eigh(kernel[some])
    count = min(max(PATTERNS), len(sites) // 3, int((values > 1.01).any() * (values > 1e-6).sum()))
    return np.linalg.qr(kernel @ vectors[:, ::-1][:, :count])[0] * sites.spread[:, None]


def judge_fit(problem: Problem, checked: Checked, rows: np.ndarray) -> Finding:
    values = problem.named(rows)
    remedy = "Check the units, the noise and the priors' ranges"
    if not problem.discrepancy:
        remedy += "; if they are right, the data call for a discrepancy term"
    if checked.size < THRESHOLD:
        text = f"No allowed input reproduces the observations (p = {checked.size:.1g})."
        return Finding("fit", text, f"The posterior is not to be trusted. {remedy}.")
    if checked.pattern < THRESHOLD:
        text = f"The residuals are smoother than noise would be (p = {checked.pattern:.1g})."
        return Finding("fit", text, f"The posterior is biased. {remedy}.")
    spread = problem.sites.spread[problem.site_of]
    for name, unit in problem.noise_levels:
        if np.quantile(values[name], 0.1) * (unit / spread).max() > 1:
            text = "Only a noise larger than the runs' whole spread explains the observations."
            return Finding("fit", text, f"{remedy}.")
    return Finding("fit", f"The observations fit (p = {min(checked.size, checked.pattern):.2f}).")


def judge_range(problem: Problem, rows: np.ndarray, prior: np.ndarray) -> Finding:
    """Whether the emulator was asked only about inputs that its runs cover."""
    posterior, before = (
        inputs_at(problem.sites, problem.named(draws[some_rows(len(draws), 500)]))
        for draws in (rows, prior)
    )
    return judge_inputs(problem.emulator, posterior, before, problem.free)


def judge_inputs(
    emulator: Emulator, posterior: np.ndarray, prior: np.ndarray | None, free: Iterable[str]
) -> Finding:
    """The same, from the emulator's inputs (S, m, d) at draws of the posterior and the prior."""
    for label, x, most in (("posterior", posterior, 0.1), ("prior", prior, 0.25)):
        shares = np.zeros(1) if x is None else emulator.outside(x).any(axis=1).mean(axis=0)
        if shares.max() > most:
            name = emulator.runs.inputs[shares.argmax()]
            text = f"{shares.max():.0%} of the {label} of {name} lies outside the runs"
            if name not in free:
                text = f"The given {name} lies outside the runs"
            advice = f"Add runs there, or keep {name} within their range."
            return Finding("emulator", f"{text}, where the emulator extrapolates.", advice)
    points = posterior.reshape(-1, posterior.shape[-1])
    far = far_from_runs(emulator, points[some_rows(len(points), 500)]).mean()
    if far > 0.25:
        return Finding(
            "emulator",
            f"{far:.0%} of the posterior lies far from every run, although each input is within "
            "its own range: no run combines the inputs in this way.",
            "Add runs there; next_runs (emucal next-runs) proposes them.",
        )
    return Finding("emulator", "The posterior lies among the runs.")


def judge_information(
    posterior: Mapping[str, np.ndarray], prior: Mapping[str, np.ndarray], names: Iterable[str]
) -> Finding:
    """Compare the widths of the draws of ``names``. Those that are fixed are passed over."""

    def width(draws: np.ndarray) -> float:
        return float(np.ptp(np.quantile(draws, [0.1, 0.9])))

    ratios = {k: width(posterior[k]) / width(prior[k]) for k in names if width(prior[k])}
    informed = ", ".join(f"{k} ({ratio:.2g})" for k, ratio in ratios.items() if ratio < INFORMED)
    rest = ", ".join(name for name, ratio in ratios.items() if ratio >= INFORMED)
    sentences = []
    if informed:
        sentences.append(f"Informed, with the posterior's width over the prior's: {informed}.")
    if rest:
        sentences.append(f"About as wide as the prior: {rest}.")
    return Finding("informed", " ".join(sentences) or "All these parameters were fixed.")
