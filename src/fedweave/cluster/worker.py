"""The actor that runs shards. All that it keeps is a cache, so a new one can stand in for it."""

import os
from collections.abc import Callable
from typing import Any

from fedweave.backends.base import Invocation
from fedweave.backends.compiled import Compiled
from fedweave.backends.shards.work import portable
from fedweave.backends.walk import Executable
from fedweave.cluster.payloads import Job, Parcel, Piece, SharedClients, Shipped
from fedweave.errors import FedweaveError
from fedweave.passes.routines import Var, Vars
from fedweave.passes.split import Phase
from fedweave.types import Leaves


def shared_of(phase: Phase) -> Vars:
    return (*phase.broadcast, *phase.captured, *phase.zero)


def own_of(phase: Phase) -> list[Var]:
    return [var for var in phase.client.inputs if var.per_client]


class Worker:
    """A task's first result is None or its error, which is all that the driver fetches."""

    def __init__(self) -> None:
        import ray

        # One thread for XLA, which starts later. The other cores belong to other workers.
        os.environ.setdefault("PJRT_NPROC", "1")
        self._get, self._backend = ray.get, Compiled(1)
        self._cache: dict[str, Any] = {}

    def ready(self) -> None:
        pass

    def run(self, job: Job, shared: Leaves) -> tuple[Any, Any, Any]:
        """Its accumulators, and its part of each stored column."""
        self._cache = {key: kept for key, kept in self._cache.items() if key in job.wanted}
        executable = self._executable(job.program)
        work = executable.work[job.phase]
        held = executable.generated(job.entropy, job.first)
        held.update(zip(shared_of(work.phase), shared, strict=True))
        for var, given in zip(own_of(work.phase), job.own, strict=True):
            if given is not None:
                held[var] = self._column(given)
        try:
            self._backend.run_clients(
                work, held, Invocation(job.entropy, job.clients, None, job.first)
            )
        except FedweaveError as error:
            return error, None, None
        totals, stored = (
            [held[var] for var in vs] for vs in (work.phase.totals, work.phase.stored)
        )
        return None, portable(totals), stored

    def merge(
        self, program: Shipped, phase: int, shared: Leaves, *carries: Leaves
    ) -> tuple[Any, Any]:
        work = self._executable(program).work[phase]
        captured = shared[len(work.phase.broadcast) :][: len(work.phase.captured)]
        try:
            return None, portable(work.merged(carries, captured))
        except FedweaveError as error:
            return error, None

    def _executable(self, program: Shipped) -> Executable:
        return self._cached(program, Parcel.executable)

    def _column(self, given: Any) -> Any:
        if isinstance(given, SharedClients):
            return given.column(self._cached(given.store, lambda store: store))
        return self._get(given.reference)[given.part] if isinstance(given, Piece) else given

    def _cached(self, shipped: Shipped, make: Callable[[Any], Any]) -> Any:
        if shipped.key not in self._cache:
            self._cache[shipped.key] = make(self._get(shipped.reference))
        return self._cache[shipped.key]
