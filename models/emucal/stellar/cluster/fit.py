"""From a table of photometry to a cluster's posterior."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from threadpoolctl import threadpool_limits

from emucal.calibration.checks import judge_information
from emucal.emulators.fit import seed_of
from emucal.errors import InputError
from emucal.findings import findings_of, warn_of
from emucal.priors import Prior
from emucal.progress import progress
from emucal.stellar.cluster import checks
from emucal.stellar.cluster.likelihood import ClusterLikelihood
from emucal.stellar.cluster.observed import prepare
from emucal.stellar.cluster.priors import cluster_priors
from emucal.stellar.cluster.scan import MOST_STARTS
from emucal.stellar.isochrones import (
    Grid,
    bands_of,
    grid_attributes,
    grid_emulator,
    open_grid,
    passbands_of,
)
from emucal.stellar.photometry import Photometry, read_photometry
from emucal.stellar.priors import PARAMETERS
from emucal.storage import Result, load, new_result
from emucal.tables.sources import Source


def fit_cluster(
    photometry: Source,
    *,
    grid: Grid = None,
    priors: Mapping[str, Any] | None = None,
    case: int = 3,
    extinction: Mapping[str, float] | None = None,
    ignore: str | Sequence[str] = (),
    draws: int = 500,
    tune: int = 100,
    chains: int = 4,
    random_seed: int | None = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Infer a cluster's age, metallicity, distance and extinction, and which stars belong to it.

    Parameters
    ----------
    photometry : table or path
        One row a star: magnitudes (``V``) or a magnitude and colours (``B_V``), with optional
        ``_sd`` columns, ``parallax`` in mas and ``membership``.
    grid : Dataset, path or DataTree, optional
        The isochrones, or their emulator. The default is the bundled MIST extract.
    priors : dict, optional
        By name: PyMC distributions, their text, or fixed numbers. The names are ``log_age``,
        ``feh``, ``distance_modulus``, ``av`` and those of the nuisance terms.
    case : {1, 2, 3}
        Take the emulator as exact; add its error; or its hyperparameters' uncertainty too.
    extinction : dict, optional
        A_band/A_V, where the defaults are absent or not wanted.
    ignore : sequence of str
        Columns not to use.
    draws, tune, chains, random_seed, progressbar
        As in ``pymc.sample``.

    Returns
    -------
    DataTree
        ``posterior``, ``stars`` (see :func:`cluster_members`) and posterior ``isochrones``.
    """
    if draws < 10 or tune < 10 or chains < 1:
        raise InputError(
            f"expected at least 10 draws, 10 to tune and 1 chain, got {draws}, {tune} and {chains}"
        )
    seed = seed_of(random_seed)
    likelihood, chosen = _pose(photometry, grid, priors, case, extinction, ignore, progressbar)
    # Only now, so that bad input is refused without the seconds that importing PyMC takes.
    from emucal.stellar.cluster.posterior import sample_posterior

    observed, steps = likelihood.observed, chains * (draws + tune) + MOST_STARTS
    with threadpool_limits(1), progress(f"Cluster, case {case}", steps, progressbar) as advance:
        rng = np.random.default_rng(seed)
        drawn = sample_posterior(
            likelihood, chosen, draws=draws, tune=tune, chains=chains, rng=rng, advance=advance
        )

    table, stars = observed.photometry, drawn.members.stars()
    # A fixed parameter is in the settings; a constant would only confuse ArviZ.
    free = [k for k in drawn.posterior if k not in chosen or chosen[k].family != "Fixed"]
    groups = {
        "posterior": drawn.posterior[free],
        "sample_stats": drawn.statistics,
        "observed_data": _observed_data(table),
        "stars": stars,
        "isochrones": drawn.members.isochrones(),
    }
    posterior = {name: variable.values for name, variable in drawn.posterior.items()}
    result = new_result(
        "cluster",
        groups,
        case=likelihood.case,
        priors={name: prior.model_dump() for name, prior in chosen.items()},
        grid=grid_attributes(likelihood.fit),
        passbands=passbands_of(likelihood.fit, table.bands),
        extinction=dict(zip(table.bands, likelihood.extinction.tolist(), strict=True)),
        columns=table.columns,
        reference=table.names[observed.reference],
        seed=seed,
        findings=[
            checks.judge_sampling(drawn.within, drawn.statistics, drawn.outer_error),
            checks.judge_grid(posterior, likelihood.emulated.bounds),
            checks.judge_fit(posterior, stars, observed),
            judge_information(posterior, drawn.prior, PARAMETERS),
        ],
    )
    warn_of(findings_of(result))
    return result


def _observed_data(table: Photometry) -> xr.Dataset:
    parallax, parallax_sd = table.extra("parallax")
    variables = {
        "value": (("star", "quantity"), table.values),
        "sd": (("star", "quantity"), table.sd),
        "parallax": ("star", parallax),
        "parallax_sd": ("star", parallax_sd),
        "matrix": (("quantity", "band"), table.matrix),
    }
    return xr.Dataset(variables, {"quantity": table.names, "band": table.bands})


def _pose(
    photometry: Source,
    grid: Grid,
    priors: Mapping[str, Any] | None,
    case: int,
    extinction: Mapping[str, float] | None,
    ignore: str | Sequence[str],
    progressbar: bool,
) -> tuple[ClusterLikelihood, dict[str, Prior]]:
    if str(case) not in ("1", "2", "3"):
        raise InputError(f"no case {case!r} for a cluster; expected 1, 2 or 3")
    # The table comes first, so that a bad one is refused before a new grid's emulator is fitted.
    grid = open_grid(grid)
    observed = prepare(read_photometry(photometry, bands_of(grid), ignore=ignore))
    fit = grid_emulator(grid, progressbar=progressbar)
    likelihood = ClusterLikelihood(observed, fit, int(case), extinction)
    return likelihood, cluster_priors(observed, likelihood.emulated.bounds, priors)


def cluster_model(
    photometry: Source,
    *,
    grid: Grid = None,
    priors: Mapping[str, Any] | None = None,
    case: int = 3,
    extinction: Mapping[str, float] | None = None,
    ignore: str | Sequence[str] = (),
) -> Any:
    """The ``pymc.Model`` that :func:`fit_cluster` samples; ``step_a_draw`` is its data."""
    from emucal.stellar.cluster.model import build_model

    return build_model(*_pose(photometry, grid, priors, case, extinction, ignore, False))


def cluster_members(result: Result) -> pd.DataFrame:
    """A row for each star, in the table's order.

    ``membership`` is the probability of lying on the cluster's isochrone. Given that, ``mass`` is
    the (primary's) initial mass in solar masses, ``binary`` the probability of a companion, and
    ``modulus_offset`` how far its parallax puts it behind the cluster's centre, in magnitudes.
    """
    stars = load(result, stage="cluster")["stars"].to_dataset().drop_dims("quantity")
    return stars.to_dataframe().rename_axis("row").reset_index()
