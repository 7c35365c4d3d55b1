"""How well are isochrones predicted at ages that the emulator was not given?

It is fitted to 108 MIST isochrones and scored on the 297 between them, in U, B and V.
Coverage is that of 95% intervals at fixed EEP.

    python workflows/benchmarks/isochrones.py [--seed N]

The isochrones are real, so the seed changes only the fits. Times are CPU seconds.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import xarray as xr
from measure import Row, isolated, run_parts, timed

import emucal as ec
from emucal.stellar.accuracy import PHASES, as_curves, interpolate_linearly, isochrone_scores
from emucal.stellar.grid_runs import demo_runs
from emucal.stellar.isochrones import stellar_model
from emucal.stellar.stages import COORDINATE, register, resample
from emucal.tables import Outputs, Runs


def align(runs: Runs) -> Runs:
    """The isochrones at matched stages, as stars and clusters use them, with EEP as an output."""
    curves, eep = as_curves(runs), runs.outputs.grid("V")
    own = np.broadcast_to(eep, (len(runs), 1, len(eep)))
    y = resample(np.concatenate([curves, own], axis=1), register(runs.x, curves))
    names = [*runs.outputs.names, "eep"]
    outputs = Outputs(np.repeat(names, len(eep)), COORDINATE, np.tile(eep, len(names)), ("eep",))
    return Runs(runs.inputs, runs.x, outputs, y.reshape(len(runs), -1))


def restore(aligned: np.ndarray, eep: np.ndarray) -> np.ndarray:
    """Undo :func:`align`: curves (n, b + 1, p), the last being the EEP, at each ``eep``."""
    index = [np.interp(eep, np.sort(own), np.arange(len(own))) for own in aligned[:, -1]]
    return resample(aligned[:, :-1], np.array(index))


def scores(train: Runs, test: Runs, model: ec.PCAGP, aligned: bool, seed: int) -> Row:
    def emulate() -> xr.DataTree:
        runs = align(train) if aligned else train
        return ec.emulate(runs, model, random_seed=seed, progressbar=False)

    fit, seconds = timed(emulate)
    eep, true, found = test.outputs.grid("V"), as_curves(test), ec.predict(fit, test.x)
    mean = found["mean"].values
    if aligned:
        # At a fixed EEP this prediction is not linear, so its spread comes from draws.
        mean, rng, variance = restore(mean, eep), np.random.default_rng(seed), 0.0
        for draw in ec.emulator_of(fit).draws(64):
            [sample] = draw.sample(draw.state(test.x), 1, rng)
            variance += (restore(sample.reshape(len(test), -1, len(eep)), eep) - mean) ** 2 / 64
        inside = np.abs(true - mean) < 1.96 * np.sqrt(variance)
    else:
        inside = (found["lower"].values <= true) & (true <= found["upper"].values)
    shares = {name: inside[..., (a <= eep) & (eep <= b)].mean() for name, (a, b) in PHASES.items()}
    shares["log age 8.85-9.15"] = inside[np.abs(test.x[:, 1] - 9) < 0.16].mean()
    return isochrone_scores(test, mean.reshape(len(test), -1)) | shares | {"seconds": seconds}


def methods(asked: argparse.Namespace) -> Iterator[Row]:
    """Errors in magnitudes, and coverage by phase."""
    train, test = demo_runs()
    linear = isochrone_scores(test, interpolate_linearly(train, test.x))
    yield {"method": "linear interpolation"} | linear
    general, stellar = ec.PCAGP(weights=ec.GP(noisy=False)), stellar_model(len(train))
    for method, model, aligned in (
        ("general default", general, False),
        ("stellar_model", stellar, False),
        ("stellar_model, aligned", stellar, True),
    ):
        yield {"method": method} | isolated(scores, train, test, model, aligned, asked.seed)


if __name__ == "__main__":
    run_parts(__doc__, methods)
