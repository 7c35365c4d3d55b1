"""One compiled graph for many draws of Step A, which differ only in some of their numbers.

A draw is a nest of objects, tuples and dicts. Comparing two draws shows which arrays vary. A copy
that holds PyTensor variables in their places then builds a graph that takes those arrays as data.
"""

from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np

# The keys, indices and attribute names that lead from an object to one of its parts.
type Path = tuple[Any, ...]


def differences(a: Any, b: Any, _within: tuple[int, ...] = ()) -> set[Path] | None:
    """Where the floating-point numbers of ``b`` differ from those of ``a``.

    Returns ``None`` if anything else differs too, so that the two need different graphs.
    """
    if a is b or id(a) in _within:
        return set()
    if isinstance(a, np.ndarray | np.generic | float):
        if np.shape(a) != np.shape(b):
            return None
        return set() if np.array_equal(a, b) else {()} if np.result_type(a).kind == "f" else None
    if type(a) is not type(b):
        return None
    if (keys := _keys(a)) is None:
        return set() if a == b else None
    if isinstance(a, Mapping | list | tuple) and set(keys) != set(_keys(b) or ()):
        return None
    found: set[Path] = set()
    for key in keys:
        below = differences(part_at(a, (key,)), part_at(b, (key,)), (*_within, id(a)))
        if below is None:
            return None
        found |= {(key, *path) for path in below}
    return found


def _keys(whole: Any) -> list[Any] | None:
    if isinstance(whole, Mapping):
        return list(whole)
    if isinstance(whole, list | tuple):
        return list(range(len(whole)))
    return list(getattr(whole, "__dict__", getattr(whole, "__slots__", ()))) or None


def part_at(whole: Any, path: Path) -> Any:
    for key in path:
        whole = whole[key] if isinstance(whole, Mapping | list | tuple) else getattr(whole, key)
    return whole


def with_parts(whole: Any, parts: Mapping[Path, Any]) -> Any:
    """A copy of ``whole`` with other ``parts``. It shares everything else with the original."""
    if () in parts:
        return parts[()]
    changed = {
        key: with_parts(part_at(whole, (key,)), {p[1:]: v for p, v in parts.items() if p[0] == key})
        for key in {path[0] for path in parts}
    }
    if isinstance(whole, Mapping):
        return {**whole, **changed}
    if isinstance(whole, list | tuple):
        items = [changed.get(k, item) for k, item in enumerate(whole)]
        return getattr(whole, "_make", type(whole))(items)
    other = copy(whole)
    for key, value in changed.items():
        object.__setattr__(other, key, value)
    return other
