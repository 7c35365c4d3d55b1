"""Age, mass, composition, distance and extinction for each star of a table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from emucal.emulators.fit import seed_of
from emucal.errors import InputError
from emucal.progress import progress
from emucal.stellar.field.posterior import EFFECTIVE_DRAWS, fitting, summarise
from emucal.stellar.field.setting import RESULTS, Measured, Setting
from emucal.stellar.field.tree import Tree
from emucal.stellar.isochrones import Grid, bands_of, grid_emulator, open_grid, passbands_of
from emucal.stellar.photometry import Photometry, iter_photometry
from emucal.tables.sources import Source

CHUNK = 2000
# A star lies at the edge if it is within this share of an isochrone's length from its end.
EDGE = 0.004
FLAGS = {
    "bad_row": "the row cannot be read",
    "no_fit": "no living star of the grid fits, under these priors",
    "edge": "at the lightest or the last star of the isochrones, so it may lie beyond them",
    "imprecise": "too few effective draws for the intervals to be relied on",
}


@dataclass(frozen=True, eq=False)
class Chunk:
    """Consecutive rows of a table."""

    first_row: int
    measured: Measured
    identifiers: dict[str, list[str]]
    problem: list[str]


class Job:
    """A table whose first chunk has been read and understood. See :func:`fit_stars`."""

    def __init__(
        self,
        photometry: Source,
        *,
        grid: Grid = None,
        priors: Mapping[str, Any] | None = None,
        ignore: str | Sequence[str] = (),
        extinction: Mapping[str, float] | None = None,
        discrepancy: bool = True,
        rows: int = CHUNK,
        progressbar: bool = True,
    ) -> None:
        grid = open_grid(grid)
        tables = iter_photometry(photometry, bands_of(grid), ignore=ignore, rows=rows)
        first = next(tables, None)
        if first is None or not len(first):
            raise InputError("the table has no stars")
        fit = grid_emulator(grid, progressbar=progressbar)
        self.columns = first.columns
        self.passbands = passbands_of(fit, first.bands)
        self.setting = Setting(fit, first, priors, extinction, discrepancy)
        self.chunks = _chunks(self.setting, chain([first], tables))


def fit_stars(
    photometry: Source, *, random_seed: int = 0, progressbar: bool = True, **options: Any
) -> pd.DataFrame:
    """Fit each star on its own. For a table too large to hold, see :func:`fit_catalogue`.

    Parameters
    ----------
    photometry : path, DataFrame or other table
        Magnitudes or colours, and any ``parallax``, ``teff``, ``log_g`` and ``feh``.
    grid : path, Dataset or DataTree, optional
        Isochrones, or their emulator; see :func:`grid_emulator`.
    priors : dict, optional
        For ``log_age``, ``feh``, ``distance_modulus`` and ``av``: PyMC distributions, their
        text, or fixed numbers.
    ignore : sequence of str
        Columns not to use.
    extinction : dict, optional
        A_band/A_V, to replace or add to the defaults.
    discrepancy : bool
        Allow for the ways in which models miss real stars. Turn it off for simulated ones.

    Returns
    -------
    DataFrame
        One row a star: for each of ``RESULTS`` the median and ``_lower`` and ``_upper`` (95%),
        then ``chi2``, ``effective_draws``, and a ``flag`` with its ``note``; see ``FLAGS``.
    """
    seed, job = seed_of(random_seed), Job(photometry, progressbar=progressbar, **options)
    with progress("Fitting stars", None, progressbar):
        tree = Tree(job.setting)
        return pd.concat([fit_chunk(tree, chunk, seed) for chunk in job.chunks], ignore_index=True)


def _chunks(setting: Setting, tables: Iterator[Photometry]) -> Iterator[Chunk]:
    start = 0
    for stars in tables:
        identifiers = {stars.columns["id"]: list(stars.identifier)} if "id" in stars.columns else {}
        yield Chunk(start, setting.measured(stars), identifiers, list(stars.problem))
        start += len(stars)


def fit_chunk(tree: Tree, chunk: Chunk, seed: int) -> pd.DataFrame:
    """The rows of :func:`fit_stars` for one chunk."""
    readable = np.array(chunk.problem) == ""
    usable = np.flatnonzero(readable)
    measured = chunk.measured.take(usable)
    with threadpool_limits(1):
        found = summarise(tree, measured, seed)
    fits = fitting(found.misfit, measured)
    doubts = {
        "no_fit": ~fits,
        "edge": (found.stage < EDGE) | (found.stage > 1 - EDGE),
        "imprecise": found.draws < EFFECTIVE_DRAWS / 3,
    }
    names = [name + suffix for name in RESULTS for suffix in ("", "_lower", "_upper")]
    values = np.where(fits[:, None], found.quantiles.reshape(-1, len(names)), np.nan)
    table = pd.DataFrame(values.round(5), index=usable, columns=names)
    table["chi2"], table["effective_draws"] = found.misfit.round(2), found.draws.round()
    table["flag"] = np.select(list(doubts.values()), list(doubts), "")
    table = table.reindex(range(len(chunk.problem))).fillna({"flag": "bad_row"})
    table["note"] = np.where(readable, table["flag"].map(FLAGS).fillna(""), chunk.problem)
    labels = pd.DataFrame({"row": chunk.first_row + table.index, **chunk.identifiers})
    return pd.concat([labels, table], axis=1)
