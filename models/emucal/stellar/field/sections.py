"""What the report shows of one sampled star."""

import xarray as xr

from emucal.plots import chains
from emucal.plots.style import Units
from emucal.reports.page import Section
from emucal.reports.sections import summary_table
from emucal.stellar.priors import PARAMETERS
from emucal.stellar.units import UNITS


def star_sections(result: xr.DataTree, units: Units) -> list[Section]:
    posterior, units = (
        result["posterior"].to_dataset().drop_vars("stage"),
        {**UNITS, **(units or {})},
    )
    free = [name for name in (*PARAMETERS, "mass") if posterior[name].max() > posterior[name].min()]
    main = chains.scalars(posterior[free], units)
    figures = [("Pairs of parameters.", chains.plot_pair(main))] if len(free) > 1 else []
    figures.append(("Traces: the chains should overlap.", chains.plot_trace(main)))
    table = summary_table(chains.scalars(posterior, units))
    return [Section("The star", table=table), Section("Posterior", figures=figures)]
