"""Cuts a graph into phases: server work, broadcast, client work, aggregation.

An aggregation joins the earliest phase that has its inputs, so independent ones share a phase
and there are as few phases as there can be. Other work waits for the phase that needs it, so that
clients keep as little as possible in between.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fedweave.ir.aggregations import COLLECT
from fedweave.ir.intrinsics import OPERATORS
from fedweave.ir.secure import SecureSum
from fedweave.passes.flatten import Graph
from fedweave.passes.routines import Aggregation, Routine, Step, Var, Vars, routine, unique


@dataclass(frozen=True)
class Phase:
    """`server` runs first. Then each client runs `client`, which gives `(*sent, *stored)`.

    All folds go as one: `accumulate` takes `(*carry, *sent, *captured)` from `zero` onward, and
    `merge` takes `(*carry, *carry, *captured)`, to give `totals`. What is `stored` is kept for
    each client: for a later phase, for a collection, or as a result.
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


def aggregation(step: Step) -> Aggregation:
    assert isinstance(step.op, Aggregation)
    return step.op


def is_collection(step: Step) -> bool:
    return aggregation(step).operator == COLLECT.name


def is_secure_sum(step: Step) -> bool:
    return isinstance(OPERATORS[aggregation(step).operator], SecureSum)


def levels(graph: Graph) -> defaultdict[Var, int]:
    """For each variable, how many phases must end before it can be computed."""
    level: defaultdict[Var, int] = defaultdict(int)
    for step in graph.steps:
        ready = max((level[var] for var in step.inputs), default=0)
        level.update(dict.fromkeys(step.outputs, ready + isinstance(step.op, Aggregation)))
    return level


def split(graph: Graph) -> Plan:
    level = levels(graph)
    aggregations: defaultdict[int, list[Step]] = defaultdict(list)
    for step in graph.steps:
        if isinstance(step.op, Aggregation):
            aggregations[level[step.outputs[0]] - 1].append(step)
    scheduler = _Scheduler(graph)
    results: defaultdict[int, list[Var]] = defaultdict(list)
    for var in graph.results:
        if var.per_client and var in scheduler.pending:
            results[level[var]].append(var)

    work = []
    for number in range(max([*aggregations, *results], default=-1) + 1):
        reads = [var for step in aggregations[number] for var in step.inputs]
        steps = scheduler.take([*reads, *results[number]])
        work.append((steps, aggregations[number]))
    last = scheduler.take(graph.results)

    # Backward, since a routine gives only what a later one reads.
    finish = routine(last, _made(last, set(graph.results)))
    later, phases = {*graph.results, *finish.inputs}, []
    for steps, ending in reversed(work):
        phases.append(_phase(steps, ending, later))
    return Plan(graph, tuple(phases[::-1]), finish)


class _Scheduler:
    """Hands out each local step once, when something first needs it."""

    def __init__(self, graph: Graph) -> None:
        local = [step for step in graph.steps if not isinstance(step.op, Aggregation)]
        self.order = {step: position for position, step in enumerate(local)}
        self.pending = {var: step for step in local for var in step.outputs}

    def take(self, wanted: Sequence[Var]) -> list[Step]:
        stack, steps = list(wanted), []
        while stack:
            if step := self.pending.get(stack.pop()):
                for var in step.outputs:
                    del self.pending[var]
                stack += step.inputs
                steps.append(step)
        return sorted(steps, key=self.order.__getitem__)


def _made(steps: Sequence[Step], wanted: set[Var]) -> list[Var]:
    return [var for step in steps for var in step.outputs if var in wanted]


def _phase(steps: list[Step], ending: list[Step], later: set[Var]) -> Phase:
    """Also adds what the phase reads to `later`."""
    fold_steps = [step for step in ending if not is_collection(step)]
    folds = [aggregation(step) for step in fold_steps]
    sent = tuple(var for fold in folds for var in fold.sent)
    zero = tuple(var for fold in folds for var in fold.zero)
    captured = unique(var for fold in folds for var in fold.captured)
    later.update(var for step in ending if is_collection(step) for var in step.inputs)

    at_clients = [step for step in steps if step.outputs[0].per_client]
    client = routine(at_clients, [*sent, *_made(at_clients, later)])
    later.update(client.inputs, zero, captured)
    at_server = [step for step in steps if not step.outputs[0].per_client]
    server = routine(at_server, _made(at_server, later))
    later.update(server.inputs)

    widths = [len(fold.zero) for fold in folds]
    accumulate = _together(
        [f.accumulate for f in folds], widths, [len(f.sent) for f in folds], captured
    )
    merge = _together([fold.merge for fold in folds], widths, widths, captured)
    totals = tuple(var for step in fold_steps for var in step.outputs)
    return Phase(server, client, accumulate, merge, tuple(ending), zero, sent, captured, totals)


def _together(parts: list[Routine], left: list[int], right: list[int], captured: Vars) -> Routine:
    """Binary functions side by side: all their left arguments, then all their right ones."""
    lefts = [var for part, m in zip(parts, left, strict=True) for var in part.inputs[:m]]
    rights = [v for p, m, n in zip(parts, left, right, strict=True) for v in p.inputs[m : m + n]]
    outputs = [var for part in parts for var in part.outputs]
    steps = [step for part in parts for step in part.steps]
    return routine(steps, outputs, (*lefts, *rights, *captured))
