"""Write the example tables beside this file: ``python data/examples/make.py``."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import qmc

from emucal.simulators import oscillator
from emucal.stellar.grid import read_grid


def hypercube(count: int, inputs: int, rng: np.random.Generator) -> np.ndarray:
    return qmc.LatinHypercube(inputs, optimization="random-cd", rng=rng).random(count).round(3)


def slides(rng: np.random.Generator) -> dict[str, dict]:
    x1, x2 = (2 * np.pi * hypercube(16, 2, rng)).round(3).T
    t1, t2 = rng.uniform(0, 2 * np.pi, (2, 100)).round(3)
    x, y = np.linspace(0.5, 5.9, 10), np.sin(x1) + np.cos(x2)
    return {
        "sincos_noisy": {"x1": x1, "x2": x2, "y": rng.normal(y, 0.25)},
        "sincos_test": {"x1": t1, "x2": t2, "y": np.sin(t1) + np.cos(t2)},
        "sincos_runs": {"x": x1, "theta": x2, "y": y},
        "sincos_field": {"x": x, "y": rng.normal(np.sin(x) + np.cos(1.8), 0.25)},
    }


def poster() -> dict[str, dict]:
    theta = np.array([-1.0, 0.0, 1.0, 2.0])
    return {
        "poster_runs": {"theta": theta, "y": theta**2 + np.exp(theta / 2)},
        "poster_field": {"y": [1.6]},
    }


def curves(rng: np.random.Generator) -> dict[str, dict]:
    times, tables = np.linspace(0, 1, 21), {}
    for name, count in (("runs", 40), ("test", 15)):
        u = hypercube(count, 3, rng)
        heights = {f"height{t:g}": y for t, y in zip(times, oscillator(u, times).T, strict=True)}
        tables[f"oscillator_{name}"] = dict(zip("abc", u.T, strict=True)) | heights
    seen = rng.normal(oscillator(np.array([[0.6, 0.35, 0.45]]), times)[0], 0.05)
    return tables | {"oscillator_field": {"time": times, "height": seen}}


def stars(rng: np.random.Generator) -> dict[str, dict]:
    grid = read_grid()
    subgiant = grid.sel(feh=-0.5, log_age=8.7, eep=465)
    isochrone = grid[["mass", "B"]].sel(feh=-0.5, log_age=9.0, eep=slice(202, 707)).dropna("eep")
    table = isochrone.to_dataframe()[["mass", "B"]].astype(float).drop_duplicates("mass")
    chosen = table.index[np.linspace(0, len(table) - 1, 60).round().astype(int)]
    return {
        "subgiant": {band: [rng.normal(float(subgiant[band]), 0.02)] for band in "UBV"},
        "b_of_mass_runs": table.loc[chosen].to_dict("list"),
        "b_of_mass_test": table.drop(chosen).to_dict("list"),
    }


if __name__ == "__main__":
    streams = np.random.default_rng(1).spawn(3)
    made = slides(streams[0]) | poster() | curves(streams[1]) | stars(streams[2])
    for name, columns in made.items():
        # Late stages of a star's life differ only in the last digits of its mass.
        digits = {column: 8 if column == "mass" else 4 for column in columns}
        frame = pd.DataFrame(columns).round(digits)
        frame.to_csv(Path(__file__).with_name(f"{name}.csv"), index=False, lineterminator="\n")
