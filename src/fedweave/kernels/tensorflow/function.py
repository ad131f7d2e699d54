"""A TensorFlow graph as a kernel. TensorFlow's own run of it defines what it means.

There are three kinds. XLA takes the first whole. It takes the second for each set of shapes, which
leaves nothing to mask or to save, so that is saved by name. The third is a host kernel.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import tensorflow as tf

from fedweave.errors import FedweaveTypeError, FedweaveValueError, Location
from fedweave.kernels.base import LocalFunction, Padded, Traceable
from fedweave.kernels.host import HostFunction
from fedweave.kernels.jax import symbols
from fedweave.kernels.jax.function import JaxFunction
from fedweave.kernels.jax.masking.padding import Unmaskable
from fedweave.kernels.tensorflow import conversion, xla
from fedweave.kernels.tensorflow.graph import TensorFlowGraph
from fedweave.types import TEXT, Leaves, StructType, TensorType, is_static, runtime, values

_DROPPED_BY_XLA = {"Assert", "CheckNumerics", "CheckNumericsV2", "Print", "PrintV2"}
_SEEDED = re.compile(r"Stateless(?!If|Case|While)")
_TRIAL_SIZE = 24  # for a `?`, when we ask whether XLA can take a graph. Many reshapes divide it.
_REFUSALS = ValueError, TypeError, NotImplementedError, tf.errors.OpError


def kernel_for(graph: TensorFlowGraph) -> LocalFunction:
    leaves = [*graph.parameters, *graph.type.result.leaves]
    numeric = all(isinstance(leaf, TensorType) and leaf.dtype != TEXT for leaf in leaves)
    if not numeric or graph.operations & _DROPPED_BY_XLA:
        return _OnHost(graph)
    shapes = [leaf.shape for leaf in symbols.tensors(graph.parameter)]
    try:
        code = xla.lowered(graph, [[_TRIAL_SIZE if n is None else n for n in s] for s in shapes])
    except _REFUSALS:
        return _OnHost(graph)
    return _Whole(graph, code) if all(map(is_static, leaves)) else _ForEachShape(graph)


def in_graph(local: LocalFunction | None, name: str, argument: Any) -> Any:
    """Calls a computation from TensorFlow code that is being traced."""
    if not isinstance(local, _RunByTensorFlow):
        raise FedweaveTypeError(
            f"{name} is no tf_computation, so it cannot be called inside one. "
            "Call both from a federated_computation."
        )
    given = local.type.parameter or StructType([])
    results = local.graph.call(*conversion.flattened(argument, given, f"{name}'s argument"))
    return conversion.assembled(local.type.result, iter(results))


class _RunByTensorFlow(LocalFunction):
    graph: TensorFlowGraph

    @functools.cached_property
    def _runner(self) -> Any:
        # XLA makes other bits of a seed than TensorFlow does, and every backend must agree.
        draws = any(map(_SEEDED.match, self.graph.operations))
        if draws and isinstance(self, Traceable):
            return xla.jitted(self.graph.call)
        return self.graph.call

    def run(self, leaves: Leaves, location: Location | None = None) -> Leaves:
        graph = self.graph
        try:
            results = self._runner(*map(conversion.from_data, graph.parameters, leaves))
            return [conversion.to_data(leaf, f"the result of {self.name}") for leaf in results]
        except tf.errors.OpError as error:
            message = f"{self.name} raised {type(error).__name__}: {graph.summary(error)}"
            raise FedweaveValueError(message, graph.blame(error) or location) from error


class _Whole(_RunByTensorFlow, JaxFunction):
    def __init__(self, graph: TensorFlowGraph, code: Callable[..., Leaves]) -> None:
        def function(argument: Any = None) -> Any:
            given = graph.parameter or StructType([])
            leaves = values.flatten(argument, given, "argument", lambda leaf, *_: leaf)
            with jax.enable_x64(True):
                return values.unflatten(graph.type.result, code(*leaves))

        super().__init__(function, graph.parameter, graph.name)
        self.graph, self.type, self.cost = graph, graph.type, Traceable.cost


class _OnHost(_RunByTensorFlow, HostFunction):
    def __init__(self, graph: TensorFlowGraph) -> None:
        def function(argument: Any = None) -> Any:  # for a loaded program
            leaves = runtime.to_leaves(argument, graph.parameter or StructType([]), "argument")
            return runtime.to_python(graph.type.result, self.run(leaves))

        super().__init__(function, graph.type, graph.name, graph.original)
        self.graph = graph


class _ForEachShape(_OnHost, Traceable):
    needs_sizes = True

    def __init__(self, graph: TensorFlowGraph) -> None:
        super().__init__(graph)
        self._lowered = functools.lru_cache(maxsize=64)(functools.partial(xla.lowered, graph))

    def stage(self, leaves: Leaves) -> tuple[Leaves, Sequence[jax.Array]]:
        if any(isinstance(leaf, Padded) for leaf in leaves):
            raise Unmaskable(f"the TensorFlow function {self.name}")
        shapes = tuple(leaf.shape for leaf in leaves)
        if any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape):
            raise FedweaveTypeError(
                f"{self.name} is a tf_computation, so JAX code can call it only with known sizes. "
                "Call both from a federated_computation."
            )
        try:
            code = self._lowered(shapes)
        except _REFUSALS as error:
            message = f"{self.name} fails on the shapes {shapes}: {self.graph.summary(error)}"
            raise FedweaveValueError(message, self.graph.blame(error)) from error
        return code(*leaves), ()
