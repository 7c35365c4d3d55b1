"""Step B with other noise than normal, with groups, and in a user's own model.

    python workflows/benchmarks/step_b.py [--seed N] [--data FOLDER] [--sets N]

``FOLDER/influenza`` and ``FOLDER/theophylline`` each hold ``runs.csv`` and ``obs.csv``: runs of an
SIR model with the 1978 boarding-school outbreak (British Medical Journal; R's ``outbreaks``), and
runs of a one-compartment model with R's ``Theoph``. Times are CPU seconds unless they say wall.
"""

import argparse
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from measure import Row, command, least_ess, run_parts, timed
from scipy import stats

import emucal as ec
from emucal.simulators import design, oscillator
from emucal.storage import settings_of

QUIET = {"progressbar": False}
TRUTH, TIMES = np.array([0.6, 0.35, 0.45]), np.linspace(0, 1, 200)
# Means and sds with the simulators themselves: by quadrature, and by NUTS.
INFLUENZA = {"beta": (1.733, 0.050), "gamma": (0.542, 0.043), "log dispersion": (2.24, 0.50)}
THEOPHYLLINE = [
    [-2.471, 0.541, -3.226, 0.079, 0.790, 0.218, 0.431],
    [0.046, 0.226, 0.067, 0.057, 0.181, 0.057, 0.050],
]


def against(draws: np.ndarray, mean: Any, sd: Any) -> Row:
    """The worst errors of draws (chain, draw, k), beside other means and sds."""
    return {
        "mean's error in sds": np.abs((draws.mean(axis=(0, 1)) - mean) / sd).max(),
        "sd's relative error": np.abs(draws.std(axis=(0, 1)) / sd - 1).max(),
    }


def stacked(result: Any, *names: str) -> np.ndarray:
    return np.concatenate([np.atleast_3d(result["posterior"][name].values) for name in names], 2)


def theophylline_model(fit: Any, seen: pd.DataFrame, centred: bool) -> pm.Model:
    names, subject = ["log_ke", "log_ka", "log_cl"], seen["subject"].to_numpy() - 1
    with pm.Model(coords={"input": names, "subject": range(1, 13)}) as model:
        mean = pm.Normal("mean", [-2.5, 0.5, -3.2], [0.3, 0.7, 0.3], dims="input")
        sd = pm.HalfNormal("sd", [0.2, 0.7, 0.3], dims="input")
        if centred:
            own = pm.Normal("own", mean, sd, dims=("subject", "input"))
        else:
            own = mean + sd * pm.Normal("z", dims=("subject", "input"))
        inputs = {name: own[subject, k] for k, name in enumerate(names)} | {"time": seen["time"]}
        conc = seen["dose"].to_numpy() * ec.emulated("conc", fit, inputs)
        pm.StudentT("y", nu=4, mu=conc, sigma=pm.HalfNormal("noise", 1), observed=seen["conc"])
    return model


def real(asked: argparse.Namespace) -> Iterator[Row]:
    """Case 3 from the runs, against the posteriors that the simulators themselves give."""
    folder = Path(asked.data).resolve()
    with tempfile.TemporaryDirectory() as work:
        flu, seed = folder / "influenza", f"--seed {asked.seed}"
        command(
            f"emulate {flu}/runs.csv --inputs beta,gamma --coordinate day -o fit.nc {seed}", work
        )
        priors = "--prior beta=Uniform(1,3) --prior gamma=Uniform(0.2,1)"
        line = (
            f"calibrate fit.nc {flu}/obs.csv --noise negative_binomial {priors} -o post.nc {seed}"
        )
        cost = command(line, work)
        draws = stacked(ec.load(f"{work}/post.nc"), "beta", "gamma", "dispersion")
    draws[..., 2] = np.log(draws[..., 2])
    yield {"problem": "influenza"} | against(draws, *np.transpose(list(INFLUENZA.values()))) | cost
    inputs = ["log_ke", "log_ka", "log_cl"]
    runs = ec.read_runs(folder / "theophylline/runs.csv", inputs=inputs, coordinate="time")
    fit = ec.emulate(runs, random_seed=asked.seed, **QUIET)
    for centred in (True, False):
        wall, cpu = time.perf_counter(), sum(os.times()[:4])
        model = theophylline_model(fit, pd.read_csv(folder / "theophylline/obs.csv"), centred)
        result = ec.cut(model, cores=2, random_seed=asked.seed, **QUIET)
        cost = {"wall": time.perf_counter() - wall, "CPU": sum(os.times()[:4]) - cpu}
        draws = stacked(result, "mean", "sd", "noise")
        least = least_ess(
            [
                stacked(result, "mean", "sd", "noise"),
                result["posterior/own" if centred else "posterior/z"].values,
            ]
        )
        yield {
            "problem": "theophylline",
            "centred": centred,
            **against(draws, *THEOPHYLLINE),
            "least ESS": round(least),
            **cost,
        }


