"""Files on disk: results that carry a format version and a checksum, and safe writing."""

from emucal.storage.destinations import atomic, check_writable
from emucal.storage.migrations import FORMAT_VERSION
from emucal.storage.results import Result, load, new_result, save, settings_of

__all__ = [
    "FORMAT_VERSION",
    "Result",
    "atomic",
    "check_writable",
    "load",
    "new_result",
    "save",
    "settings_of",
]
