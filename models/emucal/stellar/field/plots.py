"""A figure of fitted field stars."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from emucal.plots.style import GREY, PALETTE, figure
from emucal.stellar.field.fit import FLAGS
from emucal.stellar.units import UNITS

PANELS = (("teff", "log_g"), ("mass", "log_age"), ("distance_modulus", "av"))
MOST_STARS, MOST_INTERVALS = 20_000, 60


def plot_stars(table: pd.DataFrame) -> Figure:
    """The medians of :func:`fit_stars` in three planes, with the 95% intervals of a few stars."""
    fitted = table.dropna(subset="mass")
    shown = fitted.iloc[:: len(fitted) // MOST_STARS + 1]
    few = shown.iloc[:: len(shown) // MOST_INTERVALS + 1]
    made, axes = figure(1, len(PANELS), size=(3.8, 3.4))
    for axis, (x, y) in zip(axes.flat, PANELS, strict=True):
        axis.hlines(few[y], few[f"{x}_lower"], few[f"{x}_upper"], GREY, lw=0.5, alpha=0.6)
        axis.vlines(few[x], few[f"{y}_lower"], few[f"{y}_upper"], GREY, lw=0.5, alpha=0.6)
        colours = np.where(shown["flag"].isin(FLAGS), PALETTE[1], PALETTE[0])
        axis.scatter(shown[x], shown[y], 6, colours, linewidths=0, zorder=3, rasterized=True)
        axis.set(xlabel=f"{x} ({UNITS[x]})", ylabel=f"{y} ({UNITS[y]})")
    axes[0, 0].invert_xaxis()
    axes[0, 0].invert_yaxis()
    axes[0, 1].set_xscale("log", base=2)
    axes[0, 1].xaxis.set_major_formatter(ScalarFormatter())
    made.suptitle(f"{len(fitted):,} of {len(table):,} stars fitted; flagged ones in orange")
    return made
