"""A PyMC model's log density and gradient, compiled once for data of any size."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor

from emucal.sampling.graphs import numpy_function


class Compiled:
    """The compiled graphs of ``model``, as functions of its variables and its ``pm.Data``."""

    def __init__(self, model: pm.Model) -> None:
        self.free = [variable.name for variable in model.free_RVs]
        self.data = [variable.name for variable in model.data_vars]
        kept = [*model.free_RVs, *model.deterministics]
        self.kept = [variable.name for variable in kept]
        values = [model.rvs_to_values[variable] for variable in model.free_RVs]
        inputs, logp = [*values, *model.data_vars], model.logp()
        self.logp = numpy_function(inputs, [logp, *pytensor.grad(logp, values)])
        self.constrain = numpy_function(inputs, model.replace_rvs_by_values(kept))


class Density:
    """A compiled model with its data, as a function of one unconstrained vector.

    Parameters
    ----------
    data : mapping
        The value of each ``pm.Data``.
    like : mapping
        An array with each free variable's shape.
    """

    def __init__(
        self, compiled: Compiled, data: Mapping[str, Any], like: Mapping[str, Any]
    ) -> None:
        self._compiled = compiled
        self._data = [np.asarray(data[name]) for name in compiled.data]
        self._shapes = [np.shape(like[name]) for name in compiled.free]
        ends = np.cumsum([np.size(like[name]) for name in compiled.free], dtype=int).tolist()
        self._parts = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]

    def pack(self, point: Mapping[str, Any]) -> np.ndarray:
        """The vector that holds each free variable's unconstrained value."""
        return np.concatenate([[], *(np.ravel(point[name]) for name in self._compiled.free)])

    def unpack(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self._compiled.free, self._split(vector), strict=True))

    def mask(self, names: Collection[str]) -> np.ndarray:
        """Which entries of a vector belong to the variables ``names``."""
        sizes = [part.stop - part.start for part in self._parts]
        return np.repeat([name in names for name in self._compiled.free], sizes)

    def _split(self, vector: np.ndarray) -> list[np.ndarray]:
        pairs = zip(self._parts, self._shapes, strict=True)
        return [vector[part].reshape(shape) for part, shape in pairs]

    def __call__(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        """The log density, which is minus infinity where it cannot be had, and its gradient."""
        with np.errstate(all="ignore"):
            value, *parts = self._compiled.logp(*self._split(vector), *self._data)
        gradient = np.concatenate([[], *parts], axis=None)
        if not np.isfinite(value + gradient.sum()):
            return -np.inf, np.zeros_like(vector)
        return float(value), gradient

    def constrain(self, vectors: np.ndarray) -> dict[str, np.ndarray]:
        """The model's variables and deterministics at ``vectors`` (..., size)."""
        batch = vectors.shape[:-1]
        rows = [
            self._compiled.constrain(*self._split(vectors[index]), *self._data)
            for index in np.ndindex(batch)
        ]
        return {
            name: np.reshape(values, batch + np.shape(values[0]))
            for name, values in zip(self._compiled.kept, zip(*rows, strict=True), strict=True)
        }
