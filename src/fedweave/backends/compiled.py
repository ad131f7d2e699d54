"""The default backend: it follows a program's plan, with a shard of the clients on each core."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fedweave.backends.columns import Collected, Generated, reassembled, repeated
from fedweave.backends.host import Host
from fedweave.backends.protocols import Backend, Invocation
from fedweave.backends.shards import ClientWork, Partial
from fedweave.errors import require_count
from fedweave.ir.aggregating import AGGREGATE
from fedweave.ir.expressions import Expression
from fedweave.kernels.base import Traceable, side_by_side
from fedweave.passes.pipeline import plan_of
from fedweave.passes.routines import Routine, Var
from fedweave.passes.split import Plan, aggregation, is_collection
from fedweave.types import Array, FederatedType, Leaves

_LIGHT_COST = 200_000  # numbers touched in about the time that it takes to wake a thread
_MANY_CLIENTS = 32  # for each shard: enough that consecutive stretches balance well


class Compiled(Backend):
    """Runs programs through XLA, with the clients shared out among `workers` threads.

    The default is one for each core, or just one for work that is too light to share. Results are
    the same to the bit for the same number of workers, and to rounding otherwise.
    """

    def __init__(self, workers: int | None = None) -> None:
        self.workers = _cores() if workers is None else require_count("workers", workers, 1)
        self._light = _LIGHT_COST if workers is None else 0
        self._pool = ThreadPoolExecutor(self.workers, "fedweave")

    def run(self, program: Expression, arguments: Leaves, invocation: Invocation) -> Leaves:
        executable = executable_of(program)
        graph = executable.plan.graph
        held = inputs_of(executable, arguments, invocation)
        for work, spent in zip(executable.work, executable.spent, strict=True):
            executable.advance(work.phase.server, held)
            self._run_phase(work, held, invocation)
            for var in spent:
                held.pop(var, None)
        executable.advance(executable.plan.finish, held)
        return [
            column_at_clients(var, held, invocation)
            if isinstance(leaf, FederatedType) and leaf.per_client
            else held[var]
            for var, leaf in zip(graph.results, graph.type.result.leaves, strict=True)
        ]

    def _run_phase(self, work: ClientWork, held: dict[Var, Any], invocation: Invocation) -> None:
        phase, count = work.phase, invocation.num_clients
        load = work.load(held, count)
        workers = 1 if work.cost * float(load.work.sum()) < self._light else self.workers
        # Nothing says that a user's own merge is commutative.
        ordered = any(aggregation(step).operator == AGGREGATE.name for step in phase.aggregations)
        partials = self._each(
            lambda positions: work.run_shard(held, positions, load, invocation),
            shards(load.work, workers, ordered) if phase.client.outputs or phase.zero else [],
        )
        carry = partials[0].carry if partials else [held[var] for var in phase.zero]
        captured = [held[var] for var in phase.captured]
        for partial in partials[1:]:
            carry = work.host.run(phase.merge, [*carry, *partial.carry, *captured])
        held.update(zip(phase.totals, carry, strict=True))
        for index, var in enumerate(phase.stored):
            pieces = [(ks, columns[index]) for p in partials for ks, columns in p.stored]
            held[var] = reassembled(var.type, pieces, count)
        for step in filter(is_collection, phase.aggregations):
            columns = [column_at_clients(var, held, invocation) for var in step.inputs]
            held[step.outputs[0]] = Collected(columns, count)

    def _each(self, run: Callable[[Array], Partial], parts: Sequence[Array]) -> list[Partial]:
        """This thread runs the first shard, and then any that no other thread has started."""

        def shard(part: Array) -> Partial:
            token = side_by_side.set(len(parts))
            try:
                return run(part)
            finally:
                side_by_side.reset(token)

        futures = [self._pool.submit(shard, part) for part in parts[1:]]
        try:
            return [shard(part) for part in parts[:1]] + [
                shard(part) if future.cancel() else future.result()
                for part, future in zip(parts[1:], futures, strict=True)
            ]
        finally:
            for future in futures:
                future.cancel()

    def __repr__(self) -> str:
        return f"Compiled(workers={self.workers})"


def shards(work: Array, workers: int, ordered: bool) -> list[Array]:
    """Positions for each shard, in rising order, with about the same `work` in each."""
    count = min(workers, len(work))
    if count <= 1:
        return [np.arange(len(work))][:count]
    if ordered or len(work) > _MANY_CLIENTS * count:
        middles = np.cumsum(work) - work / 2
        cuts = np.searchsorted(middles, work.sum() * np.arange(1, count) / count)
        return [part for part in np.split(np.arange(len(work)), cuts) if len(part)]
    parts: list[list[int]] = [[] for _ in range(count)]
    loads = [0.0] * count
    for position, amount in sorted(enumerate(work.tolist()), key=lambda pair: -pair[1]):
        lightest = loads.index(min(loads))
        parts[lightest].append(position)
        loads[lightest] += amount
    return [np.array(sorted(part)) for part in parts]


class Executable:
    """A plan, with all that has been compiled for it. Every `Compiled` shares it."""

    def __init__(self, program: Expression) -> None:
        self.plan = plan = plan_of(program)
        self.host, self.spent = Host(), _spent(plan)
        self.work = [ClientWork(phase, self.host) for phase in plan.phases]
        self._constant: dict[Routine, Leaves] = {}
        graph = plan.graph
        read = {*graph.results, *(var for step in graph.steps for var in step.inputs)}
        self.draws = [(number, var) for number, var in enumerate(graph.draws) if var in read]

    def advance(self, routine: Routine, held: dict[Var, Any]) -> None:
        results = self._constant.get(routine)
        if results is None:
            results = self.host.run(routine, [held[var] for var in routine.inputs])
            if not routine.inputs and all(isinstance(s.op, Traceable) for s in routine.steps):
                self._constant[routine] = results  # mostly the zeros that sums start from
        held.update(zip(routine.outputs, results, strict=True))


def executable_of(program: Expression) -> Executable:
    return program.derived(Executable)


def _spent(plan: Plan) -> list[set[Var]]:
    """For each phase, what it is the last to read."""
    later, spent = {*plan.graph.results, *plan.finish.inputs}, []
    for phase in reversed(plan.phases):
        read = {*phase.server.inputs, *phase.client.inputs}
        read.update(var for step in phase.aggregations for var in step.inputs)
        spent.append(read - later)
        later |= read
    return spent[::-1]


def inputs_of(executable: Executable, arguments: Leaves, invocation: Invocation) -> dict[Var, Any]:
    graph, entropy = executable.plan.graph, invocation.entropy
    held: dict[Var, Any] = {
        **graph.constants,
        **dict(zip(graph.parameters, arguments, strict=True)),
    }
    held[graph.client_index] = Generated(lambda positions: positions.astype(np.int32))
    for number, var in executable.draws:
        shape = var.type.shape  # type: ignore[attr-defined]
        if var.per_client:
            held[var] = Generated(functools.partial(entropy.at_clients, number, shape))
        else:
            held[var] = entropy.at_server(number, shape)
    return held


def column_at_clients(var: Var, held: dict[Var, Any], invocation: Invocation) -> Any:
    value = held[var]
    if not var.per_client:
        return repeated(var.type, value, invocation.num_clients)
    return value[np.arange(invocation.num_clients)] if isinstance(value, Generated) else value


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
