"""The backend that deals each phase's clients to the workers of a Ray cluster.

A shard is a stretch of the cohort, and the stretches depend only on the number of workers asked
for. Partial aggregates merge in a tree of fixed shape. So a result does not depend on which
workers live, and the driver never holds more than a few accumulators.
"""

import functools
import pickle
import threading
import weakref
from typing import Any

import numpy as np

from fedweave import extras
from fedweave.backends.base import Backend, Invocation
from fedweave.backends.columns import CohortColumn, Generated
from fedweave.backends.compiled import Compiled, shards
from fedweave.backends.shards.work import ClientWork, Held, portable
from fedweave.backends.walk import Executable, executable_of
from fedweave.cluster.payloads import Job, Left, Parcel, Piece, SharedClients, Shipped, nameless
from fedweave.cluster.worker import own_of, shared_of
from fedweave.cluster.worker_pool import WorkerPool
from fedweave.data.batching import BatchedCohort
from fedweave.errors import FedweaveError, FedweaveRuntimeError, FedweaveValueError, require_count
from fedweave.ir.expressions import Expression
from fedweave.types import Array, Leaves

_FAN_IN = 4
_LOSSES = 3  # of nodes, in one call


class Ray(Backend):
    """Runs the clients on a cluster that is already up, at `address` or joined by `ray.init`.

    There is a worker for each of its CPUs, unless `workers` says how many. With `gpus`, there is
    one for each GPU. They last until `close`.
    """

    def __init__(
        self, address: str = "auto", workers: int | None = None, *, gpus: bool = False
    ) -> None:
        self._ray = ray = extras.require("ray", "The Ray backend")
        if not isinstance(address, str) or address in ("", "local"):
            raise FedweaveValueError(
                f"address is HOST:PORT or 'auto', found {address!r}. Fedweave starts no cluster: "
                "run `ray start --head`, or call ray.init() yourself."
            )
        workers = None if workers is None else require_count("workers", workers, 1)
        if not ray.is_initialized():
            try:
                ray.init(address)
            except (ConnectionError, ValueError) as error:
                raise FedweaveRuntimeError(
                    f"Cannot join a Ray cluster at {address}: {error}"
                ) from None
        unit = "GPU" if gpus else "CPU"
        if not (present := int(ray.cluster_resources().get(unit, 0))):
            raise FedweaveRuntimeError(f"The Ray cluster has no {unit}.")
        self.workers, self._local, self._turn = workers or present, Compiled(), threading.RLock()
        self._crew = WorkerPool(ray, self.workers, {"num_cpus": 1, "num_gpus": int(gpus)})
        self._stores = weakref.WeakKeyDictionary[Any, Shipped]()
        self._programs = weakref.WeakKeyDictionary[Expression, tuple[Executable, Shipped]]()

    def run(self, program: Expression, arguments: Leaves, invocation: Invocation) -> Leaves:
        if not self._crew.actors:
            raise FedweaveRuntimeError("This Ray backend is closed. Make a new one.")
        if not (executable_of(program).plan.phases and invocation.num_clients):
            return self._local.run(program, arguments, invocation)
        work = np.ones(invocation.num_clients)
        for column in arguments:
            work += column.cohort.lengths if isinstance(column, CohortColumn) else 0
        parts = shards(work, self.workers, ordered=True)
        with self._turn:
            executable, shipped = self._shipped(program)
            clients = functools.partial(self._run_clients, shipped, parts)
            for _ in range(_LOSSES):
                try:
                    return executable.follow(arguments, invocation, clients)
                except self._ray.exceptions.ObjectLostError:
                    continue  # A node has gone, and with it what an earlier step left there.
        raise FedweaveRuntimeError(f"The cluster lost nodes {_LOSSES} times in one call.")

    def close(self) -> None:
        """Ends its workers. The cluster stays up."""
        self._crew.dismiss()

    def __repr__(self) -> str:
        return f"Ray(workers={self.workers})"

    def _shipped(self, program: Expression) -> tuple[Executable, Shipped]:
        if program not in self._programs:
            try:
                parcel = Parcel.of(program)
                self._programs[program] = parcel.executable(), Shipped.of(self._ray, parcel)
            except (FedweaveError, TypeError, pickle.PicklingError) as error:
                reason = getattr(error, "message", error)
                raise FedweaveValueError(f"The program cannot be sent to Ray: {reason}") from None
        return self._programs[program]

    def _wanted(self) -> frozenset[str]:
        """Workers drop all else, which would otherwise pin its room in the object store."""
        programs = (shipped for _, shipped in self._programs.values())
        return frozenset(shipped.key for shipped in (*programs, *self._stores.values()))

    def _run_clients(
        self,
        program: Shipped,
        parts: list[Array],
        work: ClientWork,
        held: Held,
        invocation: Invocation,
    ) -> None:
        number = work.number
        phase, ray = work.phase, self._ray
        shared = ray.put(portable([held[var] for var in shared_of(phase)]))

        def shard(k: int, actor: Any) -> Any:
            own = [self._part(held[var], k, parts[k]) for var in own_of(phase)]
            first, wanted = int(parts[k][0]), self._wanted()
            job = Job(program, number, first, len(parts[k]), own, invocation.entropy, wanted)
            return actor.run.options(num_returns=3).remote(job, shared)

        def merge(carries: list[Any], actor: Any) -> Any:
            return actor.merge.options(num_returns=2).remote(program, number, shared, *carries)

        ends = self._crew.run([functools.partial(shard, k) for k in range(len(parts))])
        carries, step = [carry for carry, _ in ends], 1
        while len(carries) > _FAN_IN:
            groups = [carries[k : k + _FAN_IN] for k in range(0, len(carries), _FAN_IN)]
            step *= _FAN_IN  # so that each goes where its first part is
            carries = [
                carry
                for [carry] in self._crew.run([functools.partial(merge, g) for g in groups], step)
            ]
        totals = work.merged(ray.get(carries), [held[var] for var in phase.captured])
        held.update(zip(phase.totals, map(_owned, portable(totals)), strict=True))
        stored = [(part, columns) for part, (_, columns) in zip(parts, ends, strict=True)]
        held.update({var: Left(ray, var.type, stored, k) for k, var in enumerate(phase.stored)})

    def _part(self, column: Any, number: int, positions: Array) -> Any:
        """What shard `number` needs of a column."""
        if isinstance(column, Generated):
            return None
        if isinstance(column, Left):
            return Piece(column.shards[number][1], column.index)
        if not isinstance(column, CohortColumn):
            return column[positions[0] : positions[-1] + 1]
        if not isinstance(cohort := column.cohort, BatchedCohort):
            return [[*column[position]] for position in positions]
        if cohort._store not in self._stores:
            self._stores[cohort._store] = Shipped.of(self._ray, nameless(cohort._store))
        clients = cohort._clients[positions]
        return SharedClients(
            self._stores[cohort._store], clients, cohort._batching, [*column.order]
        )


def _owned(leaf: Any) -> Any:
    """A result must not pin the object store, or end with it."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
