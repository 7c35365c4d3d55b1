"""Read the measurements of stars: magnitudes, colours, parallaxes and spectroscopy."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import numpy as np

from emucal.errors import InputError
from emucal.tables import Table, iter_tables, read_table
from emucal.tables.sources import Source
from emucal.tables.table import Names, as_names, listed, quoted

# Gaia saturates: brighter than the first number, each magnitude adds the second to the error.
SATURATION = {"G": (6.0, 0.01), "BP": (4.3, 0.4), "RP": (3.0, 0.4)}
# The names that the Gaia and 2MASS archives, and VizieR, give to the same things.
ALIASES = {
    **{band: (f"phot_{band.lower()}_mean_mag",) for band in ("G", "BP", "RP")},
    **{band: (f"{band.lower()}_m",) for band in ("J", "H")},
    "Ks": ("ks_m", "k_m", "Kmag"),
    "parallax": ("plx",),
    "log_g": ("logg",),
    "feh": ("fe_h", "[Fe/H]"),
    "membership": ("pmem", "proba", "member"),
}
ERRORS = ("{}_sd", "{}_error", "{}_err", "e_{}", "{}sigcom", "{}_sigcom")
IDENTIFIERS = ("source_id", "id", "star", "designation", "hip", "hd", "name")
# What else a row may give, and the values that make sense.
EXTRAS = {
    "parallax": (-99.0, 1e6),
    "teff": (1e3, 3e5),
    "log_g": (-2.0, 10.0),
    "feh": (-8.0, 2.0),
    "membership": (0.0, 1.0),
}
# These names mean Sloan's bands as a rule, unless one of their companions is in lower case too.
SLOAN = {"u": ("v",), "g": ("bp", "rp", "bp_rp"), "r": ("v",), "i": ("v",)}
# Catalogues write numbers such as 99.99 or -999 where they have no magnitude.
NO_MAGNITUDE = 40


@dataclass(frozen=True, eq=False)
class Photometry:
    """``n`` stars with ``k`` measured quantities of ``b`` bands. NaN marks what is unknown.

    A star's ``values`` are ``matrix @ magnitudes`` plus independent errors, so that magnitudes
    rebuilt from colours have correlated ones.
    """

    bands: list[str]
    names: list[str]  # such as V, B_V and U_B
    matrix: np.ndarray  # (k, b)
    columns: dict[str, str]  # the table's column for each name, extra, "<name>_sd" and "id"
    values: np.ndarray  # (n, k)
    sd: np.ndarray  # (n, k)
    extras: np.ndarray  # (n, len(EXTRAS), 2); see extra
    identifier: np.ndarray  # (n,) text
    problem: np.ndarray  # (n,) why a row cannot be used, or ""

    def __len__(self) -> int:
        return len(self.values)

    def extra(self, name: str) -> np.ndarray:
        """(2, n): the values of one of ``EXTRAS``, and their sds. Parallaxes are in mas."""
        return self.extras[:, list(EXTRAS).index(name)].T

    def subset(self, rows: Any) -> "Photometry":
        by_star = ("values", "sd", "extras", "identifier", "problem")
        return replace(self, **{name: getattr(self, name)[rows] for name in by_star})

    @property
    def saturation(self) -> np.ndarray:
        """(n, k): the sd that a bright star's measurement has, beyond its stated error."""
        limit, slope = np.transpose([SATURATION.get(name, (0.0, 0.0)) for name in self.names])
        return slope * np.fmax(limit - self.values, 0)


def read_photometry(
    source: Source, bands: Sequence[str], *, ignore: str | Sequence[str] = ()
) -> Photometry:
    """Read a table of stars. A row that cannot be used gets a ``problem``, and only NaN.

    Parameters
    ----------
    source : path, DataFrame or other table
    bands : sequence of str
        The bands that the isochrones have. Columns of anything else are left alone.
    ignore : sequence of str
        Columns to leave alone too.
    """
    return _interpret(read_table(source), bands, as_names(ignore), EXTRAS)


def iter_photometry(
    source: Source, bands: Sequence[str], *, ignore: str | Sequence[str] = (), rows: int
) -> Iterator[Photometry]:
    """As :func:`read_photometry`, for field stars: in chunks of ``rows``, without membership."""
    for table in iter_tables(source, rows=rows, lenient=True):
        yield _interpret(table, bands, as_names(ignore), EXTRAS.keys() - {"membership"})


