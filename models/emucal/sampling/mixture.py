"""Mixtures of normals fitted to particles, as proposals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

MAX_POINTS = 4000
# Every component has a wider twin, so that no particle is stranded in a tail.
TWIN_SHARE, TWIN_WIDTH = 0.1, 2.5


def log_sum(logs: np.ndarray) -> np.ndarray:
    """``log(sum(exp(logs)))`` over the first axis, for finite values."""
    top = logs.max(axis=0)
    return top + np.log(np.exp(logs - top).sum(axis=0))


@dataclass(frozen=True, eq=False)
class Normals:
    """A mixture over the first ``d`` entries of a point. ``latent`` standard normals follow."""

    shares: np.ndarray  # (k,)
    means: np.ndarray  # (k, d)
    roots: np.ndarray  # (k, d, d) Cholesky factors
    latent: int = 0

    @cached_property
    def _whiten(self) -> tuple[np.ndarray, np.ndarray]:
        log_det = np.log(np.diagonal(self.roots, axis1=1, axis2=2)).sum(axis=1)
        constant = np.log(self.shares) - log_det - self.means.shape[1] * np.log(2 * np.pi) / 2
        return np.linalg.inv(self.roots), constant[:, None]

    def joint(self, x: np.ndarray) -> np.ndarray:
        """(k, n) the log density of each component and each point together."""
        whiten, constant = self._whiten
        main, latent = np.hsplit(x, [self.means.shape[1]])
        white = whiten @ (np.ascontiguousarray(main.T) - self.means[:, :, None])
        if self.latent:
            constant = constant - (np.vecdot(latent, latent) + self.latent * np.log(2 * np.pi)) / 2
        return constant - np.einsum("kdn,kdn->kn", white, white) / 2

    def log_density(self, x: np.ndarray) -> np.ndarray:
        return log_sum(self.joint(x))

    def _around(self, component: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        normals = rng.standard_normal((len(component), self.means.shape[1]))
        main = np.einsum("nij,nj->ni", self.roots[component], normals)
        return np.hstack([main, rng.standard_normal((len(component), self.latent))])

    @cached_property
    def _centres(self) -> np.ndarray:
        return np.pad(self.means, ((0, 0), (0, self.latent)))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        component = rng.choice(len(self.shares), count, p=self.shares)
        return self._centres[component] + self._around(component, rng)

    def step(
        self, x: np.ndarray, size: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """A move that is reversible under the mixture, and the log density before it.

        A ``size`` (n,) of one is an independent draw. A smaller one is an autoregressive step
        within a component, picked by its probability given the point.
        """
        joint = self.joint(x)
        total = log_sum(joint)
        chances = np.where(size < 1, np.exp(joint - total), self.shares[:, None])
        component = (chances.cumsum(axis=0)[:-1] < rng.random(len(x))).sum(axis=0)
        centre, size = self._centres[component], size[:, None]
        moved = centre + np.sqrt(1 - size**2) * (x - centre) + size * self._around(component, rng)
        return moved, total


def fit_normals(
    x: np.ndarray, rng: np.random.Generator, *, most: int = 16, latent: int = 0
) -> Normals:
    """Fit to particles (n, d), which may repeat, with as many components as they support."""
    x = x[:: -(-len(x) // MAX_POINTS), : x.shape[1] - latent]
    dimension, distinct = x.shape[1], len(np.unique(x[:, 0]))
    count = int(np.clip(distinct // (12 + dimension * (dimension + 3)), 1, most))
    found = _maximise(x, np.ones((1, len(x))))
    if distinct < 2 * dimension:
        # So few points span only a subspace, which moves drawn from them could never leave.
        spread = np.linalg.norm(found.roots[0], axis=1)
        found = Normals(found.shares, found.means, np.diag(spread)[None])
    if count > 1:
        # Seeds far from each other (k-means++) give small, distant modes a component.
        white = (x - found.means) @ found._whiten[0][0].T
        gaps = np.ones((1, len(x))) * 1e30
        for _ in range(count):
            nearest = gaps.min(axis=0) + 1e-30
            seed = white[np.searchsorted(nearest.cumsum(), rng.random() * nearest.sum()) % len(x)]
            gaps = np.vstack([gaps, ((white - seed) ** 2).sum(axis=1)])
        many = _maximise(x, (gaps[1:] == gaps[1:].min(axis=0)) * 1.0)
        for _ in range(max(most // 2, 8)):
            joint = many.joint(x)
            many = _maximise(x, np.exp(joint - log_sum(joint)))
        # Akaike's criterion, made stricter by the repeats.
        cost = (len(many.shares) - 1) * (dimension + 1) * (dimension + 2) / 2 / distinct
        if (many.log_density(x) - found.log_density(x)).mean() > 1.5 * cost:
            found = many
    return Normals(
        np.concatenate([(1 - TWIN_SHARE) * found.shares, TWIN_SHARE * found.shares]),
        np.tile(found.means, (2, 1)),
        np.concatenate([found.roots, TWIN_WIDTH * found.roots]),
        latent,
    )


def _maximise(x: np.ndarray, membership: np.ndarray) -> Normals:
    membership = membership[membership.sum(axis=1) > 0.5]
    sizes = membership.sum(axis=1)
    means = membership @ x / sizes[:, None]
    gaps = np.ascontiguousarray(x.T) - means[:, :, None]
    scatter = (gaps * membership[:, None, :]) @ gaps.mT
    # Small components borrow their shape from the rest, so that none collapses.
    pooled = scatter.sum(axis=0) / len(x)
    borrowed = np.where(sizes < 3 * (x.shape[1] + 2), 2.0, 1e-3)[:, None, None]
    covariances = (scatter + borrowed * pooled) / (sizes[:, None, None] + borrowed)
    # Fewer distinct points than dimensions, as after a harsh resampling, leave them singular.
    diagonal = np.einsum("kii->ki", covariances)
    diagonal += 1e-11 * diagonal + (1e-13 * (1 + np.abs(means))) ** 2
    return Normals(sizes / sizes.sum(), means, np.linalg.cholesky(covariances))
