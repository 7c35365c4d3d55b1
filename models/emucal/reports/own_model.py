"""What the report shows of a user's own model, sampled by :func:`emucal.cut`."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from emucal.calibration.compare import parameters
from emucal.calibration.options import CASES, as_case
from emucal.plots import chains
from emucal.plots.style import GREY, PALETTE, Units, figure, label
from emucal.reports.draws import OWN_SCALE, summary_table
from emucal.reports.page import Section
from emucal.storage import settings_of

MAX_OBSERVED = 6


def plot_replicates(result: xr.DataTree, name: str, units: Units = None) -> Figure:
    """An observed variable against its posterior predictive intervals, and its residuals."""
    seen = result["observed_data"][name].values.ravel()
    replicates = result["posterior_predictive"][name].values.reshape(-1, len(seen))
    lower, median, upper = np.quantile(replicates, [0.025, 0.5, 0.975], axis=0)
    made, [[values, residuals]] = figure(1, 2, size=(5, 3))
    entry = np.arange(len(seen))
    values.vlines(entry, lower, upper, color=PALETTE[5], label="95% predictive")
    values.plot(entry, seen, ".", color="black", label="observed")
    values.set(xlabel="observation", ylabel=label(name, units))
    values.legend(frameon=False)
    reach = np.where(seen > median, upper - median, median - lower)
    residuals.plot(median, (seen - median) / np.where(reach > 0, reach, 1), ".")
    residuals.axhspan(-1, 1, color=GREY, alpha=0.15, linewidth=0)
    residuals.set(xlabel=f"predicted {label(name, units)}", ylabel="residual; 1 is the 95% limit")
    return made


def model_text(result: xr.DataTree) -> str:
    settings = settings_of(result)
    case, power = settings["case"], settings["power"]
    text = f"Case {case}: {CASES[as_case(case)]}. Model: {'; '.join(settings['model'])}."
    return text + f" The likelihood is raised to the power {power:.2g}." * (power < 1)


def own_model_sections(result: xr.DataTree, units: Units) -> list[Section]:
    # The plots show the first few numbers, so small variables come before long vectors.
    draws = parameters(result)
    draws = draws[sorted(draws.data_vars, key=lambda name: draws[name].size)]
    posterior = chains.scalars(draws, units)
    figures = [("Traces: the chains should overlap.", chains.plot_trace(posterior))]
    if "prior" in result.children:
        prior = chains.scalars(parameters(result, "prior"), units)[list(posterior.data_vars)]
        figures.insert(0, (OWN_SCALE, chains.plot_prior_posterior(prior, posterior)))
    sections = [Section("Step B: posterior", model_text(result), summary_table(posterior), figures)]
    if "observed_data" in result.children:
        names = list(result["observed_data"].data_vars)[:MAX_OBSERVED]
        fit = [
            (f"The posterior predictive check of {name}.", plot_replicates(result, name, units))
            for name in names
        ]
        sections.append(Section("Fit to the observations", figures=fit))
    return sections
