"""Are field stars' intervals honest, and how quickly do they come?

    python workflows/benchmarks/stars.py [--seed N] [--catalogue N] [--photometry FILE] [PART ...]

``FILE``, for the part ``real``, is the table of Gaia benchmark stars (Soubiran et al. 2023) with
UBV photometry, or the 10 pc sample. The part ``speed`` needs emcee. Times are CPU seconds.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from measure import Row, command, empty_caches, isolated, run_parts, timed

import emucal as ec
from emucal.stellar import priors
from emucal.stellar.alpha import iron_of, metallicity
from emucal.stellar.bands import extinction_law
from emucal.stellar.distance import parallax_of
from emucal.stellar.field.populations import population_density
from emucal.stellar.field.posterior import EFFECTIVE_DRAWS
from emucal.stellar.field.setting import DISTANCE, RESULTS, mean_extinction
from emucal.stellar.grid import read_grid

BANDS = ["G", "BP", "RP"]
WALKERS, MOST_STEPS = 32, 4000
# How many stars emucal is timed on, and how many of them the baseline is.
TIMED, COMPARED = 5000, 20


def coverage(asked: argparse.Namespace) -> Iterator[Row]:
    """Coverage of 95% intervals for 1,000 stars, on isochrones that the emulator is not given."""
    grid = read_grid(bands=[*BANDS, "J", "Ks"])
    fit = ec.grid_emulator(grid.isel(log_age=slice(0, None, 2)))
    unseen = grid.isel(log_age=slice(1, None, 2))
    cases = {
        "Gaia": {},
        "Gaia and 2MASS": {"bands": [*BANDS, "J", "Ks"]},
        "no parallax": {"parallax_sd": np.nan},
        "0.005 mag, exact models": {"sd": 0.005, "discrepancy": False},
    }
    for seed, (label, options) in enumerate(cases.items(), asked.seed):
        stars, truth = ec.simulate_stars(1000, grid=unseen, random_seed=seed, **options)
        table = ec.fit_stars(stars, grid=fit, discrepancy=options.get("discrepancy", True))
        inside = {n: truth[n].between(table[f"{n}_lower"], table[f"{n}_upper"]) for n in RESULTS}
        shares = pd.DataFrame(inside | {"flagged": table["flag"] != ""}).mean()
        yield {"data": label} | shares.to_dict()


def benchmark_stars(asked: argparse.Namespace) -> Iterator[Row]:
    """Coverage allows for the reference's error."""
    known, withheld = pd.read_csv(asked.photometry), ["teff", "logg", "fe_h"]
    table = ec.fit_stars(asked.photometry, ignore=withheld, random_seed=asked.seed)
    dwarf = known["logg"] >= 3.5
    groups = {"all": known["logg"].notna(), "dwarfs": dwarf, "giants": ~dwarf}
    for name, column in (("teff", "teff"), ("log_g", "logg")):
        error = table[name] - known[column]
        limit = table[f"{name}_lower"].where(error > 0, table[f"{name}_upper"])
        inside = error.abs() < np.hypot(table[name] - limit, 1.96 * known[f"e_{column}"])
        for label, rows in groups.items():
            typical = error.abs().fillna(np.inf)[rows].median()
            yield {
                name: label,
                "stars": rows.sum(),
                "error": typical,
                "coverage": inside[rows].mean(),
            }
    yield {"flagged": (table["flag"] != "").sum()}


def nearby(asked: argparse.Namespace) -> Iterator[Row]:
    """The 10 pc sample, whose bands are mixed and partly saturated. Procyon's mass is 1.48."""
    known = pd.read_csv(asked.photometry)
    table = ec.fit_stars(asked.photometry, random_seed=asked.seed)
    yield table["flag"][known["OBJ_CAT"].isin(["*", "LM", "LM?"])].value_counts().to_dict()
    procyon = table[known["COMMON_NAME"] == "Procyon A"]
    yield from procyon[["mass", "mass_lower", "mass_upper", "discounted"]].to_dict("records")


def real(asked: argparse.Namespace) -> Iterator[Row]:
    """Real stars from photometry and parallax alone."""
    is_nearby = "OBJ_CAT" in pd.read_csv(asked.photometry, nrows=0)
    return nearby(asked) if is_nearby else benchmark_stars(asked)


