"""The same computation in a simpler form: call-dominant, or fused."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from fedweave.compiler.forms import unflatten
from fedweave.compiler.forms.rewriting import expression_of, named, replaced
from fedweave.compiler.forms.unflatten import Shaped, listed
from fedweave.errors import FedweaveTypeError, Location
from fedweave.ir.expressions import Expression, Intrinsic, Kernel, Lambda, walk
from fedweave.kernels.base import Traceable
from fedweave.language.computation import Computation
from fedweave.passes.flatten import Graph, flatten
from fedweave.passes.fuse import MAX_FUSED, Fused, Fuser
from fedweave.passes.normalise import normalise
from fedweave.passes.routines import Routine
from fedweave.types import TEXT, FederatedType, Leaves, TensorType


def to_call_dominant(computation: Computation) -> Computation:
    """The computation as one flat block of calls, with equal ones merged and unused ones gone."""
    program = normalise(expression_of(computation, first_order=False))
    return named(computation.__name__, program, computation._packing)


def called_intrinsics(computation: Computation) -> set[str]:
    """The names of the operators that its call-dominant form calls."""
    program = normalise(expression_of(computation, first_order=False))
    return {part.name for part in walk(program) if isinstance(part, Intrinsic)}


def fuse(computation: Computation) -> Computation:
    """An unplaced computation as one kernel.

    Host kernels, text and sequences cannot be part of one, so what lies between them is fused.
    """
    program = expression_of(computation)
    if FederatedType in program.type.kinds:
        raise FedweaveTypeError(
            f"Only an unplaced computation can be fused, found {program.type}. "
            "The parts of its MapReduce form are unplaced, and fused already."
        )
    return named(computation.__name__, fused(program, limit=None), computation._packing)


def fused(program: Expression, limit: int | None = MAX_FUSED) -> Expression:
    source = normalise(unfused(program))
    graph = flatten(source)
    inputs = (*graph.parameters, *graph.constants)
    body = Fuser(limit)(Routine(inputs, tuple(graph.steps), graph.results))
    arrays = all(isinstance(v.type, TensorType) and v.type.dtype != TEXT for v in inputs)
    if arrays and len(body.steps) <= 1 and all(isinstance(s.op, Fused) for s in body.steps):
        return Kernel(_Whole(source, graph, Fused(body)))
    parameter = graph.type.parameter and Shaped(graph.type.parameter, graph.parameters)
    result = Shaped(graph.type.result, graph.results)
    return unflatten.function(parameter, body.steps, result, graph.constants)


def unfused(program: Expression) -> Expression:
    """`program`, with each fused kernel replaced by the calls that went into it."""

    def source(part: Expression) -> Expression | None:
        match part:
            case Kernel(_Whole(source=whole)):
                return whole
            case Kernel(Fused(body=body)):
                return unflatten.function(listed(body.inputs), body.steps, listed(body.outputs))
        return None

    return replaced(program, source)


class _Whole(Traceable):
    """A fused kernel with its constants bound, and the type of the function that it came from."""

    def __init__(self, source: Lambda, graph: Graph, kernel: Fused) -> None:
        self.source, self._kernel = source, kernel
        self._constants = list(graph.constants.values())
        self.name, self.type = kernel.name, graph.type
        self.checks, self.cost = kernel.checks, kernel.cost

    def run(self, leaves: Leaves, location: Location | None = None) -> Leaves:
        return self._kernel.run([*leaves, *self._constants], location)

    def stage(self, leaves: Leaves) -> tuple[Leaves, Sequence[jax.Array]]:
        return self._kernel.stage([*leaves, *map(jnp.asarray, self._constants)])
