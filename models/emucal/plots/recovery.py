"""The figure of a recovery."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from scipy.stats import kstwo

from emucal.calibration.recovery.coverage import covered
from emucal.calibration.recovery.recover import recovery_of
from emucal.plots.style import GREY, PALETTE, Units, figure, label
from emucal.storage import Result

MAX_PARAMETERS = 8
ACROSS = 4


def plot_recovery(result: Result, *, units: Units = None) -> Figure:
    """For each parameter, the intervals against the truths, and the truths' ranks below them.

    ``result`` is from :func:`emucal.recover`, or a calibration that ran a recovery of its own. Of
    many parameters, those with the least coverage are shown.
    """
    recovery, power = recovery_of(result)
    worst = np.argsort(recovery["coverage"].sel(power=power).values, kind="stable")
    shown = np.sort(worst[:MAX_PARAMETERS]).tolist()
    across = min(len(shown), ACROSS)
    made, axes = figure(2 * -(-len(shown) // across), across, size=(max(2.7, 5 / across), 2.4))
    pairs = [pair for row in range(0, len(axes), 2) for pair in axes[row : row + 2].T]
    for (above, below), k in zip(pairs, shown, strict=False):
        _draw(above, below, recovery.isel(parameter=k), power, units)
    for spare in np.ravel(pairs[len(shown) :]):
        spare.remove()
    handles = [own for axis in pairs[0] for own in axis.get_legend_handles_labels()[0]]
    made.legend(handles=handles, loc="outside lower center", ncols=2 + across, frameon=False)
    return made


def _draw(above: Any, below: Any, own: xr.Dataset, power: float, units: Units) -> None:
    used, truth = own.sel(power=power), own["truth"].values
    hit, name = covered(used["rank"].values), label(own["parameter"].item(), units)
    for mine, colour, title in ((hit, PALETTE[0], "covered"), (~hit, PALETTE[1], "missed")):
        above.vlines(truth[mine], used["lower"][mine], used["upper"][mine], colour, alpha=0.5)
        above.plot(truth[mine], used["mean"][mine], ".", color=colour, ms=4, label=title)
    above.axline((truth[0], truth[0]), slope=1, color=GREY, linewidth=0.8)
    above.set(xlabel=f"true {name}", ylabel="mean and 95% interval")
    above.set_title(f"{hit.mean():.0%} covered", fontsize="medium")
    even, band = np.linspace(0, 1, len(truth) + 1), kstwo.ppf(0.95, len(truth))
    limits = np.clip([even - band, even + band], 0, 1)
    below.fill_between(even, *limits, color=GREY, alpha=0.15, lw=0, label="95% band if calibrated")
    # A corrected calibration also shows its ranks before the correction.
    for each in dict.fromkeys([power, float(own["power"][0])]):
        ranks = np.r_[0, np.sort(own["rank"].sel(power=each)), 1]
        style = {"color": PALETTE[0]} if each == power else {"color": GREY, "linestyle": "--"}
        below.step(ranks, np.r_[even, 1], where="post", label=f"power {each:.2g}", **style)
    below.set(xlabel="rank of the truth", ylabel="share of truths below")
