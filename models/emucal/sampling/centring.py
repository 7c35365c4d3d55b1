"""Coordinates between the centred and non-centred forms of a model's hierarchical variables.

A variable ``x ~ Normal(mu, sigma)`` whose ``sigma`` is unknown makes a funnel where the data say
little about it, and ``(x - mu) / sigma`` makes one where they say much. If the data were worth one
measurement ``y`` of precision ``q``, then with ``k = q sigma^2 / (1 + q sigma^2)``

    x = (1 - k) mu + k y + sqrt(1 - k) sigma u

would make ``u`` a standard normal whatever ``mu`` and ``sigma`` are. Each entry is sampled as that
``u``, with ``y`` and ``q`` fitted to some first draws.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import graph_replace
from pytensor.graph.traversal import ancestors

from emucal.sampling import MEDIAN
from emucal.sampling.flat import Flat
from emucal.sampling.graphs import Calls

# The values of ``q sigma^2`` that are tried, at the typical ``sigma``.
RATIOS = np.append(0.0, np.geomspace(0.03, 3000, 21))


def _conditional(mu: Any, sigma: Any, q: Any) -> tuple[Any, Any, Any]:
    """The parts of ``x``: its offset, and the coefficients of ``y`` and ``u``."""
    prior_share = 1 / (1 + q * sigma**2)
    return prior_share * mu, 1 - prior_share, prior_share**0.5 * sigma


def _location_and_scale(flat: Flat, variable: Any) -> list[Any] | None:
    """Those of a variable's unconstrained value, if its scale depends on other variables."""
    op, transform = variable.owner.op, flat.model.rvs_to_transforms[variable]
    plain = isinstance(op, pm.Normal | pm.StudentT) and transform is None
    if not (
        plain or (isinstance(op, pm.LogNormal) and transform is pm.distributions.transforms.log)
    ):
        return None
    parameters = op.dist_params(variable.owner)[-2:]
    emulated = any(own.owner and isinstance(own.owner.op, Calls) for own in ancestors(parameters))
    if emulated or set(ancestors(parameters[1:])).isdisjoint(flat.main):
        return None
    return [
        pt.broadcast_to(own, flat.shapes[variable]).ravel() for own in flat.over_vector(parameters)
    ]


class Centring:
    """Chosen from ``draws`` (n, size) of the posterior, which it holds in the new coordinates."""

    def __init__(self, flat: Flat, draws: np.ndarray) -> None:
        self.draws, self._measurements = draws.copy(), {}
        for variable in flat.main:
            if (parameters := _location_and_scale(flat, variable)) is None:
                continue
            mu, sigma = flat.batched(parameters)(draws, MEDIAN)
            q, place = RATIOS[:, None, None] / np.median(sigma, axis=0) ** 2, flat.places[variable]
            offset, share, scale = _conditional(mu, sigma, q)
            gap, slope = (draws[:, place] - offset) / scale, share / scale
            y = (gap * slope).sum(axis=1, keepdims=True) / (
                (slope**2).sum(axis=1, keepdims=True) + 1e-300
            )
            u = gap - slope * y
            # Up to a constant, minus the draws' mean log density if u is normal on its own.
            best = (np.log(u.std(axis=1) + 1e-300) + np.log(scale).mean(axis=1)).argmin(axis=0)
            u, y, q = (np.take_along_axis(own, best[None, None], axis=0)[0] for own in (u, y, q))
            self.draws[:, place], self._measurements[variable] = u, (y[0], q[0])

    def _restore(self, flat: Flat) -> tuple[Any, Any]:
        """With ``flat.vector`` in the new coordinates: the model's own vector, and log Jacobian."""
        x, log_jacobian = flat.vector, pt.zeros(())
        for variable, (y, q) in self._measurements.items():
            parameters, place = _location_and_scale(flat, variable), flat.places[variable]
            mu, sigma = graph_replace(parameters, {flat.vector: x}, strict=False)
            offset, share, scale = _conditional(mu, sigma, q)
            x = x[place].set(offset + share * y + scale * flat.vector[place])
            log_jacobian += pt.log(scale).sum()
        return x, log_jacobian

    def restored(self, flat: Flat, u: np.ndarray) -> np.ndarray:
        """From points (..., size) in the new coordinates to the model's own."""
        found = flat.batched(self._restore(flat)[:1])(u.reshape(-1, flat.size), MEDIAN)
        return found[0].reshape(u.shape)

    def log_density(self, flat: Flat) -> Any:
        x, log_jacobian = self._restore(flat)
        return graph_replace(pt.add(*flat.terms), {flat.vector: x}) + log_jacobian
