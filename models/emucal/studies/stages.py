"""Stages on disk, each under a hash of all that decides it."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import xarray as xr

from emucal.errors import InputError
from emucal.findings import findings_of, warn_of
from emucal.storage import load, save


class Stage(NamedTuple):
    path: Path
    result: xr.DataTree


@dataclass(frozen=True)
class Store:
    """A stage's file appears only once it is whole, so a killed run loses that stage alone."""

    folder: Path
    say: Callable[[str], None]

    def place(self, recipe: dict[str, Any], suffix: str) -> Path:
        text = json.dumps([version("emucal"), recipe], sort_keys=True)
        digest = hashlib.sha256(text.encode()).hexdigest()[:20]
        return self.folder / f"{recipe['stage']}-{digest}{suffix}"

    def result(self, label: str, recipe: dict[str, Any], make: Callable[[], xr.DataTree]) -> Stage:
        """The stored result of ``recipe``, made first if it is absent or damaged."""
        path = self.place(recipe, ".nc")
        try:
            stored = load(path)
        except InputError:
            stored = None
        if stored is not None:
            self.say(f"{label}: reused")
            warn_of(findings_of(stored))
            return Stage(path, stored)
        self.say(f"{label}: running")
        made = make()
        made.attrs["recipe"] = json.dumps(recipe)
        save(made, path)
        # Later stages start from the file, exactly as they would in a resumed run.
        return Stage(path, load(path))