def _oscillator(seed: int, runs: int = 100, times: np.ndarray = TIMES) -> Any:
    x = design(runs, 3, seed)
    table = dict(zip("abc", x.T, strict=True))
    table |= {f"y{t:.17f}": own for t, own in zip(times, oscillator(x, times).T, strict=True)}
    read = ec.read_runs(table, inputs=list("abc"), coordinate="t")
    return ec.emulate(read, random_seed=seed, **QUIET)


def speed(asked: argparse.Namespace) -> Iterator[Row]:
    """The oscillator's 200 points with normal noise, in case 3: the median of five calls."""
    fit, rng = _oscillator(asked.seed), np.random.default_rng(asked.seed)
    table = {"t": TIMES, "y": rng.normal(oscillator(TRUTH[None])[0], 0.05)}
    for pointwise in (True, False):
        solve = partial(ec.calibrate, fit, table, noise_sd=0.05, power=1, pointwise=pointwise)
        seconds = [timed(partial(solve, random_seed=k, **QUIET))[1] for k in range(5)]
        yield {"pointwise": pointwise, "seconds": np.median(seconds)}


def spikes(asked: argparse.Namespace) -> Iterator[Row]:
    """The oscillator with noise of 0.05, then with three spikes of 20 sds in its 200 points."""
    rng, fit = np.random.default_rng(asked.seed), _oscillator(asked.seed)
    clean = oscillator(TRUTH[None])[0] + 0.05 * rng.standard_normal(200)
    spiked = clean + np.isin(np.arange(200), rng.choice(200, 3, replace=False))
    for noise in ("normal", "student_t"):
        options = {"noise": noise, "noise_sd": 0.05, "power": 1, "random_seed": asked.seed, **QUIET}
        solve = partial(ec.calibrate, fit, **options)
        first, seconds = timed(partial(solve, {"t": TIMES, "y": clean}))
        before, after = stacked(first, *"abc"), stacked(solve({"t": TIMES, "y": spiked}), *"abc")
        shift = np.abs(after.mean(axis=(0, 1)) - before.mean(axis=(0, 1))) / before.std(axis=(0, 1))
        yield {"noise": noise, "largest shift in sds": shift.max(), "seconds": seconds}


def autocorrelated(asked: argparse.Namespace) -> Iterator[Row]:
    """95% intervals for fresh truths, from 100 points with AR(1) noise of 0.6 and an unknown sd."""
    rng, times = np.random.default_rng(asked.seed), np.linspace(0, 1, 100)
    fit, lags = (
        _oscillator(asked.seed, times=times),
        np.abs(np.subtract.outer(*[np.arange(100)] * 2)),
    )
    truths = rng.uniform(0.05, 0.95, (asked.sets, 3))
    data = oscillator(truths, times) + 0.05 * rng.multivariate_normal(
        np.zeros(100), 0.6**lags, asked.sets
    )
    for autocorrelation in (False, True):
        options = {
            "autocorrelation": autocorrelation,
            "draws": 250,
            "power": 1,
            "pointwise": False,
            **QUIET,
        }
        covered, start = [], time.process_time()
        for k, (truth, y) in enumerate(zip(truths, data, strict=True)):
            found = ec.summary(
                ec.calibrate(fit, {"t": times, "y": y}, random_seed=k, **options)
            ).loc[list("abc")]
            covered.append((found["lower"] < truth) & (truth < found["upper"]))
        yield {
            "autocorrelation": autocorrelation,
            "coverage": np.mean(covered),
            "seconds each": (time.process_time() - start) / asked.sets,
        }


def decay(height: Any, rate: Any, t: Any) -> np.ndarray:
    return (1 + height) * np.exp(-(1 + 3 * rate) * t)


SUBJECT, AT = np.repeat(np.arange(8), 3), np.tile([0.1, 0.4, 0.8], 8)
GROUPED = {
    "group": "subject",
    "vary": "rate",
    "noise_sd": 0.05,
    "priors": {
        "height": "Normal(0.5, 0.1)",
        "rate_mean": "Normal(0.5, 0.08)",
        "rate_sd": "HalfNormal(0.08)",
    },
    "power": 1,
    **QUIET,
}


def _decay(seed: int) -> Any:
    x = design(30, 2, seed) * 1.4 - 0.2
    table = {"height": x[:, 0], "rate": x[:, 1]} | {f"y{t}": decay(*x.T, t) for t in AT[:3]}
    runs = ec.read_runs(table, inputs=["height", "rate"], coordinate="t")
    return ec.emulate(runs, random_seed=seed, **QUIET)


def _subjects(rng: np.random.Generator) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """From the prior: the height, the population and each subject's rate; and their data."""
    height, mean, sd = rng.normal(0.5, 0.1), rng.normal(0.5, 0.08), abs(rng.normal(0, 0.08))
    rates = rng.normal(mean, sd, 8)
    y = rng.normal(decay(height, rates[SUBJECT], AT), 0.05)
    return np.append([height, mean, sd], rates), {"subject": SUBJECT, "t": AT, "y": y}


