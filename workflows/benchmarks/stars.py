"""Are field stars' intervals honest, and how quickly do they come?

    python workflows/benchmarks/stars.py [coverage] [speed] [scaling] [real=FILE]

``FILE`` is the table of Gaia benchmark stars (Soubiran et al. 2023) with UBV photometry.
The speed comparison needs emcee. Times are CPU seconds.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from measure import command

import emucal as ec
from emucal.stellar import priors
from emucal.stellar.bands import extinction_ratios
from emucal.stellar.distance import parallax_of
from emucal.stellar.field.posterior import EFFECTIVE_DRAWS
from emucal.stellar.field.setting import DISTANCE, OLDEST, RESULTS, mean_extinction
from emucal.stellar.grid import read_grid

BANDS = ["G", "BP", "RP"]
WALKERS, MOST_STEPS = 32, 4000


# The command reports its own peak memory (on Linux): getrusage would inherit this process's.
def coverage() -> None:
    """Stars on the isochrones at every other age, which the emulator is not given."""
    grid, found = read_grid(bands=[*BANDS, "J", "Ks"]), {}
    fit = ec.grid_emulator(grid.isel(log_age=slice(0, None, 2)))
    unseen = grid.isel(log_age=slice(1, None, 2))
    cases = {
        "Gaia": {},
        "Gaia and 2MASS": {"bands": [*BANDS, "J", "Ks"]},
        "no parallax": {"parallax_sd": np.nan},
        "0.005 mag, exact models": {"sd": 0.005, "discrepancy": False},
    }
    for seed, (label, options) in enumerate(cases.items()):
        stars, truth = ec.simulate_stars(1000, grid=unseen, random_seed=seed, **options)
        table = ec.fit_stars(stars, grid=fit, discrepancy=options.get("discrepancy", True))
        inside = {n: truth[n].between(table[f"{n}_lower"], table[f"{n}_upper"]) for n in RESULTS}
        found[label] = 100 * pd.DataFrame(inside | {"flagged": table["flag"] != ""}).mean()
    print("Coverage of 95% intervals, 1,000 stars each", pd.DataFrame(found).T.round(1), sep="\n")


def real(path: str) -> None:
    """From photometry and parallax alone. Intervals are widened by the reference's own error."""
    known, table = pd.read_csv(path), ec.fit_stars(path, ignore=["teff", "logg", "fe_h"])
    groups = {"all": known["logg"] > -9, "dwarfs": known["logg"] >= 3.5}
    groups["giants"] = ~groups["dwarfs"]
    for name, column in (("teff", "teff"), ("log_g", "logg")):
        error = table[name] - known[column]
        reach = (
            table[name] - table[f"{name}_lower"].where(error > 0, table[f"{name}_upper"])
        ).abs()
        inside = error.abs() < np.hypot(reach, 1.96 * known[f"e_{column}"])
        for label, rows in groups.items():
            typical = error.abs().fillna(np.inf)[rows].median()
            print(f"{name}, {rows.sum()} {label}: error {typical:.3g}, {inside[rows].mean():.0%}")
    print("Flagged:", (table["flag"] != "").sum())


