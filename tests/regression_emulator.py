"""An emulator from outside the package: Bayesian polynomial regression, in this one file."""

from itertools import combinations_with_replacement

import numpy as np
import xarray as xr

import emucal as ec
from emucal.emulators.columns import Columns
from emucal.emulators.readings import State


def monomials(x, xp=np):
    padded = xp.concatenate([xp.ones_like(x[..., :1]), x - 0.5], axis=-1)
    a, b, c = np.transpose(list(combinations_with_replacement(range(4), 3)))
    return padded[..., a] * padded[..., b] * padded[..., c]


class Regression(ec.Member):
    """Cubics in three inputs. Its one hyperparameter multiplies the residuals' covariance."""

    @classmethod
    def fit(cls, runs, rng):
        dof = max(len(runs) - monomials(runs.x).shape[1], 1)
        return xr.Dataset({"variance": (("chain", "draw"), dof / rng.chisquare(dof, (2, 50)))})

    def given(self, values):
        return ConditionedRegression(self.runs, values["variance"])


class ConditionedRegression(ec.ConditionedEmulator):
    def __init__(self, runs, variance):
        design, outputs = monomials(runs.x), runs.y.shape[1]
        self.coefficients = np.linalg.lstsq(design, runs.y)[0]
        self.root = np.linalg.inv(np.linalg.qr(design, mode="r"))
        residuals = (runs.y - design @ self.coefficients) / np.sqrt(
            max(len(design) - len(self.root), 1)
        )
        loadings = np.sqrt(variance) * np.linalg.qr(residuals, mode="r").T
        self.columns = Columns.plain(np.zeros(outputs), np.eye(outputs), loadings)
        self.blocks = [slice(0, outputs)]

    def state(self, x, *, noise=False, xp=np, features=None):
        design = monomials(x, xp)
        shared = design @ self.root
        sd = xp.sqrt(1 + (shared**2).sum(axis=-1, keepdims=True))
        mean = design @ self.coefficients
        ones = xp.ones_like(mean)
        return State(x, mean, sd * ones, mean[..., :0], ones[..., 0], noise, shared / sd)

    def correlations(self, a, b, xp=np):
        alone = self.coincide(a, b, xp) / a.scale[..., :1] ** 2
        return [a.detail @ b.detail.mT + alone]
