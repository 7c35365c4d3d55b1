"""Run a PyMC model's graphs on NumPy.

These graphs are a few priors around one heavy linear-algebra node. Compiling them with Numba
would take ten seconds to save microseconds, so they become straight-line NumPy calls.
"""

import math
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.compile import optdb
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, FunctionGraph, Op
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All, Sum
from pytensor.tensor.utils import import_func_from_string

REWRITES = RewriteDatabaseQuery(
    include=["fast_run"], exclude=["fusion", "inplace", "BlasOpt", "cxx_only"]
)


class Calls(Op):
    """An Op that calls a NumPy function."""

    function: Callable[..., Any]


class WithGradient(Calls):
    """A NumPy function that returns a scalar, then its gradients in its first arguments.

    ``WithGradient(function, count)(*arguments)[0]`` is differentiable in ``count`` arguments.
    """

    __props__ = ("function", "count")

    def __init__(self, function: Callable[..., tuple[Any, ...]], count: int) -> None:
        self.function, self.count = function, count

    def __str__(self) -> str:
        return self.function.__name__

    def make_node(self, *arguments: Any) -> Apply:
        inputs = [pt.as_tensor(argument).astype("float64") for argument in arguments]
        return Apply(self, inputs, [pt.dscalar(), *(x.type() for x in inputs[: self.count])])

    def perform(self, node: Apply, inputs: list[Any], outputs: list[list[Any]]) -> None:
        for output, value in zip(outputs, self.function(*inputs), strict=True):
            output[0] = np.asarray(value, dtype=float)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[i < self.count] + [False] * self.count for i in range(len(node.inputs))]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Any]:
        fixed = [DisconnectedType()() for _ in inputs[self.count :]]
        return [cotangents[0] * gradient for gradient in outputs[1:]] + fixed


def numpy_function(inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[..., tuple[Any, ...]]:
    """A pure function from ``inputs``, which may include ``pm.Data``, to ``outputs``."""
    graph = FunctionGraph(list(inputs), list(outputs), clone=True)
    # Rewriters remember every Op that they meet, for good. They are shown stand-ins, which then
    # let go of their functions: those hold whole emulators.
    stand_ins = {n.op: copy(n.op) for n in graph.apply_nodes if isinstance(n.op, Calls)}
    for node in graph.apply_nodes:
        node.op = stand_ins.get(node.op, node.op)
    in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
    with np.errstate(all="ignore"):  # folding constants evaluates branches that are never taken
        optdb.query(REWRITES).rewrite(graph)
    slot = {
        variable: k
        for k, variable in enumerate(
            dict.fromkeys([*graph.inputs, *graph.variables, *graph.outputs])
        )
    }
    constants = [getattr(variable, "data", None) for variable in list(slot)[len(inputs) :]]
    steps = [
        (_call_of(node), [slot[x] for x in node.inputs], [slot[y] for y in node.outputs])
        for node in graph.toposort()
    ]
    for stand_in in stand_ins.values():
        stand_in.function = len

    def run(*arguments: Any) -> tuple[Any, ...]:
        cells = [*arguments, *constants]
        for call, reads, writes in steps:
            found = call(*[cells[k] for k in reads])
            if len(writes) == 1:
                cells[writes[0]] = found
            else:
                for k, value in zip(writes, found, strict=True):
                    cells[k] = value
        return tuple([cells[slot[output]] for output in graph.outputs])

    return run


def _call_of(node: Apply) -> Callable[..., Any]:
    """The NumPy call for the commonest nodes, whose ``perform`` spends its time on checks."""
    op = copy(node.op) if isinstance(node.op, Calls) else node.op
    dtype = getattr(node.outputs[0].type, "dtype", None)
    if isinstance(op, Elemwise):
        name, arity = (getattr(op.scalar_op, "nfunc_spec", None) or (None, None))[:2]
        if isinstance(op.scalar_op, ps.Softplus):
            return lambda x: np.logaddexp(0.0, x)
        if isinstance(op.scalar_op, ps.Add):
            return lambda first, *rest: sum(rest, first)
        if isinstance(op.scalar_op, ps.Mul):
            return lambda first, *rest: math.prod(rest, start=first)
        narrow = all(x.type.dtype != "float64" for x in node.inputs) and dtype == "float64"
        if arity == len(node.inputs) and not narrow:
            function = import_func_from_string(name)
            return lambda *arguments: function(*arguments)
    if isinstance(op, DimShuffle) and not op.drop:
        index = tuple(None if axis == "x" else slice(None) for axis in op.new_order)
        return lambda x: np.asarray(x).transpose(op.shuffle)[index]
    if isinstance(op, All):
        return lambda x: np.logical_and.reduce(x, axis=op.axis)
    if isinstance(op, Sum):
        return lambda x: np.add.reduce(x, axis=op.axis, dtype=dtype)

    def perform(*arguments: Any) -> Any:
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        arrays = [np.asarray(x) if isinstance(x, np.generic) else x for x in arguments]
        op.perform(node, arrays, storage)
        return storage[0][0] if len(storage) == 1 else [cell[0] for cell in storage]

    return perform
