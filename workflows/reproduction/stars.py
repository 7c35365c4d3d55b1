"""The poster's Figures 4-6, with our default emulator beside them, and the headline figure."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

import emucal as ec
from emucal.plots.style import PALETTE, figure, name_axes
from emucal.plots.validation import plot_runs
from emucal.stellar.accuracy import interpolate_linearly, isochrone_scores
from emucal.stellar.grid_runs import demo_runs
from emucal.stellar.units import units_of
from emucal.tables import Runs
from reproduction.bench import Bench
from reproduction.headline import plot_headline


def reproduce(bench: Bench) -> dict[str, Any]:
    theirs, ours = bench.study("isochrones_poster"), bench.study("isochrones")
    fits = {"The poster's": theirs["emulator"], "Our default": ours["emulator"]}
    checks = [theirs["validation-leave_one_out"], ours["validation-leave_one_out"]]
    errors = {
        name: check["by_run/output_rmse"].sel(output="B").values
        for name, check in zip(fits, checks, strict=True)
    }
    runs, test = demo_runs()
    bench.keep_figure("poster_4", plot_runs(theirs["emulator"], units=units_of(runs)))
    basis, share = b_basis(theirs["emulator"])
    bench.keep_figure("poster_5", plot_basis(runs, basis))
    bench.keep_figure("poster_6", plot_maps(ec.emulator_of(theirs["emulator"]).runs, errors))
    bench.keep_figure(
        "headline", plot_headline(ours["emulator"], ours["calibration-subgiant"], test)
    )
    linear = isochrone_scores(test, interpolate_linearly(runs, test.x))
    table = {name: score(fit, errors[name], test) for name, fit in fits.items()}
    blank = dict.fromkeys(table["Our default"], "")
    table["Linear interpolation"] = blank | columns(linear)
    return {"runs": len(runs), "tests": len(test), "share": share, "table": table}


def columns(scores: dict[str, float]) -> dict[str, float]:
    return {
        "B RMSE": scores["B"],
        "B-V RMSE": scores["B-V"],
        "Curve distance": scores["distance"],
    }


def score(fit: xr.DataTree, errors: np.ndarray, test: Runs) -> dict[str, Any]:
    predicted = ec.predict(fit, test, draws=8)
    mean, lower, upper = (
        predicted[k].values.reshape(test.y.shape) for k in ("mean", "lower", "upper")
    )
    covered = ((lower <= test.y) & (test.y <= upper))[~test.missing]
    return {
        "Components": str(len(ec.emulator_of(fit).members[0].reduction.basis)),
        "Leave-one-out B RMSE": np.sqrt(np.mean(errors**2)),
        **columns(isochrone_scores(test, mean)),
        "95% intervals cover": f"{covered.mean():.0%}",
    }


def b_basis(fit: xr.DataTree) -> tuple[np.ndarray, float]:
    """The B band's unit basis vectors (K, eep), and their share of its variance."""
    emulator = ec.emulator_of(fit)
    band, reduction = emulator.runs.outputs.columns["B"], emulator.members[0].reduction
    basis = reduction.basis[:, band]
    share = (reduction.weights @ basis).var(axis=0).sum() / np.nanvar(
        emulator.runs.y[:, band], 0
    ).sum()
    basis = basis[basis.any(axis=1)]
    return basis / np.linalg.norm(basis, axis=1, keepdims=True), float(share)


def plot_basis(runs: Runs, basis: np.ndarray) -> Figure:
    eep, curves = runs.outputs.grid("B"), runs.y[:, runs.outputs.columns["B"]]
    made, [[left, middle, right]] = figure(1, 3)
    left.plot(eep, curves.T, color=PALETTE[0], linewidth=0.3)
    middle.plot(eep, np.nanmean(curves, axis=0))
    middle.sharey(left)
    for axis, title in ((left, "Runs"), (middle, "Mean")):
        name_axes(axis, "eep", "B", units_of(runs))
        axis.set_title(title)
    right.plot(eep, basis.T, label=[f"k = {k + 1}" for k in range(len(basis))])
    right.set(title="Basis vectors", xlabel="eep", ylabel="loading")
    right.legend(frameon=False, fontsize="small")
    return made


def plot_maps(runs: Runs, errors: dict[str, np.ndarray]) -> Figure:
    made, [axes] = figure(1, 2, size=(5, 3.4), sharey=True)
    both = np.concatenate(list(errors.values()))
    scale = LogNorm(both.min(), both.max())
    for axis, (title, rmse) in zip(axes, errors.items(), strict=True):
        dots = axis.scatter(*runs.x.T[::-1], c=rmse, norm=scale, s=230, marker="s")
        name_axes(axis, "log_age", "feh", units_of(runs))
        axis.set_title(title)
    ticks = LogLocator(subs=(1, 2, 5))
    label = "leave-one-out RMSE in B [mag]"
    made.colorbar(dots, ax=list(axes), label=label, ticks=ticks, format="{x:g}").minorticks_off()
    return made
