"""Tables in and out: simulator runs, observations, and the files that hold them."""

from emucal.tables.covariance import read_covariance
from emucal.tables.data import Observations, Outputs, Runs
from emucal.tables.export import write_table
from emucal.tables.observations import read_observations
from emucal.tables.queries import read_inputs, read_like
from emucal.tables.runs import read_runs
from emucal.tables.sources import iter_tables, read_table
from emucal.tables.table import Table

__all__ = [
    "Observations",
    "Outputs",
    "Runs",
    "Table",
    "iter_tables",
    "read_covariance",
    "read_inputs",
    "read_like",
    "read_observations",
    "read_runs",
    "read_table",
    "write_table",
]
