"""ArviZ's plots of draws, as plain figures."""

import warnings
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from emucal.calibration.compare import each_number
from emucal.plots.style import PALETTE, Units, label

MAX_VARIABLES = 9
MAX_PAIRS = 6


def scalars(group: xr.DataTree | xr.Dataset, units: Units = None) -> xr.Dataset:
    """A group's draws as one variable for each number that varies, named for display."""
    found = {
        name: (("chain", "draw"), values)
        for name, values in each_number(group).items()
        if np.ptp(values) > 0
    }
    coords = {dim: group[dim].values for dim in ("chain", "draw")}
    return xr.Dataset({label(name, units): values for name, values in found.items()}, coords)


def _draw(
    kind: str, groups: dict[str, xr.Dataset], size: tuple[float, float], **options: Any
) -> Figure:
    import arviz_plots
    from matplotlib import pyplot, rcsetup

    plot = getattr(arviz_plots, f"plot_{kind}")
    with (
        pyplot.rc_context({"axes.prop_cycle": rcsetup.cycler(color=PALETTE)}),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        layout = {"figsize": size, "layout": "constrained"}
        tree = xr.DataTree.from_dict(groups)
        made = (
            plot(tree, backend="matplotlib", figure_kwargs=layout, **options).viz["figure"].item()
        )
    pyplot.close(made)
    return made


def _first(draws: xr.Dataset, most: int) -> xr.Dataset:
    return draws[list(draws.data_vars)[:most]]


def _grid(kind: str, **groups: xr.Dataset) -> Figure:
    groups = {name: _first(draws, MAX_VARIABLES) for name, draws in groups.items()}
    count = len(groups["posterior"].data_vars)
    return _draw(kind, groups, (max(3.6 * min(count, 3), 5.5), 2.4 * -(-count // 3)), col_wrap=3)


def plot_trace(posterior: xr.Dataset) -> Figure:
    return _grid("trace", posterior=posterior)


def plot_rank(posterior: xr.Dataset) -> Figure:
    return _grid("rank", posterior=posterior)


def plot_prior_posterior(prior: xr.Dataset, posterior: xr.Dataset) -> Figure:
    return _grid("prior_posterior", prior=prior, posterior=posterior)


def plot_pair(posterior: xr.Dataset) -> Figure:
    shown = _first(posterior, MAX_PAIRS).thin(draw=max(posterior.sizes["draw"] // 400, 1))
    side = 1 + 1.7 * len(shown.data_vars)
    return _draw("pair", {"posterior": shown}, (side, side), visuals={"scatter": {"size": 4}})


def plot_energy(statistics: xr.Dataset) -> Figure:
    return _draw("energy", {"sample_stats": statistics}, (7.2, 2.6))
