"""Cuts a graph into phases: server work, broadcast, client work, aggregation.

An aggregation joins the earliest phase that has its inputs, so independent ones share a phase
and there are as few phases as there can be. Other work waits for the phase that needs it, so that
clients keep as little as possible in between.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fedweave.ir.aggregations import AGGREGATE, COLLECT
from fedweave.ir.intrinsics import OPERATORS
from fedweave.passes.flatten import Graph
from fedweave.passes.routines import Aggregation, Routine, Step, Var, Vars, routine, unique
from fedweave.types import StructType


@dataclass(frozen=True)
class Phase:
    """`server` runs first. Then each client runs `client`, which gives `(*sent, *stored)`.

    All folds go as one: `accumulate` takes `(*carry, *sent, *captured)` from `zero` onward, and
    `merge` takes `(*carry, *carry, *captured)`, to give `totals`. What is `stored` is kept for
    each client: for a later phase, for a collection, or as a result. Nothing after this phase reads
    what is `spent`.
    """

    server: Routine
    client: Routine
    accumulate: Routine
    merge: Routine
    aggregations: tuple[Step, ...]
    zero: Vars
    sent: Vars
    captured: Vars
    totals: Vars
    spent: frozenset[Var]

    @property
    def stored(self) -> Vars:
        return self.client.outputs[len(self.sent) :]

    @cached_property
    def broadcast(self) -> Vars:
        return tuple(var for var in self.client.inputs if not var.per_client)


@dataclass(frozen=True)
class Plan:
    graph: Graph
    phases: tuple[Phase, ...]
    finish: Routine

    @property
    def aggregations(self) -> list[Step]:
        return [step for phase in self.phases for step in phase.aggregations]


def aggregation(step: Step) -> Aggregation:
    assert isinstance(step.op, Aggregation)
    return step.op


def is_collection(step: Step) -> bool:
    return step.operator == COLLECT.name


def is_secure_sum(step: Step) -> bool:
    return OPERATORS[aggregation(step).operator].secure


def split(graph: Graph) -> Plan:
    *work, last = _schedule(graph)
    # Backward, since a routine gives only what a later one reads.
    finish = routine(last, _made(last, set(graph.results)))
    later = {*graph.results, *finish.inputs}
    phases = [_phase(steps, later) for steps in reversed(work)]
    return Plan(graph, tuple(phases[::-1]), finish)


def side_by_side(steps: Sequence[Step]) -> Step:
    """One fold that does the work of all these folds."""
    folds = [aggregation(step) for step in steps]
    sent = tuple(var for fold in folds for var in fold.sent)
    zero = tuple(var for fold in folds for var in fold.zero)
    captured = unique(var for fold in folds for var in fold.captured)
    op = Aggregation(
        AGGREGATE.name,
        StructType(fold.sent_type for fold in folds),
        sent,
        zero,
        captured,
        _together([fold.accumulate for fold in folds], captured),
        _together([fold.merge for fold in folds], captured),
        tuple(var for fold in folds for var in fold.reported),
        tuple(var for fold in folds for var in fold.parameters),
    )
    return Step(op, sent + zero + captured, tuple(var for step in steps for var in step.outputs))


def _schedule(graph: Graph) -> list[list[Step]]:
    """The steps of each phase, and then those that are left for the server to finish with."""
    ready: dict[Var, int] = {}  # how many phases must end before it can be computed
    for step in graph.steps:
        inputs = max((ready.get(var, 0) for var in step.inputs), default=0)
        ready.update(dict.fromkeys(step.outputs, inputs + bool(step.operator)))
    due = {var: ready[var] for var in graph.results if var.per_client and var in ready}
    last = max([0, *ready.values(), *(number + 1 for number in due.values())])
    work: list[list[Step]] = [[] for _ in range(last + 1)]
    for step in reversed(graph.steps):
        first_read = min(due.get(var, last) for var in step.outputs)
        number = ready[step.outputs[0]] - 1 if step.operator else first_read
        due.update({var: min(number, due.get(var, last)) for var in step.inputs})
        work[number].append(step)
    return [steps[::-1] for steps in work]


def _made(steps: Sequence[Step], wanted: set[Var]) -> list[Var]:
    return [var for step in steps for var in step.outputs if var in wanted]


def _phase(steps: list[Step], later: set[Var]) -> Phase:
    """Also adds what the phase reads to `later`."""
    ending, afterwards = tuple(step for step in steps if step.operator), frozenset(later)
    folding = side_by_side([step for step in ending if not is_collection(step)])
    fold = aggregation(folding)
    later.update(var for step in ending if is_collection(step) for var in step.inputs)

    at_clients = [step for step in steps if step.outputs[0].per_client]
    client = routine(at_clients, [*fold.sent, *_made(at_clients, later)])
    later.update(client.inputs, fold.zero, fold.captured, fold.parameters)
    at_server = [step for step in steps if not (step.outputs[0].per_client or step.operator)]
    server = routine(at_server, _made(at_server, later))
    later.update(server.inputs)
    spent = frozenset([*later, *fold.sent]) - afterwards
    variables = fold.zero, fold.sent, fold.captured, folding.outputs, spent
    return Phase(server, client, fold.accumulate, fold.merge, ending, *variables)


def _together(bodies: list[Routine], captured: Vars) -> Routine:
    """The bodies of folds as one, which takes all their carries, and then all their operands."""
    carries = [var for body in bodies for var in body.inputs[: len(body.outputs)]]
    taken = {*carries, *captured}
    operands = [var for body in bodies for var in body.inputs if var not in taken]
    outputs = [var for body in bodies for var in body.outputs]
    steps = [step for body in bodies for step in body.steps]
    return routine(steps, outputs, (*carries, *operands, *captured))
