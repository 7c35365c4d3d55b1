"""The emulator at a set of sites, for a batch of parameter values."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from emucal.calibration.sites import Sites
from emucal.emulators.columns import locate
from emucal.emulators.draw import Draw, root_of
from emucal.emulators.scaling import exp_where


def inputs_at(sites: Sites, values: Mapping[str, np.ndarray]) -> np.ndarray:
    """The simulator's inputs (B, m, d), from the controls and the parameters ``values``.

    A parameter is (B,), or (B, m) if it differs between the settings.
    """
    batch = len(next(iter(values.values())))
    x = np.empty((batch, len(sites.settings), len(sites.emulator.runs.inputs)))
    for k, name in enumerate(sites.emulator.runs.inputs):
        controlled = name in sites.controls
        x[..., k] = (
            sites.settings[:, sites.controls.index(name)]
            if controlled
            else values[name].reshape(batch, -1)
        )
    return x


def _side_by_side(parts: list[np.ndarray]) -> np.ndarray:
    """One factor (B, U, R), from each block's (B, U, settings, directions)."""
    return np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=2)


class Response:
    """Means and errors (B, U) in the outputs' own units.

    An output that is emulated as a logarithm is lognormal. It enters by its mean and variance,
    so that noise stays on the scale on which it was given.
    """

    def __init__(self, draw: Draw, sites: Sites, values: Mapping[str, np.ndarray]) -> None:
        self.draw, self.sites = draw, sites
        self.state = draw.state(inputs_at(sites, values))
        outputs = sites.emulator.runs.outputs
        self.places = sites.places
        if outputs.coordinate is not None and sites.position is None:
            positions = np.repeat(values[outputs.coordinate][:, None], len(sites), axis=1)
            self.places = locate(outputs, sites.output, positions)
        self.columns = draw.columns.at(self.places)
        self.logged = draw.columns.logged[sites.places.left]

    def _combine(self, coefficients: np.ndarray, table: np.ndarray) -> np.ndarray:
        """Coefficients (B, m, r) at each site's setting, times that site's row of ``table``."""
        if coefficients.shape[1] == 1 and table.ndim == 2:
            return coefficients[:, 0] @ table.T
        return np.vecdot(coefficients[:, self.sites.point], table)

    @cached_property
    def _centre(self) -> np.ndarray:
        return self.columns.offset + self._combine(self.state.weights, self.columns.basis)

    @cached_property
    def _doubt(self) -> np.ndarray:
        return self._combine(self.state.doubt, self.columns.doubt)

    @cached_property
    def _variance(self) -> np.ndarray:
        shared = self._combine(self.state.scale**2, self.columns.loadings**2)
        return shared + self._doubt**2 + self.columns.leftover

    @property
    def plugged_in(self) -> np.ndarray:
        """The emulator's prediction, as if it had no error."""
        return exp_where(self._centre, self.logged)

    def realised(self, errors: np.ndarray, leftover: np.ndarray) -> np.ndarray:
        """The outputs, given the error processes (B, m, Q + 1) and standard normals (U,)."""
        shift = self._combine(self.state.scale * errors[..., :-1], self.columns.loadings)
        shift += errors[:, self.sites.point, -1] * self._doubt
        shift += np.sqrt(self.columns.leftover) * leftover
        return exp_where(self._centre + shift, self.logged)

    @cached_property
    def mean(self) -> np.ndarray:
        if not self.logged.any():
            return self._centre
        return exp_where(self._centre + self.logged * self._variance / 2, self.logged)

    @cached_property
    def _slope(self) -> np.ndarray:
        """From the emulator's error to the output's."""
        if not self.logged.any():
            return np.ones((1, 1))
        variance = np.where(self.logged, np.maximum(self._variance, 1e-300), 1.0)
        return np.where(self.logged, self.mean * np.sqrt(np.expm1(variance) / variance), 1.0)

    @property
    def variance(self) -> np.ndarray:
        return self._variance * self._slope**2

    @property
    def leftover(self) -> np.ndarray:
        """The variance that no two sites share."""
        return self.columns.leftover * self._slope**2

    @cached_property
    def _factor(self) -> np.ndarray:
        """(B, U, Q + 1), as in :meth:`Draw.factor`."""
        shared = self.state.scale[:, self.sites.point] * self.columns.loadings
        return np.concatenate([shared, self._doubt[..., None]], axis=2) * self._slope[..., None]

    def _blocks(self, other: "Response") -> list[tuple[slice, np.ndarray]]:
        pairs = zip(
            self.draw.factor_blocks, self.draw.correlations(self.state, other.state), strict=True
        )
        return [(block, between) for block, between in pairs if self._factor[0, :, block].any()]

    def covariance(self, other: "Response") -> np.ndarray:
        """(B, U, U') with the sites of ``other``, apart from the leftover."""
        if other is self and len(self.sites.settings) == 1:
            return self._factor @ self._factor.mT
        total = np.zeros((len(self._factor), len(self.sites), len(other.sites)))
        for block, between in self._blocks(other):
            products = self._factor[..., block] @ other._factor[..., block].mT
            products *= between.take(self.sites.point, axis=1).take(other.sites.point, axis=2)
            total += products
        return total

    def covariance_factors(self, other: "Response") -> tuple[np.ndarray, np.ndarray]:
        """That covariance as ``left @ right.mT``, thin where ``other`` has few settings."""
        own_setting = np.eye(len(other.sites.settings))[other.sites.point, :, None]
        left, right = [], []
        for block, between in self._blocks(other):
            left.append(between[:, self.sites.point, :, None] * self._factor[:, :, None, block])
            right.append(own_setting * other._factor[:, :, None, block])
        return _side_by_side(left), _side_by_side(right)

    def low_rank(self) -> tuple[np.ndarray, np.ndarray | None]:
        """That covariance with itself, as a factor and a scale; see :class:`Gaussians`."""
        if len(self.sites.settings) > 1:
            parts = [
                root_of(between)[:, self.sites.point, :, None] * self._factor[:, :, None, block]
                for block, between in self._blocks(self)
            ]
            return _side_by_side(parts), None
        if self.columns.loadings.ndim == 2 and not (self.logged.any() or self.state.doubt.size):
            return self.columns.loadings[None], self.state.scale[:, 0]
        return self._factor, None
