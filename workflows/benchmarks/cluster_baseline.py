"""The plain way to fit a cluster: linear interpolation, a dense NumPy likelihood and emcee.

It is given every advantage: only four unknowns, a start at the truth, and the true fractions of
binaries and field stars. Its short run also underestimates its autocorrelation time.
"""

import emcee
import numpy as np
import pandas as pd
from scipy.interpolate import RegularGridInterpolator
from scipy.special import ndtr

from emucal.stellar.bands import extinction_law
from emucal.stellar.grid import read_grid
from emucal.stellar.priors import SCATTER, mass_function

RATIOS = np.array([0.0, 0.5, 0.65, 0.8, 0.95])
SHARES = np.array([0.7 + 0.3 * 0.42, 0.3 * 0.15, 0.3 * 0.15, 0.3 * 0.15, 0.3 * 0.13])
FIELD, WALKERS, STEPS, BURN = 0.2, 16, 250, 50


def sample_baseline(
    stars: pd.DataFrame, bands: list[str], start: dict[str, float], faint_limit: float, seed: int
) -> tuple[list[np.ndarray], float]:
    """Draws of log_age, feh, distance_modulus and av, and their least effective number."""
    grid = read_grid(bands=bands)
    table = np.stack([grid[name].values for name in ("mass", "log_teff", *bands)], axis=-1)
    isochrone = RegularGridInterpolator((grid["feh"].values, grid["log_age"].values), table)
    y, dust = stars[bands].to_numpy(), extinction_law(bands)
    sd = np.hypot(stars[f"{bands[0]}_sd"].iloc[0], SCATTER)
    field = FIELD / np.ptp(np.column_stack([y[:, -1], np.diff(y)]), axis=0).prod()

    def log_posterior(point: np.ndarray) -> float:
        log_age, feh, modulus, av = point
        if not (7.5 < log_age < 10.3 and -2 < feh < 0.5 and av > 0):
            return -np.inf
        curve = isochrone([feh, log_age])[0]
        curve = curve[np.isfinite(curve).all(axis=1)]
        mass, flux = curve[:, 0], 10 ** (-0.4 * (curve[:, 2:] + dust(av, curve[:, 1]).T))
        second = [np.interp(np.outer(RATIOS, mass), mass, own, left=0) for own in flux.T]
        model = -2.5 * np.log10(flux + np.stack(second, axis=-1)).reshape(-1, len(bands))
        model += modulus
        born = mass_function(np.log10(mass)) * np.abs(np.gradient(np.log10(mass)))
        weights = np.outer(SHARES, born).ravel() * ndtr((faint_limit - model[:, -1]) / 0.3)
        # In place: allocating arrays of this size would take longer than filling them.
        exponent = y @ (model.T / sd**2)
        exponent -= (y**2).sum(axis=1)[:, None] / (2 * sd**2)
        exponent -= (model**2).sum(axis=1) / (2 * sd**2)
        np.exp(np.maximum(exponent, -60, out=exponent), out=exponent)
        member = exponent @ (weights / weights.sum())
        member *= (1 - FIELD) / (2 * np.pi * sd**2) ** (len(bands) / 2)
        return np.log(member + field).sum() - 2 * np.log1p((feh / 0.25) ** 2 / 3) - av

    rng = np.random.default_rng(seed)
    sampler = emcee.EnsembleSampler(WALKERS, len(start), log_posterior)
    sampler.random_state = np.random.RandomState(seed).get_state()
    sampler.run_mcmc(rng.normal(list(start.values()), 0.003, (WALKERS, len(start))), STEPS)
    slowest = sampler.get_autocorr_time(discard=BURN, tol=0).max()
    return list(sampler.get_chain(discard=BURN).T), WALKERS * (STEPS - BURN) / slowest
