"""The poster's Figures 1-3 and Table 1: one parameter, by the exact and the literal samplers."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

import emucal as ec
from emucal.plots.style import PALETTE, figure
from reproduction import drawing
from reproduction.bench import EXAMPLES, SEED, Bench, case_draws, plus_minus

STEPS, SHOWN = (0.1, 0.25, 0.5, 1.5), 0.5
OPTIONS = {"priors": {"theta": "Normal(0.5, 0.3)"}, "noise_sd": 0.25}


def simulator(theta: np.ndarray) -> np.ndarray:
    return theta**2 + np.exp(theta / 2)


def reproduce(bench: Bench) -> dict[str, Any]:
    results = bench.study("poster")
    bench.keep_report("poster")
    fit, exact = results["emulator"], case_draws(results["calibration-field"], "theta")
    bench.keep_figure("poster_1", plot_prior())
    bench.keep_figure("poster_2", plot_fitted(fit))
    literal = {step: {case: walk(fit, case, step) for case in exact} for step in STEPS}
    bench.keep_figure("poster_3", plot_cases(exact, literal))
    rows = {"Exact": exact} | {f"Literal, step {step}": own for step, own in literal.items()}
    return {
        "table": {
            name: {f"Case {case}": plus_minus(draws) for case, draws in own.items()}
            for name, own in rows.items()
        },
        "medians": {name: float(draws.median()) for name, draws in fit["posterior"].items()},
        "simulator": with_simulator(),
    }


def walk(fit: xr.DataTree, case: int, step: float) -> xr.DataArray:
    # Short steps need longer to forget their start.
    tune = int(100 + 5 / step**2)
    sizes = {"chains": 400, "draws": 2500, "tune": tune, "random_seed": SEED}
    seen = EXAMPLES / "poster_field.csv"
    result = ec.literal_calibration(fit, seen, case=case, step=step, **OPTIONS, **sizes)
    return result["posterior/theta"]


def with_simulator() -> dict[str, float]:
    """The posterior's moments with no emulator at all, by quadrature."""
    [y], theta = pd.read_csv(EXAMPLES / "poster_field.csv")["y"], np.linspace(-2, 3, 5001)
    weights = np.exp(-(((y - simulator(theta)) / 0.25) ** 2 + ((theta - 0.5) / 0.3) ** 2) / 2)
    mean = np.average(theta, weights=weights)
    return {"mean": mean, "sd": np.sqrt(np.average((theta - mean) ** 2, weights=weights))}


def plot_prior() -> Figure:
    theta = np.linspace(-1.5, 2.5, 200)
    normals = np.random.default_rng(SEED).standard_normal((len(theta), 6))
    made, [[axis]] = figure(size=(4.8, 3.2))
    axis.plot(theta, drawing.prior_root(theta, 2.0, 1.0) @ normals, linewidth=1)
    axis.set(xlabel="θ", ylabel="η(θ)", title="Prior realisations, β = 2 and λ = 1")
    return made


def plot_fitted(fit: xr.DataTree) -> Figure:
    theta, runs = np.linspace(-1.5, 2.5, 161), ec.emulator_of(fit).runs
    made, [[axis]] = figure(size=(4.8, 3.2))
    drawing.posterior(axis, theta, ec.predict(fit, theta, samples=8, random_seed=SEED))
    axis.plot(theta, simulator(theta), "--", color=PALETTE[1], label="simulator")
    axis.plot(runs.x, runs.y, "o", color="black", label="runs")
    axis.set(xlabel="θ", ylabel="η(θ)", title="After four runs")
    axis.legend(frameon=False, fontsize="small")
    return made


def plot_cases(
    exact: dict[int, xr.DataArray], literal: dict[float, dict[int, xr.DataArray]]
) -> Figure:
    made, [[ours, theirs], moments] = figure(2, 2, size=(4.8, 2.9))
    drawing.cases(ours, exact, 0.5, "θ")
    drawing.cases(theirs, literal[SHOWN], 0.5, "θ")
    ours.set(title="Exact", xlim=(-0.6, 1.4))
    theirs.set(title=f"Literal, step {SHOWN}", xlim=ours.get_xlim())
    for axis in (ours, theirs):
        axis.set_ylim(0, max(ours.get_ylim()[1], theirs.get_ylim()[1]))
    ours.legend(frameon=False)
    for axis, (name, statistic) in zip(
        moments, {"mean": np.mean, "sd": np.std}.items(), strict=True
    ):
        for case, colour in zip(exact, PALETTE, strict=False):
            found = [statistic(literal[step][case].values) for step in STEPS]
            axis.plot(STEPS, found, "os^"[case - 1] + "-", color=colour)
            axis.axhline(statistic(exact[case].values), color=colour, linestyle=":")
        axis.set(xscale="log", xlabel="step size (dotted: exact)", ylabel=f"literal {name} of θ")
        axis.set_xticks(STEPS, map(str, STEPS))
    return made