def _interpret(
    table: Table, bands: Sequence[str], ignore: list[str], wanted: Collection[str]
) -> Photometry:
    ignored = table.require(ignore)
    # Beside a longitude l, b is the Galactic latitude.
    if "l" in table.columns:
        ignored.append("b")
    offered = Names(column for column in table.columns if column not in ignored)
    terms, columns = _quantities(table, offered, bands)
    problem = np.full(len(table), "", dtype=object)

    def read(column: str | None, low: float = -np.inf, high: float = np.inf) -> np.ndarray:
        if column is None:
            return np.full(len(table), np.nan)
        values, bad = table.lenient(column)
        wrong = np.flatnonzero(bad | (values < low) | (values > high)).tolist()
        for row, cell in zip(wrong, table.text(column)[wrong] if len(wrong) else (), strict=True):
            if cell.casefold() not in ("nan", "null", "na", "n/a", "none", "--", "-"):
                problem[row] = f"{table.place(row, column)}: cannot use {quoted(cell)}"
        return values

    def error_column(name: str) -> str | None:
        stems = (columns.get(name, name), name)
        found = _first(offered, [form.format(stem) for stem in stems for form in ERRORS])
        return columns.setdefault(f"{name}_sd", found) if found else None

    def magnitude(name: str) -> tuple[np.ndarray, np.ndarray]:
        values = read(columns[name])
        values[np.abs(values) > NO_MAGNITUDE] = np.nan
        flux = offered.find(f"phot_{name.lower()}_mean_flux_over_error")
        if (column := error_column(name)) is None and flux:
            columns[f"{name}_sd"] = flux
            return values, 2.5 / np.log(10) / read(flux, 1e-9).clip(min=1e-9)
        sd = read(column)
        if column and column.endswith("sigcom"):
            values[np.isnan(sd)] = np.nan  # 2MASS gives upper limits without an error.
        for row in np.flatnonzero((sd < 0) & np.isfinite(values)).tolist():
            problem[row] = f"{table.place(row, column)}: an error cannot be negative"
        return values, sd

    values, sd = np.transpose([magnitude(name) for name in terms], (1, 2, 0))
    extras = np.full((len(table), len(EXTRAS), 2), np.nan)
    for k, (name, limits) in enumerate(EXTRAS.items()):
        if name in wanted and (column := _first(offered, [name, *ALIASES.get(name, ())])):
            columns[name] = column
            extras[:, k] = np.column_stack([read(column, *limits), read(error_column(name), 1e-12)])
    if older := offered.find("parallax_hip"):
        columns["parallax_hip"], absent = older, np.isnan(extras[:, 0, 0])
        error = _first(offered, ["parallax_error_hip", "parallax_hip_error", "parallax_hip_sd"])
        extras[absent, 0] = np.column_stack([read(older), read(error, 1e-12)])[absent]
    identifier = np.full(len(table), "", dtype=object)
    if column := _first(offered, IDENTIFIERS):
        columns["id"], identifier = column, table.text(column)
    for row in np.flatnonzero(np.isnan(values).all(axis=1) & (problem == "")).tolist():
        problem[row] = f"{table.place(row)}: has no photometry"
    for array in (values, sd, extras):
        array[problem != ""] = np.nan
    matrix = np.array(list(terms.values()))
    used = matrix.any(axis=0)
    names = [band for band, kept in zip(bands, used, strict=True) if kept]
    return Photometry(
        names, list(terms), matrix[:, used], columns, values, sd, extras, identifier, problem
    )


def _first(offered: Names, spellings: Sequence[str]) -> str | None:
    return next(filter(None, map(offered.find, spellings)), None)


def _quantities(
    table: Table, offered: Names, bands: Sequence[str]
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Each magnitude and colour in the table: its sum over ``bands``, and its column."""
    unit = dict(zip(bands, np.eye(len(bands)), strict=True))
    wanted = [(b, unit[b], [b, f"{b}mag", f"{b}_mag", *ALIASES.get(b, ())]) for b in bands]
    wanted += [(f"{a}_{b}", unit[a] - unit[b], [f"{a}_{b}"]) for a, b in permutations(bands, 2)]
    exact = {spelling for _, _, spellings in wanted for spelling in spellings}
    terms: dict[str, np.ndarray] = {}
    columns: dict[str, str] = {}
    for name, term, spellings in wanted:
        column = _first(offered, spellings)
        if column is None or (column in exact and column not in spellings):
            continue
        # A colour beside both of its magnitudes is the same measurement again.
        if np.linalg.matrix_rank([*terms.values(), term]) == len(terms):
            continue
        companions = SLOAN.get(column.removesuffix("mag").rstrip("_"))
        if column not in exact and companions and not offered.index.keys() & set(companions):
            raise InputError(
                f"{table.where}: the column {quoted(column)} may be a Sloan band; "
                f"rename it to {name} if it is that, or else ignore it"
            )
        terms[name], columns[name] = term, column
    if not terms:
        raise InputError(
            f"{table.where}: has no magnitude or colour in the grid's bands ({', '.join(bands)}); "
            f"its columns are {listed(table.columns)}"
        )
    return terms, columns
