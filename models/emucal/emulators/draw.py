"""An emulator given one draw of its hyperparameters: all that calibration and analysis use.

The outputs at ``x`` are ``offset + basis @ weights(x) + factor(x) @ e(x) + leftover``. Each
entry of ``e`` is a standard normal process. They come in blocks, one for each GP and a last one
for truncation, and a block's processes share one correlation function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from emucal.emulators.basis import Reduction
from emucal.emulators.columns import Columns, Places
from emucal.emulators.plan import Plan, Values
from emucal.emulators.scaling import Scaling
from emucal.gp.exact import JITTER, Projection
from emucal.gp.kernels import coincide


class State(NamedTuple):
    """The GPs at inputs (..., m, d). Hand it to the methods of the same :class:`Draw`."""

    x: Any
    weights: Any  # (..., m, K)
    doubt: Any  # (..., m, G)
    scale: Any  # (..., m, Q) multiplies each loading
    variances: list[Any]  # for each GP, (..., m), relative to its prior's
    nuggets: list[Any]  # the part of those that no other input shares
    projections: list[Projection]
    noise: bool


def root_of(covariance: np.ndarray) -> np.ndarray:
    """A square root (..., m, m) that survives singular matrices and rounding."""
    values, vectors = np.linalg.eigh(covariance)
    return vectors * np.sqrt(np.maximum(values, 0.0))[..., None, :]


class Draw:
    """Outputs are in the user's units, as logarithms where ``columns.logged``."""

    def __init__(
        self,
        plan: Plan,
        scaling: Scaling,
        reduction: Reduction,
        columns: Columns,
        u: np.ndarray,
        values: Sequence[Values],
    ) -> None:
        self.plan, self.scaling, self.values = plan, scaling, values
        self._reduction, self._groups = reduction, plan.groups(len(reduction.basis))
        self.processes, loadings = [], []
        for form, own, group in zip(plan.forms, values, self._groups, strict=False):
            weights = reduction.weights[:, group]
            size = weights.shape[1]
            # The last GP also smooths the sd of filled-in outputs between the runs.
            extra = [reduction.doubt_weights] * (group is self._groups[-1])
            gp = form.condition(own, u, np.hstack([weights, *extra]))
            root = np.ones((1, 1))
            if size > 1:
                # Weights that share a kernel do not share a variance: their leave-one-out
                # errors give its shape, and the drawn precision moves it as a whole.
                errors, variances = gp.leave_one_out()
                pooled = np.vdot(weights, gp.alpha[:, :size]) / form.functions(weights)
                standard = errors[:, :size] / np.sqrt(variances[:, None] * pooled)
                root = np.linalg.qr(standard * np.sqrt(gp.terms.dof / len(u)), mode="r")
            self.processes.append(gp)
            loadings.append(
                columns.basis[:, group] @ root.T * np.sqrt(form.widen / own["precision"])
            )
        loadings.append(columns.loadings)
        self.columns = replace(columns, loadings=np.hstack(loadings))
        self._sizes = [block.shape[1] for block in loadings]
        ends = np.cumsum(self._sizes).tolist()
        self.blocks = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]

    def at(self, places: Places) -> Draw:
        """The same draw, whose outputs are the given places (N,) along the curves."""
        other = object.__new__(Draw)
        other.__dict__ = self.__dict__ | {"columns": self.columns.at(places)}
        return other

    def state(
        self, x: Any, *, noise: bool = False, xp: Any = np, features: Sequence[Any] | None = None
    ) -> State:
        """``noise`` adds a stochastic simulator's own scatter. PyTensor inputs must be (m, d).

        ``features`` from :meth:`Emulator.features` save work that all draws share.
        """
        batched = x.ndim > 2
        u = self.scaling.inputs(x.reshape(-1, x.shape[-1]) if batched else x, xp)
        projections, nuggets = [], []
        for k, gp in enumerate(self.processes):
            points = self.plan.forms[k].points(self.values[k], u, xp, features and features[k])
            found = gp.project(points, xp)
            nugget = points.nugget if noise or not self.plan.noisy else 0.0
            parts = [*found, xp.zeros_like(found.variance) + JITTER + nugget]
            if batched:
                parts = [part.reshape(x.shape[:-1] + part.shape[1:]) for part in parts]
            projections.append(Projection(*parts[:-1]))
            nuggets.append(parts[-1])
        variances = [p.variance + own for p, own in zip(projections, nuggets, strict=True)]
        means = xp.concatenate([found.mean for found in projections], axis=-1)
        count = self._groups[-1].stop
        weights, doubt = means[..., :count], means[..., count:]
        scale = self._scale(variances, xp)
        return State(x, weights, doubt, scale, variances, nuggets, projections, noise)

    def _scale(self, variances: list[Any], xp: Any = np) -> Any:
        sds = xp.sqrt(xp.stack([*variances, xp.ones_like(variances[0])], axis=-1))
        return sds[..., np.repeat(np.arange(len(self._sizes)), self._sizes)]

    def mean(self, state: State) -> Any:
        """(..., m, p)."""
        return self.columns.offset + state.weights @ self.columns.basis.T

    def variance(self, state: State) -> np.ndarray:
        """(..., m, p): each output's own variance."""
        columns = self.columns
        variance = state.scale**2 @ (columns.loadings**2).T + columns.leftover
        if columns.doubt.size:
            variance += (state.doubt @ columns.doubt.T) ** 2
        return variance

    def factor(self, state: State, xp: Any = np) -> Any:
        """(..., m, p, Q + 1): with ``columns.leftover``, the covariance at each single input.

        The last direction is the error of filled-in runs. It belongs to the last block.
        """
        doubt = (state.doubt @ self.columns.doubt.T)[..., None]
        return xp.concatenate([state.scale[..., None, :] * self.columns.loadings, doubt], axis=-1)

    @property
    def factor_blocks(self) -> list[slice]:
        return [*self.blocks[:-1], slice(self.blocks[-1].start, None)]

    def correlations(self, a: State, b: State, xp: Any = np) -> list[Any]:
        """For each block, the correlation (..., m, m') of its processes between two states."""
        same = self._coincide(a, b, xp)
        found = []
        for k, gp in enumerate(self.processes):
            shared = gp.covariance(a.projections[k], b.projections[k], xp)
            shared = shared + same * a.nuggets[k][..., :, None]
            product = a.variances[k][..., :, None] * b.variances[k][..., None, :]
            found.append(shared / xp.sqrt(product))
        # What truncation leaves is as smooth as the last weights that were kept.
        return [*found, gp.kernel(a.projections[-1].z, b.projections[-1].z, gp.beta, xp)]

    def _coincide(self, a: State, b: State, xp: Any = np) -> Any:
        """Where two states share what is otherwise independent from input to input."""
        if a.noise and self.plan.noisy:
            return xp.eye(a.x.shape[-2], b.x.shape[-2]) * (a is b)
        return coincide(a.x, b.x, xp)

    def covariance(self, a: State, b: State, xp: Any = np) -> Any:
        """The covariance (m, p, m', p) between all outputs at two sets of inputs."""
        left, right, size = self.factor(a, xp), self.factor(b, xp), len(self.columns.offset)
        total = (
            self._coincide(a, b, xp)[:, None, :, None]
            * (np.eye(size) * self.columns.leftover)[:, None, :]
        )
        for block, between in zip(self.factor_blocks, self.correlations(a, b, xp), strict=True):
            products = xp.tensordot(left[:, :, block], right[:, :, block], axes=[[2], [2]])
            total = total + between[:, None, :, None] * products
        return total

    def _outputs(self, state: State, errors: np.ndarray) -> np.ndarray:
        """The outputs (..., m, p) when the error processes take the values (..., m, Q + 1)."""
        found = self.mean(state) + (state.scale * errors[..., :-1]) @ self.columns.loadings.T
        return found + errors[..., -1:] * (state.doubt @ self.columns.doubt.T)

    def _normals(self, rng: np.random.Generator, *shape: int) -> list[np.ndarray]:
        normals = rng.standard_normal((*shape, sum(self._sizes) + 1))
        return [normals[..., block] for block in self.factor_blocks]

    def sample(self, state: State, count: int | np.integer, rng: np.random.Generator) -> np.ndarray:
        """Joint draws (count, m, p) of the outputs."""
        roots = map(root_of, self.correlations(state, state))
        normals = self._normals(rng, int(count), len(state.x))
        errors = np.concatenate([r @ e for r, e in zip(roots, normals, strict=True)], axis=-1)
        found = self._outputs(state, errors)
        first = self._coincide(state, state).argmax(axis=1)
        return found + np.sqrt(self.columns.leftover) * rng.standard_normal(found.shape)[:, first]

    def errors(
        self, anchors: np.ndarray, rng: np.random.Generator
    ) -> Callable[[State], np.ndarray]:
        """One realisation of the error processes, as a function from a state to (..., m, Q + 1).

        It is drawn jointly at ``anchors`` (a, d), which should cover the inputs that matter.
        What they leave open elsewhere takes one more shared draw, so every variance is exact.
        """
        held, maps = self.state(anchors), []
        for matrix in self.correlations(held, held):
            values, vectors = np.linalg.eigh(matrix)
            kept = values > 1e-5 * values[-1]
            maps.append(vectors[:, kept] / np.sqrt(values[kept]))
        normals = self._normals(rng, len(anchors) + 1)

        def errors(state: State) -> np.ndarray:
            parts = []
            for between, to_axes, e in zip(
                self.correlations(state, held), maps, normals, strict=True
            ):
                axes = between @ to_axes
                power = (axes**2).sum(axis=-1, keepdims=True)
                rest = np.sqrt(np.maximum(1 - power, 0.0))
                drawn = axes @ e[: axes.shape[-1]] / np.sqrt(np.maximum(power, 1.0))
                parts.append(drawn + rest * e[-1])
            return np.concatenate(parts, axis=-1)

        return errors

    def function(
        self, anchors: np.ndarray, rng: np.random.Generator
    ) -> Callable[[np.ndarray], np.ndarray]:
        """One realisation of the simulator, from inputs (m, d) to (m, p); see :meth:`errors`."""
        errors = self.errors(anchors, rng)
        leftover = np.sqrt(self.columns.leftover) * rng.standard_normal(len(self.columns.offset))

        def function(x: np.ndarray) -> np.ndarray:
            state = self.state(x)
            return self._outputs(state, errors(state)) + leftover

        return function

    def variance_after(self, state: State, proposed: np.ndarray) -> np.ndarray:
        """The variance (m, p) that would be left after runs at ``proposed`` (b, d)."""
        new = self.state(proposed, noise=True)
        left = []
        for variance, between, within in zip(
            state.variances,
            self.correlations(state, new),
            self.correlations(new, new),
            strict=False,
        ):
            explained = (between @ np.linalg.pinv(within, hermitian=True) * between).sum(axis=1)
            left.append(variance * np.maximum(1 - explained, 0.0))
        return self.variance(state._replace(scale=self._scale(left)))

    def leave_one_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Each run's mean and variance (n, p) given the others, the basis held fixed."""
        errors, variances = zip(*(gp.leave_one_out() for gp in self.processes), strict=True)
        weights = self._reduction.weights
        weights = weights - np.hstack(errors)[:, : weights.shape[1]]
        doubt = self._reduction.doubt_weights
        state = State(None, weights, doubt, self._scale(list(variances)), [], [], [], True)
        return self.mean(state), self.variance(state)
