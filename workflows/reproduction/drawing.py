"""What several figures draw."""

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats
from matplotlib.axes import Axes

from emucal.gp.kernels import Kernel
from emucal.plots.calibration import DASHES
from emucal.plots.style import GREY, PALETTE


def prior_root(x: np.ndarray, beta: float, variance: float) -> np.ndarray:
    """Times standard normals, draws at ``x`` (n,) of a squared-exponential GP."""
    kernel = Kernel.named("squared_exponential")
    values, vectors = np.linalg.eigh(variance * kernel(x[:, None], x[:, None], np.array([beta])))
    # The symmetric root turns the same normals into like curves, whatever the length scale.
    return vectors * np.sqrt(values.clip(0)) @ vectors.T


def density(axis: Axes, draws: xr.DataArray, **style: object) -> None:
    grid, height, _ = array_stats.kde(np.ravel(draws))
    axis.plot(grid, height, **style)


def cases(axis: Axes, draws: dict[int, xr.DataArray], truth: float, name: str) -> None:
    for k, (case, values) in enumerate(draws.items()):
        density(axis, values, label=f"case {case}", color=PALETTE[k], linestyle=DASHES[k])
    axis.axvline(truth, color=GREY, linewidth=1, label="truth")
    axis.set(xlabel=name, ylabel="posterior density", ylim=(0, None))


def posterior(axis: Axes, x: np.ndarray, predicted: xr.Dataset) -> None:
    """One output's 95% interval and joint draws, from ``predict(..., samples=n)``."""
    own = predicted.isel(output=0)
    band = {"color": PALETTE[5], "alpha": 0.3, "linewidth": 0, "label": "95% interval"}
    axis.fill_between(x, own["lower"], own["upper"], **band)
    lines = axis.plot(x, own["samples"].T, color=PALETTE[0], linewidth=0.6, alpha=0.7)
    lines[0].set_label("realisations")
