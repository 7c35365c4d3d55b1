"""Units of stellar quantities, for the axes of figures."""

from emucal.tables.data import Runs

UNITS = {
    "feh": "dex",
    "log_age": "log10 years",
    "distance_modulus": "mag",
    "av": "mag",
    "mass": "solar masses",
    "teff": "K",
    "log_teff": "log10 K",
    "log_g": "log10 cm/s2",
}


def units_of(runs: Runs) -> dict[str, str]:
    """Isochrones' outputs are magnitudes unless named otherwise. Other runs have no known units."""
    if not set(runs.inputs) <= {"feh", "log_age"} or runs.outputs.coordinate is None:
        return {}
    bands = [name for name in runs.outputs.names if name != "eep" and not name.startswith("log_")]
    return dict.fromkeys(bands, "mag") | UNITS
