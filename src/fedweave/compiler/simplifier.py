"""The same computation in a simpler form: call-dominant, or fused."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from fedweave.compiler.computations import named
from fedweave.errors import FedweaveTypeError, Location
from fedweave.ir.expressions import Expression, Intrinsic, Kernel, Lambda, walk
from fedweave.kernels.base import Traceable
from fedweave.language.computation import Computation
from fedweave.language.process import expression_of
from fedweave.passes import unflatten
from fedweave.passes.flatten import Graph, flatten
from fedweave.passes.fuse import MAX_FUSED, Fused, Fuser
from fedweave.passes.normalise import normalise
from fedweave.passes.routines import Routine
from fedweave.passes.unflatten import Shaped, listed
from fedweave.types import TEXT, FederatedType, Leaves, TensorType


def to_call_dominant(computation: Computation) -> Computation:
    """Rewrites a computation as one flat block of calls to kernels and operators.

    Inner computations are inlined, equal calls are merged, and unused ones are dropped.

    Args:
        computation: Any computation with declared types.

    Returns:
        A computation of the same type and meaning. Print it to see the block.

    Examples:
        >>> @fw.federated_computation("{int32}@CLIENTS")
        ... def twice(counts):
        ...     return fw.federated_sum(counts), fw.federated_sum(counts)
        >>> print(fw.compiler.to_call_dominant(twice))
        (arg -> (let v0=federated_sum(arg) in <v0,v0>))
    """
    program = normalise(expression_of(computation, first_order=False))
    return named(computation.__name__, program, computation._packing)


def called_intrinsics(computation: Computation) -> set[str]:
    """Finds the operators that a computation calls.

    Args:
        computation: Any computation with declared types.

    Returns:
        The names of those in its call-dominant form, so a call with an unused result is left out.

    Examples:
        >>> mean = fw.federated_computation(fw.federated_mean, "{float32}@CLIENTS")
        >>> fw.compiler.called_intrinsics(mean)
        {'federated_mean'}
    """
    program = normalise(expression_of(computation, first_order=False))
    return {part.name for part in walk(program) if isinstance(part, Intrinsic)}


def fuse(computation: Computation) -> Computation:
    """Joins the calls of an unplaced computation into one kernel.

    Host kernels, text and sequences cannot be part of one, so what lies between them is fused.

    Args:
        computation: One that takes and returns only unplaced data.

    Returns:
        A computation of the same type and meaning. If it is one kernel, JAX code can call it.

    Raises:
        TypeError: If the computation has placements, or takes or returns a function.
    """
    program = expression_of(computation)
    if FederatedType in program.type.kinds:
        raise FedweaveTypeError(
            f"Only an unplaced computation can be fused, found {program.type}. "
            "The parts of its MapReduce form are unplaced, and fused already."
        )
    return named(computation.__name__, fused(program, limit=None), computation._packing)


def fused(program: Expression, limit: int | None = MAX_FUSED) -> Expression:
    source = normalise(program, source_of)
    graph = flatten(source)
    inputs = (*graph.parameters, *graph.constants)
    body = Fuser(limit)(Routine(inputs, tuple(graph.steps), graph.results))
    arrays = all(isinstance(v.type, TensorType) and v.type.dtype != TEXT for v in inputs)
    if arrays and len(body.steps) <= 1 and all(isinstance(s.op, Fused) for s in body.steps):
        return Kernel(_FusedFunction(source, graph, Fused(body)))
    parameter = graph.type.parameter and Shaped(graph.type.parameter, graph.parameters)
    result = Shaped(graph.type.result, graph.results)
    return unflatten.function(parameter, body.steps, result, graph.constants)


def source_of(callee: Kernel | Intrinsic) -> Lambda | None:
    """The calls that went into a kernel, if it is a fused one."""
    match isinstance(callee, Kernel) and callee.function:
        case _FusedFunction(source=whole):
            return whole
        case Fused(body=body):
            return unflatten.function(listed(body.inputs), body.steps, listed(body.outputs))
    return None


class _FusedFunction(Traceable):
    """A fused kernel with its constants bound, and the type of the function that it came from."""

    def __init__(self, source: Lambda, graph: Graph, kernel: Fused) -> None:
        self.source, self._kernel = source, kernel
        self._constants = list(graph.constants.values())
        self.name, self.type = kernel.name, graph.type
        self.checks, self.cost = kernel.checks, kernel.cost
        self.calls_back, self.needs_sizes = kernel.calls_back, kernel.needs_sizes

    def run(self, leaves: Leaves, location: Location | None = None) -> Leaves:
        return self._kernel.run([*leaves, *self._constants], location)

    def stage(self, leaves: Leaves) -> tuple[Leaves, Sequence[jax.Array]]:
        return self._kernel.stage([*leaves, *map(jnp.asarray, self._constants)])
