"""Are a cluster's intervals honest, and how quickly do they come?

    python workflows/benchmarks/cluster.py [coverage[=COUNT]] [speed] [real=FILE]

``FILE`` is the photometry of a real cluster. The speed comparison needs emcee. Times are CPU
seconds.
"""

import sys
import warnings

import numpy as np
import pandas as pd
import xarray as xr
from measure import least_ess, show, timed
from scipy.stats import norm

import emucal as ec
from emucal.stellar.grid import read_grid
from emucal.stellar.priors import PARAMETERS

BANDS = ["U", "B", "V"]
PRIORS = {"log_age": "Uniform(7.7, 10.1)", "distance_modulus": "Uniform(6, 14)"}
# Short runs, so that two hundred take minutes. Their intervals are a little too narrow.
SHORT = {"draws": 160, "tune": 40, "chains": 2, "progressbar": False}
LARGE = {"log_age": 9.55, "feh": 0.0, "distance_modulus": 9.6, "av": 0.15}


def small_cluster(unseen: xr.Dataset, seed: int) -> tuple[pd.DataFrame, dict[str, float]]:
    """Fifty stars whose parameters, binary fraction and discrepancy come from the priors."""
    rng = np.random.default_rng([seed, 1])
    # A central interval cannot contain the grid's very edge, which the prior never draws.
    inner = unseen["feh"][1:-1]
    chances = norm.pdf(inner, 0, 0.3)
    truth = {
        "log_age": rng.choice(unseen["log_age"].sel(log_age=slice(7.7, 10.1))),
        "feh": rng.choice(inner, p=chances / chances.sum()),
        "distance_modulus": rng.uniform(6, 14),
        "av": rng.exponential(1),
    }
    turn_off = float(unseen["V"].sel(feh=truth["feh"], log_age=truth["log_age"], eep=454))
    stars = ec.simulate_cluster(
        **truth,
        faint_limit=turn_off + rng.uniform(3, 6) + truth["distance_modulus"] + truth["av"],
        stars=50,
        binary_fraction=rng.beta(2, 3),
        noise_sd=rng.uniform(0.005, 0.03),
        discrepancy=True,
        grid=unseen,
        random_seed=rng,
    )
    return stars, truth


def trial(fit: xr.DataTree, unseen: xr.Dataset, seed: int, case: int) -> dict[str, float]:
    stars, truth = small_cluster(unseen, seed)
    options = {"grid": fit, "priors": PRIORS, "case": case, "random_seed": seed, **SHORT}
    result, seconds = timed(lambda: ec.fit_cluster(stars, **options))
    table, row = ec.summary(result), {"case": case, "seconds": seconds}
    for name, value in truth.items():
        row[name] = table.loc[name, "lower"] <= value <= table.loc[name, "upper"]
        row[f"sd of {name}"] = table.loc[name, "sd"]
    called = ec.cluster_members(result)["membership"] > 0.5
    return row | {"stars told right": (called == stars["true_member"]).mean()}


def held_out() -> tuple[xr.DataTree, xr.Dataset]:
    """An emulator of every other age, and the isochrones that it is not given."""
    grid = read_grid(bands=BANDS)
    fit = ec.grid_emulator(grid.isel(log_age=slice(0, None, 2)))
    return fit, grid.isel(log_age=slice(1, None, 2))


def coverage(count: str = "100") -> None:
    fit, unseen = held_out()
    rows = [trial(fit, unseen, seed, case) for seed in range(int(count)) for case in (1, 3)]
    means = pd.DataFrame(rows).groupby("case", as_index=False).mean()
    show(f"Coverage of 95% intervals, {count} clusters", means.to_dict("records"))


def speed() -> None:
    """Effective draws of the slowest of the four parameters, over the whole time taken."""
    from cluster_baseline import sample_baseline

    stars = ec.simulate_cluster(**LARGE, faint_limit=16.5, stars=500, random_seed=1)
    ec.grid_emulator()
    result, seconds = timed(lambda: ec.fit_cluster(stars, random_seed=1, progressbar=False))
    draws = [result["posterior"][name].values for name in PARAMETERS]
    runs = {"emucal, case 3": (draws, least_ess(draws), seconds)}
    (draws, size), seconds = timed(lambda: sample_baseline(stars, BANDS, LARGE, 16.5))
    runs["baseline, started at the truth"] = (draws, size, seconds)
    rows = [
        {"method": method, "seconds": seconds, "ESS": size, "ESS/s": size / seconds}
        | {k: f"{v.mean():.3f} +- {v.std():.3f}" for k, v in zip(PARAMETERS, draws, strict=True)}
        for method, (draws, size, seconds) in runs.items()
    ]
    show(f"500 stars with {LARGE}", rows)


def real(path: str) -> None:
    result, seconds = timed(lambda: ec.fit_cluster(path, random_seed=1))
    show(f"{path}, {seconds:.0f} s", ec.summary(result).reset_index().to_dict("records"))
    print(*(finding.text for finding in ec.findings_of(result)), sep="\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore", ec.EmucalWarning)
    for word in sys.argv[1:] or ["coverage", "speed"]:
        name, *arguments = word.split("=", 1)
        {"coverage": coverage, "speed": speed, "real": real}[name](*arguments)