def by_hand(asked: argparse.Namespace) -> Iterator[Row]:
    """Eight subjects by ``group=``, against the same model written out for ``ec.cut``."""
    fit, table = _decay(asked.seed), _subjects(np.random.default_rng(asked.seed))[1]
    grouped, seconds = timed(lambda: ec.calibrate(fit, table, random_seed=1, cores=1, **GROUPED))
    with pm.Model():
        mean, sd = pm.Normal("rate_mean", 0.5, 0.08), pm.HalfNormal("rate_sd", 0.08)
        rate = pm.Deterministic("rate", mean + sd * pm.Normal("z", shape=8))
        inputs = {"height": pm.Normal("height", 0.5, 0.1), "rate": rate[SUBJECT], "t": AT}
        pm.Normal("y", ec.emulated("level", fit, inputs), 0.05, observed=table["y"])
        written = ec.cut(power=1, random_seed=2, **QUIET)
    first, second = (
        stacked(own, "height", "rate_mean", "rate_sd", "rate") for own in (grouped, written)
    )
    yield against(first, second.mean(axis=(0, 1)), second.std(axis=(0, 1))) | {"seconds": seconds}


def ranks(asked: argparse.Namespace) -> Iterator[Row]:
    """Simulation-based calibration of that model (Talts et al. 2018): ranks should be uniform."""
    rng, fit, shares = np.random.default_rng(asked.seed), _decay(asked.seed), []
    for k in range(2 * asked.sets):
        truth, table = _subjects(rng)
        result = ec.calibrate(fit, table, draws=200, tune=150, chains=1, random_seed=k, **GROUPED)
        shares.append(
            (stacked(result, "height", "rate_mean", "rate_sd", "rate")[0] < truth).mean(axis=0)
        )
    for name, own in zip(
        ("height", "rate_mean", "rate_sd", "rate[0]"), np.transpose(shares), strict=False
    ):
        yield {
            "parameter": name,
            "p of uniform ranks": stats.kstest(own, "uniform").pvalue,
            "coverage": (np.abs(own - 0.5) < 0.475).mean(),
        }


def many_groups(asked: argparse.Namespace) -> Iterator[Row]:
    """150 subjects, each with its own height and rate: 304 unknowns."""
    rng, subject, t = (
        np.random.default_rng(asked.seed),
        np.repeat(np.arange(150), 3),
        np.tile(AT[:3], 150),
    )
    own = rng.normal(0.5, 0.1, (2, 150))
    table = {"subject": subject, "t": t, "y": rng.normal(decay(*own[:, subject], t), 0.05)}
    fit, options = (
        _decay(asked.seed),
        {"group": "subject", "vary": ["height", "rate"], "noise_sd": 0.05},
    )
    result, seconds = timed(
        lambda: ec.calibrate(
            fit, table, draws=500, cores=1, power=1, random_seed=asked.seed, **options, **QUIET
        )
    )
    draws = stacked(result, "height", "rate")
    lower, upper = np.quantile(draws, [0.025, 0.975], axis=(0, 1))
    covered = (lower < own.ravel()) & (own.ravel() < upper)
    yield {
        "coverage": covered.mean(),
        "least ESS": round(least_ess([draws, stacked(result, "height_sd", "rate_sd")])),
        "seconds": seconds,
    }


def rough_emulator(asked: argparse.Namespace) -> Iterator[Row]:
    """Latent errors against integrated ones, as the emulator's error outgrows the noise."""
    times = np.linspace(0, 1, 30)
    for runs, noise in ((100, 0.05), (30, 0.05), (30, 0.005)):
        fit = _oscillator(asked.seed, runs, times)
        y = np.random.default_rng(asked.seed).normal(oscillator(TRUTH[None], times)[0], noise)
        options = {"power": 1, "random_seed": asked.seed, **QUIET}
        exact = ec.calibrate(fit, {"t": times, "y": y}, noise_sd=noise, **options)
        model = ec.calibration_model(exact, latent=True)
        latent, seconds = timed(partial(ec.cut, model, cores=1, **options))
        draws, found = stacked(exact, *"abc"), stacked(latent, *"abc")
        yield {
            "runs": runs,
            "noise": noise,
            "influence": settings_of(latent)["influence"],
            **against(found, draws.mean(axis=(0, 1)), draws.std(axis=(0, 1))),
            "converged": ec.findings_of(latent)[0].ok,
            "least ESS": round(least_ess([found])),
            "seconds": seconds,
        }


if __name__ == "__main__":
    warnings.simplefilter("ignore", ec.EmucalWarning)
    parts = real, speed, spikes, autocorrelated, by_hand, ranks, many_groups, rough_emulator
    run_parts(__doc__, *parts, data=Path, sets=50)