class Baseline:
    """Linear interpolation at fixed EEP, and a likelihood that sums over every EEP."""

    def __init__(self, grid: xr.Dataset) -> None:
        self.axes = grid["log_age"].values, grid["feh"].values
        self.table = (
            grid[["mass", "log_teff", *BANDS]]
            .to_dataarray()
            .transpose("log_age", "feh", ...)
            .values
        )
        self.dust, self.offsets = extinction_law(BANDS), priors.zero_point_sds(BANDS)
        iron = iron_of(-2.0, priors.OLDEST), 0.5
        self.low, self.high = np.array([(7.5, priors.OLDEST), iron, (-5, 25), (0, 10)]).T

    def log_posterior(self, rows: np.ndarray, star: pd.Series) -> np.ndarray:
        age, feh, modulus, av = rows.clip(self.low, self.high - 1e-9).T
        scaled = metallicity(feh, age)
        (i, s), (j, t) = (
            np.divmod((x - axis[0]) / (axis[1] - axis[0]), 1)
            for x, axis in zip((age, scaled.clip(min=-2)), self.axes, strict=True)
        )
        i, j, s, t = i.astype(int), j.astype(int), s[:, None, None], t[:, None, None]
        a, b = ((1 - s) * self.table[i, k] + s * self.table[i + 1, k] for k in (j, j + 1))
        curves = (1 - t) * a + t * b
        log_mass = np.log10(curves[:, 0])
        weights = priors.mass_function(log_mass) * np.gradient(log_mass, axis=1).clip(min=0)
        variance = priors.intrinsic_scatter(log_mass)[:, None] ** 2
        variance = variance + (self.offsets**2 + star["G_sd"] ** 2)[:, None]
        seen = curves[:, 2:] + self.dust(av[:, None], curves[:, 1]).swapaxes(0, 1)
        shifted = star.to_numpy()[:3] - modulus[:, None]
        terms = (shifted[..., None] - seen) ** 2 / variance + np.log(variance)
        total = np.nansum(weights * np.exp(-terms.sum(axis=1) / 2), axis=1)
        usual = mean_extinction(modulus)
        squares = ((modulus - DISTANCE[0]) / DISTANCE[1]) ** 2
        squares += ((parallax_of(modulus) - star["parallax"]) / star["parallax_sd"]) ** 2
        prior = -squares / 2 + np.log(population_density(feh, age)) - av / usual
        allowed = ((self.low <= rows) & (rows <= self.high)).all(axis=1) & (scaled >= -2)
        return np.where(allowed, np.log(total + 1e-300) + prior - np.log(usual), -np.inf)

    def fit(self, star: pd.Series, start: pd.Series, rng: np.random.Generator) -> np.ndarray:
        """Draws, as many as emucal's least effective number. It is handed the truth to start at."""
        import emcee

        sampler = emcee.EnsembleSampler(WALKERS, 4, self.log_posterior, args=[star], vectorize=True)
        sampler.random_state = np.random.RandomState(rng.integers(2**31)).get_state()
        state = start[list(priors.PARAMETERS)].to_numpy() + rng.normal(0, 0.01, (WALKERS, 4))
        state = np.abs(np.minimum(state, 2 * self.high - state) - self.low) + self.low
        state = sampler.run_mcmc(state, 200, store=False)
        while sampler.iteration < MOST_STEPS:
            state = sampler.run_mcmc(state, 200)
            size = WALKERS * sampler.iteration / sampler.get_autocorr_time(tol=0).max()
            if size >= EFFECTIVE_DRAWS:
                break
        return sampler.get_chain(flat=True)


def with_emucal(stars: pd.DataFrame, seed: int) -> Row:
    table, seconds = timed(lambda: ec.fit_stars(stars, random_seed=seed, progressbar=False))
    return {"stars/s": len(stars) / seconds, "medians": table[list(priors.PARAMETERS)].to_numpy()}


def with_baseline(stars: pd.DataFrame, truth: pd.DataFrame, seed: int) -> Row:
    baseline, rng, rows = Baseline(read_grid()), np.random.default_rng(seed), range(len(stars))
    draws, seconds = timed(lambda: [baseline.fit(stars.iloc[k], truth.iloc[k], rng) for k in rows])
    return {"stars/s": len(stars) / seconds, "draws": draws}


def speed(asked: argparse.Namespace) -> Iterator[Row]:
    """Stars a second, with three bands and a parallax."""
    stars, truth = ec.simulate_stars(TIMED, random_seed=asked.seed)
    ec.grid_emulator()
    ours = isolated(with_emucal, stars, asked.seed)
    theirs = isolated(with_baseline, stars[:COMPARED], truth[:COMPARED], asked.seed)
    pairs = zip(ours.pop("medians")[:COMPARED], theirs.pop("draws"), strict=True)
    apart = [(np.median(draws, axis=0) - medians) / draws.std(axis=0) for medians, draws in pairs]
    yield {"method": "emucal"} | ours
    yield {"method": "baseline, started at the truth"} | theirs
    yield {
        "ratio": ours["stars/s"] / theirs["stars/s"],
        "typical gap between medians, in sds": np.median(np.abs(apart)),
    }


def commands(asked: argparse.Namespace) -> Iterator[Row]:
    """The whole command: with empty caches, then again, then on ten times the stars."""
    stars = ec.simulate_stars(asked.catalogue, random_seed=asked.seed)[0]
    tenth = len(stars) // 10
    with empty_caches(), tempfile.TemporaryDirectory() as folder:
        for use, count in (("first", tenth), ("second", tenth), ("third", len(stars))):
            stars[:count].to_csv(Path(folder, "in.csv"), index=False)
            yield {"use": use, "stars": count} | command("stars in.csv -o out.csv", folder)


if __name__ == "__main__":
    run_parts(__doc__, coverage, speed, commands, real, catalogue=10_000, photometry=Path)
