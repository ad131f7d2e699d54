"""The one walk through a plan, which every backend but `Reference` takes.

`walk` gives the phases in turn, and lets go of each value after the last phase that reads it.
`follow` is the server's side of that walk, and leaves open only how a phase's clients run: on
threads, on Ray's workers or at real sites. A site takes the clients' side, one step of `walk` for
each request.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fedweave.backends.base import Invocation
from fedweave.backends.columns import Collected, Deferred, Generated, repeated
from fedweave.backends.entropy import Entropy
from fedweave.backends.shards.accumulators import compact
from fedweave.backends.shards.host_routines import HostRunner
from fedweave.backends.shards.work import ClientWork, Held
from fedweave.ir.expressions import Expression
from fedweave.kernels.base import Traceable
from fedweave.passes.pipeline import plan_of
from fedweave.passes.routines import Routine, Var
from fedweave.passes.split import Phase, is_collection
from fedweave.types import FederatedType, Leaves

# Adds a phase's totals and stored columns to what is held.
RunClients = Callable[[ClientWork, Held, Invocation], None]

_MANY_TOTALS = 50  # With fewer, the server's steps compile too soon to be worth a thread.


class Executable:
    """A plan, with all that has been compiled for it. Every backend in a process shares it."""

    def __init__(self, program: Expression) -> None:
        self.plan = plan = plan_of(program)
        self.host = HostRunner()
        self.work = [ClientWork(k, phase, self.host) for k, phase in enumerate(plan.phases)]
        self._constant: dict[Routine, Leaves] = {}
        self._zeros = {var for phase in plan.phases for var in phase.zero}
        following = [*(phase.server for phase in plan.phases[1:]), plan.finish]
        self._ahead = {
            number: (phase.merge, following[number])
            for number, phase in enumerate(plan.phases)
            if len(phase.totals) >= _MANY_TOTALS
        }
        graph = plan.graph
        read = {*graph.results, *(var for step in graph.steps for var in step.inputs)}
        self.draws = [(number, var) for number, var in enumerate(graph.draws) if var in read]

    def walk(self, held: Held) -> Iterator[ClientWork]:
        for work in self.work:
            yield work
            for var in work.phase.spent:
                held.pop(var, None)
            work.tidy()

    def follow(self, arguments: Leaves, invocation: Invocation, clients: RunClients) -> Leaves:
        graph, held = self.plan.graph, self._inputs(arguments, invocation.entropy)
        for work in self.walk(held):
            self.advance(work.phase.server, held)
            with self._compiling_ahead(work.number):
                clients(work, held, invocation)
            _collect(work.phase, held, invocation)
        self.advance(self.plan.finish, held)
        return [
            _column(var, held, invocation)
            if isinstance(leaf, FederatedType) and leaf.per_client
            else held[var]
            for var, leaf in zip(graph.results, graph.type.result.leaves, strict=True)
        ]

    def generated(self, entropy: Entropy, first: int = 0) -> Held:
        """The index and the draws of the clients from position `first` on."""

        def drawn(number: int, shape: Any, positions: Any) -> Any:
            return entropy.at_clients(number, shape, positions + first)

        index = Generated(lambda positions: (positions + first).astype(np.int32))
        return {self.plan.graph.client_index: index} | {
            var: Generated(functools.partial(drawn, number, var.type.shape))  # type: ignore[attr-defined]
            for number, var in self.draws
            if var.per_client
        }

    def advance(self, routine: Routine, held: Held) -> None:
        results = self._constant.get(routine)
        if results is None:
            found = self.host.run(routine, [held[var] for var in routine.inputs])
            pairs = zip(routine.outputs, found, strict=True)
            results = [compact(x) if var in self._zeros else x for var, x in pairs]
            if not routine.inputs and all(isinstance(s.op, Traceable) for s in routine.steps):
                self._constant[routine] = results  # mostly the zeros that sums start from
        held.update(zip(routine.outputs, results, strict=True))

    def _inputs(self, arguments: Leaves, entropy: Entropy) -> Held:
        graph = self.plan.graph
        held: Held = {**graph.constants, **dict(zip(graph.parameters, arguments, strict=True))}
        for number, var in self.draws:
            if not var.per_client:
                held[var] = entropy.at_server(number, var.type.shape)  # type: ignore[attr-defined]
        return held | self.generated(entropy)

    @contextlib.contextmanager
    def _compiling_ahead(self, number: int) -> Iterator[None]:
        """XLA compiles the clients' loop mostly on one core, so another takes what comes next."""
        if (ahead := self._ahead.pop(number, None)) is None:
            yield
            return
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self.host.compile, *ahead)  # Any error comes again when the step is run.
            yield


def executable_of(program: Expression) -> Executable:
    return program.derived(Executable)


def _collect(phase: Phase, held: Held, invocation: Invocation) -> None:
    """Makes each collection of the clients' columns, unless real sites have sent it already."""
    for step in filter(is_collection, phase.aggregations):
        if step.outputs[0] not in held:
            columns = [_column(var, held, invocation) for var in step.inputs]
            held[step.outputs[0]] = Collected(columns, invocation.num_clients)


def _column(var: Var, held: Held, invocation: Invocation) -> Any:
    value = held[var]
    if not var.per_client:
        return repeated(var.type, value, invocation.num_clients)
    return value.whole(invocation.num_clients) if isinstance(value, Deferred) else value
