"""The figure at the top of the project's README."""

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.figure import Figure

import emucal as ec
from emucal.plots.style import PALETTE, figure
from emucal.stellar.accuracy import as_curves
from emucal.storage import settings_of
from emucal.tables import Runs
from reproduction import drawing
from reproduction.bench import SEED, case_draws

# None of these ages is among the emulator's runs.
AGES = (8.3, 8.7, 9.1, 9.5, 9.9)
LEGEND = (
    "case 1: the emulator as if exact",
    "case 2: with its error",
    "case 3: and its hyperparameters",
)


def plot_headline(fit: xr.DataTree, compared: xr.DataTree, test: Runs) -> Figure:
    made, [[whole, close, age]] = figure(1, 3, size=(4.2, 4.0))
    truth, seen = settings_of(compared)["truth"], compared["case_3/observations"]
    x = np.array([[truth["feh"], log_age] for log_age in AGES])
    predicted = ec.predict(fit, x, samples=15, random_seed=SEED)
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(AGES)))
    for row, (log_age, colour) in enumerate(zip(AGES, colours, strict=True)):
        own = predicted.isel(row=row)
        whole.plot(*diagram(own["samples"]), color=colour, linewidth=0.6, alpha=0.15)
        whole.plot(*diagram(own["mean"]), color=colour, label=f"{10 ** (log_age - 9):.1f} Gyr")
    whole.set(title="Isochrones emulated at untried ages", xlabel="B - V [mag]", ylabel="V [mag]")
    whole.legend(frameon=False, loc="lower left", fontsize="small")
    whole.invert_yaxis()

    row = AGES.index(truth["log_age"])
    drawn = close.plot(*diagram(predicted["samples"][:, row]), color=PALETTE[5], lw=0.8, alpha=0.7)
    true = as_curves(test)[np.isclose(test.x, x[row]).all(axis=1).argmax()]
    [exact] = close.plot(*diagram(predicted["mean"][row].copy(data=true)), "k", linewidth=1.4)
    star = diagram(xr.DataArray(seen["value"].values, {"output": seen["output"].values}))
    for axis in (whole, close):
        [mark] = axis.plot(*star, "*", color=PALETTE[1], markersize=16, markeredgecolor="white")
    close.set(title="The emulator knows its error", xlabel="B - V [mag]", ylabel="V [mag]")
    close.set(xlim=(-0.17, 0.25), ylim=(0.6, -0.9))
    names = ("emulator's draws", "true isochrone", "observed star")
    close.legend((drawn[0], exact, mark), names, frameon=False, loc="lower right", fontsize="small")

    drawing.cases(age, case_draws(compared, "log_age"), truth["log_age"], "log age [years]")
    age.set(
        title="The star's age carries that error", yticks=[], ylim=(0, 1.35 * age.get_ylim()[1])
    )
    age.lines[-1].set_ydata([0, 0.75])
    age.legend(age.lines, (*LEGEND, "truth"), frameon=False, loc="upper left", fontsize="small")
    return made


def diagram(magnitudes: xr.DataArray) -> tuple[np.ndarray, np.ndarray]:
    """Colour and magnitude, with a column for each curve."""
    b, v = (magnitudes.sel(output=band).values.T for band in "BV")
    return b - v, v
