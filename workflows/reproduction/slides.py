"""The slides: GP draws, the 16-run study by Metropolis and by NUTS, and a calibration."""

from typing import Any

import arviz_stats
import numpy as np
import pymc as pm
import xarray as xr
from matplotlib.figure import Figure

import emucal as ec
from emucal.emulators.gp import gp_model
from emucal.plots.style import GREY, PALETTE, figure
from emucal.priors import Prior
from reproduction import drawing
from reproduction.bench import EXAMPLES, SEED, Bench, case_draws, plus_minus

# Each hyperparameter, and the acceptance rate that the slides give for it.
THEIRS = {"β₁": 0.3244, "β₂": 0.3066, "λ": 0.3198}


def reproduce(bench: Bench) -> dict[str, Any]:
    bench.keep_figure("slides_kernel", plot_kernel())
    emulation = bench.study("slides_emulation")
    fit = emulation["emulator"]
    walked = ec.metropolis(three_parameter_model(fit), draws=3000, random_seed=SEED)
    walk, nuts = hyperparameters(walked), hyperparameters(fit)
    bench.keep_figure("slides_traces", plot_traces(walk, nuts))
    default = ec.emulate(ec.emulator_of(fit).runs, ec.GP(noisy=True), random_seed=SEED)
    test = ec.read_runs(EXAMPLES / "sincos_test.csv", inputs=["x1", "x2"])
    # The test values have no noise, so they are compared with the emulator's noise-free mean.
    predicted = {
        name: ec.predict(own, test, noise=False).isel(output=0)
        for name, own in (("The slides' model", fit), ("Default GP, noisy=True", default))
    }
    bench.keep_figure("slides_predictions", plot_predictions(test.y[:, 0], predicted))
    theta = case_draws(bench.study("slides_calibration")["calibration-field"], "theta")
    bench.keep_figure("slides_calibration", plot_calibration(theta))
    bench.keep_report("slides_calibration")
    rates = walked["sample_stats/acceptance"].mean("chain").values
    return {
        "samplers": {
            name: {"Acceptance, slides": THEIRS[name], "Acceptance, ours": float(rate)}
            | agreement(walk[name], nuts[name])
            for name, rate in zip(THEIRS, rates, strict=True)
        },
        "predictions": {name: scores(test.y[:, 0], own) for name, own in predicted.items()},
        "cases": {f"Case {case}": {"θ": plus_minus(draws)} for case, draws in theta.items()},
    }


def three_parameter_model(fit: xr.DataTree) -> pm.Model:
    """Step A's model with the precision left in it, for the slides sample that too."""
    [member] = ec.emulator_of(fit).members
    [form] = member.forms
    # Step A integrates out a prior of the family "Gamma", and samples any other.
    kept = Prior(family="sampled", live=pm.Gamma.dist(**form.priors["precision"].parameters))
    form = form.but(priors=form.priors | {"precision": kept})
    return gp_model(form, member.reduction.training(member.u, 0))


def hyperparameters(result: xr.DataTree) -> dict[str, xr.DataArray]:
    beta, precision = result["posterior/beta"], result["posterior/precision"]
    return dict(zip(THEIRS, (beta[..., 0], beta[..., 1], precision), strict=True))


def agreement(walk: xr.DataArray, nuts: xr.DataArray) -> dict[str, str]:
    error = np.hypot(*(float(arviz_stats.mcse(draws)) for draws in (walk, nuts)))
    return {
        "Metropolis": plus_minus(walk),
        "NUTS": plus_minus(nuts),
        "Gap, in Monte Carlo errors": f"{abs(float(walk.mean() - nuts.mean())) / error:.1f}",
    }


def scores(true: np.ndarray, predicted: xr.Dataset) -> dict[str, Any]:
    mean, lower, upper = (predicted[name].values for name in ("mean", "lower", "upper"))
    return {
        "Correlation": np.corrcoef(true, mean)[0, 1],
        "RMSE": np.sqrt(np.mean((true - mean) ** 2)),
        "95% intervals cover": f"{np.mean((lower <= true) & (true <= upper)):.0%}",
    }


def plot_kernel() -> Figure:
    x = np.linspace(0, 10, 300)
    normals = np.random.default_rng(SEED).standard_normal(len(x))
    made, [axes] = figure(1, 3, sharey=True)
    for axis, length in zip(axes, (0.3, 1, 3), strict=True):
        for variance in (0.25, 1, 4):
            draw = drawing.prior_root(x, 0.5 / length**2, variance) @ normals
            axis.plot(x, draw, label=f"σ² = {variance}")
        axis.set(title=f"length scale {length}", xlabel="x")
    axes[0].set_ylabel("f(x)")
    axes[-1].legend(frameon=False)
    return made


def plot_traces(walk: dict[str, xr.DataArray], nuts: dict[str, xr.DataArray]) -> Figure:
    made, (traces, densities) = figure(2, 3, size=(3.6, 2.3))
    for name, trace, axis in zip(walk, traces, densities, strict=True):
        trace.plot(walk[name].values[0], linewidth=0.4)
        trace.set(xlabel="sweep of the first chain", ylabel=name)
        drawing.density(axis, walk[name], label="Metropolis")
        drawing.density(axis, nuts[name], label="NUTS", linestyle="--")
        axis.set(xlabel=name, ylabel="posterior density", ylim=(0, None))
    densities[0].legend(frameon=False)
    return made


def plot_predictions(true: np.ndarray, predicted: dict[str, xr.Dataset]) -> Figure:
    made, [axes] = figure(1, 2, size=(4.4, 3.6), sharey=True)
    for axis, (title, own) in zip(axes, predicted.items(), strict=True):
        axis.vlines(true, own["lower"], own["upper"], color=PALETTE[5], linewidth=0.6)
        axis.plot(true, own["mean"], ".")
        axis.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
        axis.set(title=title, xlabel="true sin(x₁) + cos(x₂)")
    axes[0].set_ylabel("predicted, with 95% interval")
    return made


def plot_calibration(theta: dict[int, xr.DataArray]) -> Figure:
    made, [[axis]] = figure(size=(6, 3.2))
    drawing.cases(axis, theta, 1.8, "θ")
    axis.legend(frameon=False)
    return made
