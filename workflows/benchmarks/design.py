"""How many runs does an accurate posterior take: aimed at it, or in one Latin hypercube?

A damped oscillator with three inputs is observed at twelve times. For each repeat the truth, the
noise and the designs are drawn anew. A posterior is accurate when it lies within a quarter of an
sd of the simulator's own, by the Wasserstein distance between normals with their moments.

    python workflows/benchmarks/design.py [--seed N] [--repeats N]
"""

import argparse
from collections.abc import Iterator

import numpy as np
import pandas as pd
from measure import Row, run_parts
from scipy.linalg import sqrtm

import emucal as ec
from emucal.simulators import oscillator

TIMES, NOISE, ACCURATE = np.linspace(0.05, 1, 12), 0.02, 0.25
BOUNDS = dict.fromkeys("abc", (0.0, 1.0))
OUTPUTS = [f"y{k}" for k in range(len(TIMES))]
FIRST, BATCH = 10, 3
SIZES = [10, 13, 16, 19, 22, 26, 30, 35, 40, 46, 53, 61, 70, 80, 92, 106, 122, 140, 160]
MODEL = ec.PCAGP(shared=True, weights=ec.GP(kernel="squared_exponential", nugget=False))


def exact_moments(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The posterior's mean and covariance from the simulator itself, on ever finer grids."""
    lower, upper = np.zeros(3), np.ones(3)
    for _ in range(3):
        axes = lower + (np.arange(40)[:, None] + 0.5) / 40 * (upper - lower)
        x = np.stack(np.meshgrid(*axes.T), axis=-1).reshape(-1, 3)
        misfit = ((oscillator(x, TIMES) - y) ** 2).sum(axis=1) / (2 * NOISE**2)
        near, cell = x[misfit < misfit.min() + 25], (upper - lower) / 40
        lower, upper = np.clip([near.min(axis=0) - cell, near.max(axis=0) + cell], 0, 1)
    weights = np.exp(misfit.min() - misfit)
    return np.average(x, axis=0, weights=weights), np.cov(x.T, aweights=weights, ddof=0)


def distance(draws: np.ndarray, mean: np.ndarray, covariance: np.ndarray) -> float:
    """In sds of the exact posterior, as a root mean square over its axes."""
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    shape = sqrtm(np.cov(white)) - np.eye(3)
    return float(np.sqrt(((white.mean(axis=1) ** 2).sum() + (shape**2).sum()) / 3))


def runs_needed(seed: int, *, targeted: bool) -> float:
    rng = np.random.default_rng(seed)
    y = oscillator(rng.uniform(0.15, 0.85, (1, 3)), TIMES) + rng.normal(0, NOISE, len(TIMES))
    exact, observed = exact_moments(y), pd.DataFrame(y, columns=OUTPUTS)
    design = ec.first_design(BOUNDS, FIRST, random_seed=seed)
    while len(design) < SIZES[-1]:
        outputs = pd.DataFrame(oscillator(design.to_numpy(), TIMES), columns=OUTPUTS)
        runs = ec.read_runs(design.join(outputs), inputs=list(BOUNDS))
        fit = ec.emulate(runs, MODEL, method="laplace", draws=50, chains=1, random_seed=seed)
        priors = dict.fromkeys(BOUNDS, "Uniform(0, 1)")
        options = {"noise_sd": NOISE, "case": 2, "draws": 500, "chains": 2, "random_seed": seed}
        post = ec.calibrate(fit, observed, priors=priors, **options)
        draws = np.column_stack([post["posterior"][name].values.ravel() for name in BOUNDS])
        if distance(draws, *exact) < ACCURATE:
            return len(design)
        if targeted:
            more = ec.next_runs(post, BATCH, bounds=BOUNDS, random_seed=seed + len(design))
            design = pd.concat([design, more], ignore_index=True)
        else:
            design = ec.first_design(BOUNDS, SIZES[SIZES.index(len(design)) + 1], random_seed=seed)
    return np.inf


def repeats(asked: argparse.Namespace) -> Iterator[Row]:
    """The runs that an accurate posterior took."""
    counts = []
    for seed in range(asked.seed, asked.seed + asked.repeats):
        counts.append([runs_needed(seed, targeted=targeted) for targeted in (True, False)])
        yield {"seed": seed, "targeted": counts[-1][0], "Latin hypercube": counts[-1][1]}
    targeted, latin = np.transpose(counts)
    medians = {"targeted": np.median(targeted), "Latin hypercube": np.median(latin)}
    yield {"seed": "median"} | medians | {"ratio": np.median(targeted / latin)}


if __name__ == "__main__":
    run_parts(__doc__, repeats, repeats=8)
