"""The poster's Figure 7: a stationary and a two-layer GP along one isochrone."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import emucal as ec
from emucal.plots.style import PALETTE, figure, name_axes
from emucal.stellar.units import UNITS
from emucal.tables import Runs
from reproduction import drawing
from reproduction.bench import EXAMPLES, SEED, Bench


def reproduce(bench: Bench) -> dict[str, Any]:
    deep = bench.study("deep")["emulator"]
    runs = ec.emulator_of(deep).runs
    flat = ec.emulate(runs, ec.GP(kernel="matern52", warp=False), random_seed=SEED)
    fits = {"One layer, Matérn 5/2": flat, "Two layers": deep}
    test = ec.read_runs(EXAMPLES / "b_of_mass_test.csv", inputs="mass")
    bench.keep_figure("poster_7", plot_layers(fits, runs, test))
    table = {}
    for name, fit in fits.items():
        scores = ec.score_table(ec.validate(fit, test, random_seed=SEED)).loc["B"]
        table[name] = {
            "RMSE": scores["rmse"],
            "CRPS": scores["crps"],
            "95% intervals cover": f"{scores['coverage']:.0%}",
            "Step A": ec.findings_of(fit)[0].text,
        }
    linear = np.interp(test.x[:, 0], runs.x[:, 0], runs.y[:, 0]) - test.y[:, 0]
    return {
        "table": table,
        "runs": len(runs),
        "tests": len(test),
        "linear": np.sqrt(np.mean(linear**2)),
    }


def plot_layers(fits: dict[str, xr.DataTree], runs: Runs, test: Runs) -> Figure:
    made, rows = figure(2, 2, size=(5, 2.9), sharex="col", sharey="col")
    mass = np.unique(np.append(test.x, np.linspace(runs.x.min(), runs.x.max(), 100)))
    late = np.quantile(runs.x, 0.45)
    for (whole, zoom), (title, fit) in zip(rows, fits.items(), strict=True):
        predicted = ec.predict(fit, mass, samples=5, random_seed=SEED)
        for axis, first in ((whole, 0), (zoom, late)):
            drawing.posterior(axis, mass[mass > first], predicted.isel(row=mass > first))
            truth, seen = (own.subset(own.x[:, 0] > first) for own in (test, runs))
            axis.plot(truth.x, truth.y, color=PALETTE[1], linewidth=1, label="truth")
            axis.plot(seen.x, seen.y, ".", color="black", markersize=4, label="runs")
            name_axes(axis, "mass", "B", UNITS | {"B": "mag"})
        whole.set_title(title)
        zoom.set_title("The heaviest stars")
    rows[0, 0].legend(frameon=False, fontsize="small")
    return made