class Baseline:
    """Linear interpolation at fixed EEP, and a likelihood that sums over every EEP."""

    def __init__(self, grid: xr.Dataset) -> None:
        self.axes = grid["log_age"].values, grid["feh"].values
        self.table = grid[["mass", *BANDS]].to_dataarray().transpose("log_age", "feh", ...).values
        self.ratios, self.offsets = extinction_ratios(BANDS), priors.zero_point_sds(BANDS)
        self.low, self.high = np.array([(7.5, OLDEST), (-2, 0.5), (-5, 25), (0, 10)]).T

    def log_posterior(self, rows: np.ndarray, star: pd.Series) -> np.ndarray:
        age, feh, modulus, av = rows.clip(self.low, self.high - 1e-9).T
        (i, s), (j, t) = (
            np.divmod((x - axis[0]) / (axis[1] - axis[0]), 1)
            for x, axis in zip((age, feh), self.axes, strict=True)
        )
        i, j, s, t = i.astype(int), j.astype(int), s[:, None, None], t[:, None, None]
        a, b = ((1 - s) * self.table[i, k] + s * self.table[i + 1, k] for k in (j, j + 1))
        curves = (1 - t) * a + t * b
        log_mass = np.log10(curves[:, 0])
        weights = priors.mass_function(log_mass) * np.gradient(log_mass, axis=1).clip(min=0)
        variance = priors.intrinsic_scatter(log_mass)[:, None] ** 2
        variance = variance + (self.offsets**2 + star["G_sd"] ** 2)[:, None]
        shifted = star.to_numpy()[:3] - modulus[:, None] - np.outer(av, self.ratios)
        terms = (shifted[..., None] - curves[:, 1:]) ** 2 / variance + np.log(variance)
        total = np.nansum(weights * np.exp(-terms.sum(axis=1) / 2), axis=1)
        usual = mean_extinction(modulus)
        squares = ((age - 10) / 0.7) ** 2 + ((modulus - DISTANCE[0]) / DISTANCE[1]) ** 2
        squares += ((parallax_of(modulus) - star["parallax"]) / star["parallax_sd"]) ** 2
        prior = -squares / 2 - 2 * np.log1p(((feh + 0.1) / 0.25) ** 2 / 3) - av / usual
        allowed = ((self.low <= rows) & (rows <= self.high)).all(axis=1)
        return np.where(allowed, np.log(total + 1e-300) + prior - np.log(usual), -np.inf)

    def fit(self, star: pd.Series, start: pd.Series, rng: np.random.Generator) -> np.ndarray:
        """Draws, as many as emucal's least effective number. It is handed the truth to start at."""
        import emcee

        sampler = emcee.EnsembleSampler(WALKERS, 4, self.log_posterior, args=[star], vectorize=True)
        state = start[list(priors.PARAMETERS)].to_numpy() + rng.normal(0, 0.01, (WALKERS, 4))
        state = np.abs(np.minimum(state, 2 * self.high - state) - self.low) + self.low
        state = sampler.run_mcmc(state, 200, store=False)
        while sampler.iteration < MOST_STEPS:
            state = sampler.run_mcmc(state, 200)
            size = WALKERS * sampler.iteration / sampler.get_autocorr_time(tol=0).max()
            if size >= EFFECTIVE_DRAWS:
                break
        return sampler.get_chain(flat=True)


def speed() -> None:
    stars, truth = ec.simulate_stars(5000, random_seed=1)
    fit, start = ec.grid_emulator(), time.process_time()
    table = ec.fit_stars(stars, grid=fit)
    ours = len(stars) / (time.process_time() - start)
    baseline, rng, start = Baseline(read_grid()), np.random.default_rng(1), time.process_time()
    draws = [baseline.fit(stars.iloc[k], truth.iloc[k], rng) for k in range(20)]
    theirs = len(draws) / (time.process_time() - start)
    apart = [
        (np.median(own, axis=0) - table.loc[k, list(priors.PARAMETERS)]) / own.std(axis=0)
        for k, own in enumerate(draws)
    ]
    print(f"Stars a second: {ours:.0f}, baseline {theirs:.2f}, {ours / theirs:.0f} times")
    print(f"Their medians differ by {np.median(np.abs(apart)):.2f} sd, typically")


def scaling() -> None:
    """The whole command, in a process of its own."""
    ec.grid_emulator()
    stars = ec.simulate_stars(10_000, random_seed=2)[0]
    with tempfile.TemporaryDirectory() as folder:
        for copies in (1, 10):
            pd.concat([stars] * copies).to_csv(Path(folder, "in.csv"), index=False)
            print(copies * len(stars), command("stars in.csv -o out.csv", folder), flush=True)


if __name__ == "__main__":
    pd.set_option("display.width", 200, "display.max_columns", 20)
    parts = {"coverage": coverage, "speed": speed, "scaling": scaling, "real": real}
    for argument in sys.argv[1:] or ["coverage", "speed", "scaling"]:
        part, *files = argument.split("=", 1)
        parts[part](*files)
