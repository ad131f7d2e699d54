"""`explain`: a program's phases, and everything that travels in them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fedweave.backends.context import current
from fedweave.backends.shards.work import ClientWork
from fedweave.backends.strategy import strategy
from fedweave.backends.walk import executable_of
from fedweave.compiler import renderer
from fedweave.compiler.transfers import broadcast_for
from fedweave.errors import Location
from fedweave.kernels.base import LocalFunction, Traceable
from fedweave.language.computation import Computation
from fedweave.language.process import IterativeProcess, expression_of
from fedweave.passes.flatten import Graph
from fedweave.passes.fuse import Fused
from fedweave.passes.routines import Step, Var
from fedweave.passes.split import aggregation, is_collection, is_secure_sum
from fedweave.privacy.flow import Leak
from fedweave.privacy.verification import Program, has_noise, verify
from fedweave.types import CLIENTS, TEXT, FederatedType, TensorType, Type, leaf_paths
from fedweave.types.notation import quoted

SECURE, PLAIN, COLLECTED = "secure", "plain", "collected"
_DELTA = 1e-5


@dataclass(frozen=True)
class Item:
    """A tensor or a sequence that travels."""

    path: str
    type: Type

    @property
    def bytes(self) -> int | None:
        """Its size, unless that depends on the data."""
        type_: Any = self.type
        if not isinstance(type_, TensorType) or type_.dtype == TEXT or None in type_.shape:
            return None
        return math.prod(size or 0 for size in type_.shape) * type_.dtype.itemsize


@dataclass(frozen=True)
class ExplainedUpload:
    """What each client sends to one aggregation. `protection` is secure, plain or collected."""

    operator: str
    protection: str
    items: tuple[Item, ...]
    location: Location | None


@dataclass(frozen=True)
class ExplainedPhase:
    server: tuple[str, ...]  # the names of the kernels that run first
    broadcast: tuple[Item, ...]
    clients: tuple[str, ...]
    strategy: str
    uploads: tuple[ExplainedUpload, ...]


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it for text. In a notebook, it shows as a diagram."""

    name: str
    type_signature: Type
    phases: tuple[ExplainedPhase, ...]
    finish: tuple[str, ...]
    kept: tuple[Item, ...]  # results that stay at the clients
    _program: Program = field(compare=False)

    @cached_property
    def privacy(self) -> str | None:
        """The guarantee of one call or, if it adds noise and leaks all the same, where it does."""
        try:
            return str(verify(self._program, delta=_DELTA)) if has_noise(self._program) else None
        except Leak as leak:
            return str(leak)

    def __repr__(self) -> str:
        return renderer.text(self)

    def _repr_html_(self) -> str:
        return renderer.diagram(self)


def explain(program: Computation | IterativeProcess) -> Explanation:
    """Describes a program's phases: what runs where, what is broadcast, and what leaves a client.

    Each value that leaves a client has its size and its protection. The server sees only the
    total of a `secure` one, each client's value of a `plain` one, and the program keeps each
    client's raw value of a `collected` one. If the program has differential privacy, this also
    gives the guarantee of one call, as `fw.privacy.verify` derives it.

    Args:
        program: A computation, or a process, of which one round is described.

    Returns:
        An explanation, which prints as text and shows as a diagram in a notebook. Its `phases`
            each have `server`, `broadcast`, `clients`, `strategy` and `uploads`. Its `privacy` is
            the guarantee as a sentence, or None.

    Raises:
        TypeError: If the computation has no declared types, or takes or returns a function.

    Examples:
        >>> mean = fw.federated_computation(fw.federated_mean, "{float32[3]}@CLIENTS")
        >>> [phase] = fw.explain(mean).phases
        >>> [(each.operator, each.protection, each.items[0].bytes) for each in phase.uploads]
        [('federated_mean', 'plain', 12)]
    """
    computation = program.next if isinstance(program, IterativeProcess) else program
    executable = executable_of(expression_of(computation))
    graph, result = executable.plan.graph, executable.plan.graph.type.result
    kept = tuple(
        Item(path, leaf.member)
        for path, leaf in zip(leaf_paths(result, "result"), result.leaves, strict=True)
        if isinstance(leaf, FederatedType) and leaf.placement is CLIENTS
    )
    phases = tuple(_phase(work, graph) for work in executable.work)
    finish = _names(executable.plan.finish.all_steps())
    return Explanation(quoted(computation.__name__), graph.type, phases, finish, kept, program)


def _phase(work: ClientWork, graph: Graph) -> ExplainedPhase:
    phase = work.phase
    sent = [var for step in phase.aggregations for var in aggregation(step).sent]
    travelling = set(broadcast_for(graph, [*sent, *phase.client.outputs]))
    read = (*phase.broadcast, *(var for var in sent if not var.per_client))
    return ExplainedPhase(
        _names(phase.server.all_steps()),
        tuple(
            Item(path, var.type) for var, path in _paths(graph, read).items() if var in travelling
        ),
        _names(phase.client.all_steps()),
        strategy(work, current().backend),
        tuple(map(_upload, phase.aggregations)),
    )


def _paths(graph: Graph, variables: Iterable[Var]) -> dict[Var, str]:
    """Names for what is broadcast, in the program's order."""
    paths = {var: f"value{origin.path}" for var, origin in graph.broadcasts.items()}
    if graph.type.parameter:
        paths |= dict(
            zip(graph.parameters, leaf_paths(graph.type.parameter, "argument"), strict=True)
        )
    wanted = dict.fromkeys(variables)
    return {v: paths.get(v, "another value") for v in (*paths, *wanted) if v in wanted}


def _upload(step: Step) -> ExplainedUpload:
    fold = aggregation(step)
    protection = SECURE if is_secure_sum(step) else COLLECTED if is_collection(step) else PLAIN
    items = map(Item, leaf_paths(fold.sent_type, "value"), (var.type for var in fold.sent))
    return ExplainedUpload(fold.operator, protection, tuple(items), step.location)


def _names(steps: Iterable[Step]) -> tuple[str, ...]:
    names: list[str] = []
    for step in steps:
        if isinstance(step.op, Fused):
            names += _names(step.op.body.steps)
        elif isinstance(step.op, LocalFunction):
            note = "" if isinstance(step.op, Traceable) else " (host)"
            names.append(quoted(step.op.name) + note)
    return tuple(dict.fromkeys(names))
