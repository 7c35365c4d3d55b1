"""Synthetic field stars, drawn from the default priors on a grid's own isochrones."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from emucal.errors import InputError
from emucal.stellar import priors
from emucal.stellar.alpha import iron_bounds, iron_of, metallicity, plateau_for
from emucal.stellar.bands import extinction_law
from emucal.stellar.distance import parallax_of
from emucal.stellar.field.populations import population_density
from emucal.stellar.field.priors import tabulate
from emucal.stellar.field.setting import (
    DISTANCE,
    SPECTRAL_SCATTER,
    field_priors,
    mean_extinction,
)
from emucal.stellar.grid import STRUCTURE, passbands, read_grid
from emucal.stellar.grid_runs import grid_runs
from emucal.tables import Runs

BATCH, MOST_BATCHES = 100_000, 2000


def simulate_stars(
    count: int,
    *,
    grid: xr.Dataset | None = None,
    bands: Sequence[str] = ("G", "BP", "RP"),
    sd: float = 0.02,
    parallax_sd: float = 0.03,
    between: tuple[float, float] = (6.0, 13.0),
    discrepancy: bool = True,
    random_seed: int | None = None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A magnitude-limited catalogue, and the truth about its stars.

    Parameters
    ----------
    grid : Dataset, optional
        The isochrones that the stars lie on; none is interpolated. By default the bundled ones.
    sd, parallax_sd : float
        The noise, in magnitudes and mas.
    between : pair of float
        The brightest and faintest measured magnitude in the first band.
    discrepancy : bool
        Let the stars stray from the models as :func:`fit_stars` assumes that real ones do.
    """
    rng, bands = np.random.default_rng(random_seed), list(bands)
    grid = read_grid(bands=bands) if grid is None else grid
    runs, law = grid_runs(grid, [*STRUCTURE, *bands]), extinction_law(bands, None, passbands(grid))
    ragged = runs.y.reshape(len(runs), len(STRUCTURE) + len(bands), -1).mT
    curves = [own[np.isfinite(own).all(axis=1)] for own in ragged]
    lengths = [len(own) - 1 for own in curves]
    places, chance = (part.repeat(lengths, axis=0) for part in _isochrone_chances(runs, grid))
    starts = np.vstack([own[:-1] for own in curves])
    steps = np.vstack([np.diff(own, axis=0) for own in curves])
    middle = starts[:, 0] + steps[:, 0] / 2
    chance *= priors.mass_function(np.log10(middle)) * steps[:, 0].clip(min=0) / middle
    rows: list[np.ndarray] = []
    found = 0
    while found < count:
        if len(rows) == MOST_BATCHES:
            raise InputError(f"too few stars lie between {between} to find {count}")
        taken = rng.choice(len(chance), BATCH, p=chance / chance.sum())
        stars = starts[taken] + rng.random((BATCH, 1)) * steps[taken]
        modulus = rng.normal(*DISTANCE, BATCH)
        av = rng.exponential(mean_extinction(modulus))
        scatter = priors.intrinsic_scatter(np.log10(stars[:, :1]))
        noise = np.hypot(sd, discrepancy * np.hypot(scatter, priors.zero_point_sds(bands)))
        seen = stars[:, 3:] + modulus[:, None] + law(av, stars[:, 1]).T
        seen = rng.normal(seen, noise)
        kept = (between[0] < seen[:, 0]) & (seen[:, 0] < between[1])
        rows.append(np.column_stack([places[taken], modulus, av, stars[:, :3], seen])[kept])
        found += kept.sum()
    names = [*runs.inputs, "distance_modulus", "av", "mass", "teff", "log_g"]
    table = pd.DataFrame(np.vstack(rows)[:count], columns=[*names, *bands])
    table[["teff", "log_g"]] += discrepancy * rng.normal(0, SPECTRAL_SCATTER[:2], (count, 2))
    parallax = rng.normal(parallax_of(table["distance_modulus"].to_numpy()), parallax_sd)
    errors = {f"{band}_sd": sd for band in bands}
    photometry = table[bands].assign(**errors, parallax=parallax, parallax_sd=parallax_sd)
    return photometry, table[names].assign(teff=10 ** table["teff"])


def _isochrone_chances(runs: Runs, grid: xr.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The true [Fe/H] and log age (m, 2) of each isochrone's stars, and their prior weight (m,)."""
    scaled, log_age = runs.x.T
    bounds = {name: (x.min(), x.max()) for name, x in zip(runs.inputs, runs.x.T, strict=True)}
    plateau = plateau_for(grid.attrs, bounds)
    feh, allowed = iron_of(scaled, log_age, plateau), iron_bounds(bounds, plateau)
    stretch = (metallicity(feh + 1e-6, log_age, plateau) - scaled) / 1e-6
    chance = population_density(feh, log_age) / stretch
    for (name, ends), node, x in zip(bounds.items(), runs.x.T, (feh, log_age), strict=True):
        chance *= np.exp(tabulate(name, field_priors(allowed)[name], *allowed[name])(x))
        # Each isochrone stands for the values nearest to it, and an end has them on one side.
        chance[np.isin(node, ends)] /= 2
    return np.column_stack([feh, log_age]), chance
