"""A PyMC model with independent scalar priors, evaluated at many points at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.compile import Mode
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, vectorize_graph
from pytensor.graph.replace import _vectorize_node

from emucal.sampling.graphs import Calls, numpy_function

PRIOR_POOL = 32_768


class RowWise(Calls):
    """A NumPy function from rows (n, d) and one integer to (n,), applied to (..., d).

    Its gradient is by central differences of size ``steps`` (d,), for PyMC's own samplers.
    """

    def __init__(
        self,
        function: Callable[[np.ndarray, int], np.ndarray],
        steps: np.ndarray,
        gradient: bool = False,
    ) -> None:
        self.function, self.steps, self.gradient = function, steps, gradient

    def make_node(self, rows: Any, index: Any) -> Apply:
        rows = pt.as_tensor(rows)
        shape = rows.type.shape if self.gradient else rows.type.shape[:-1]
        return Apply(self, [rows, pt.as_tensor(index)], [pt.tensor(dtype="float64", shape=shape)])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        rows, index = inputs
        if self.gradient:
            rows = np.stack([rows[..., None, :] + s * np.diag(self.steps) for s in (1, -1)])
        values = self.function(rows.reshape(-1, rows.shape[-1]), int(index))
        values = values.reshape(rows.shape[:-1])
        outputs[0][0] = (values[0] - values[1]) / (2 * self.steps) if self.gradient else values

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        slopes = RowWise(self.function, self.steps, gradient=True)(*inputs)
        return [cotangents[0][..., None] * slopes, DisconnectedType()()]


@_vectorize_node.register(RowWise)
def _vectorize(op: RowWise, node: Apply, *inputs: Any) -> Apply:
    return op.make_node(*inputs)


class Batched:
    """Points are rows (n, d) of the model's variables, unconstrained. It has one ``pm.Data``."""

    def __init__(self, model: pm.Model, rng: np.random.Generator) -> None:
        variables = model.free_RVs
        self.names = [variable.name for variable in variables]
        rows = pt.dmatrix("rows")
        columns = {model.rvs_to_values[v]: rows[:, k] for k, v in enumerate(variables)}
        natural = model.replace_rvs_by_values(variables)
        terms = [model.logp(vars=variables), model.potentiallogp, pt.stack(natural)]
        prior, likelihood, constrained = vectorize_graph(terms, columns)
        self._densities = numpy_function([rows, *model.data_vars], [prior, likelihood])
        self._constrain = numpy_function([rows], [constrained])
        draws = []
        for variable in variables:
            drawn = change_dist_size(variable, (PRIOR_POOL,))
            transform = model.rvs_to_transforms[variable]
            draws.append(transform.forward(drawn, *variable.owner.inputs) if transform else drawn)
        with np.errstate(divide="ignore"):
            pool = np.transpose(pm.draw(draws, random_seed=rng, mode=Mode("py", "minimum_compile")))
        self._pool = pool[np.isfinite(pool).all(axis=1)]

    def densities(self, rows: np.ndarray, data: int) -> tuple[np.ndarray, np.ndarray]:
        """The log prior and the unnormalised log posterior; minus infinity where undefined."""
        with np.errstate(all="ignore"):
            prior, likelihood = self._densities(rows, np.asarray(data))
            total = prior + likelihood
        return np.where(np.isfinite(prior), prior, -np.inf), np.where(
            np.isfinite(total), total, -np.inf
        )

    def constrain(self, rows: np.ndarray) -> np.ndarray:
        return self._constrain(rows)[0]

    def draw_prior(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self._pool[rng.choice(len(self._pool), count, replace=count > len(self._pool))]
