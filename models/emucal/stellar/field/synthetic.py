"""Synthetic field stars, drawn from the default priors on a grid's own isochrones."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from emucal.errors import InputError
from emucal.stellar import priors
from emucal.stellar.bands import extinction_ratios
from emucal.stellar.distance import parallax_of
from emucal.stellar.field.priors import tabulate
from emucal.stellar.field.setting import (
    DISTANCE,
    SPECTRAL_SCATTER,
    field_priors,
    mean_extinction,
)
from emucal.stellar.grid import STRUCTURE, read_grid
from emucal.stellar.grid_runs import grid_runs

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
    runs = grid_runs(read_grid() if grid is None else grid, [*STRUCTURE, *bands])
    ragged = runs.y.reshape(len(runs), len(STRUCTURE) + len(bands), -1).mT
    curves = [own[np.isfinite(own).all(axis=1)] for own in ragged]
    places = np.repeat(runs.x, [len(own) - 1 for own in curves], axis=0)
    starts = np.vstack([own[:-1] for own in curves])
    steps = np.vstack([np.diff(own, axis=0) for own in curves])
    middle = starts[:, 0] + steps[:, 0] / 2
    chance = priors.mass_function(np.log10(middle)) * steps[:, 0].clip(min=0) / middle
    bounds = {name: (x.min(), x.max()) for name, x in zip(runs.inputs, runs.x.T, strict=True)}
    for (name, ends), x in zip(bounds.items(), places.T, strict=True):
        chance *= np.exp(tabulate(name, field_priors(bounds)[name], *ends)(x))
        # Each isochrone stands for the values nearest to it, and an end has them on one side.
        chance[np.isin(x, ends)] /= 2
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
        seen = stars[:, 3:] + modulus[:, None] + np.outer(av, extinction_ratios(bands))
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
