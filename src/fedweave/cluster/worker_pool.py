"""The driver's actors. A task whose actor dies is run again on one that lives.

Tasks have no effects, and only the last run's results are ever used, so each counts once.
"""

from collections.abc import Callable, Sequence
from typing import Any

from fedweave.cluster.worker import Worker
from fedweave.errors import FedweaveRuntimeError

_DEATHS = 3  # of the actors that one task is given to
_START_SECONDS = 300

Task = Callable[[Any], list[Any]]


class WorkerPool:
    def __init__(self, ray: Any, size: int, resources: dict[str, float]) -> None:
        self._ray = ray
        self._kind = ray.remote(Worker).options(scheduling_strategy="SPREAD", **resources)
        self.actors = [self._kind.remote() for _ in range(size)]
        self._starting = {actor: actor.ready.remote() for actor in self.actors}

    def run(self, tasks: Sequence[Task], step: int = 1) -> list[list[Any]]:
        """References to each task's results but the first. Task `k` goes to actor `k * step`."""
        results: dict[int, list[Any]] = {}
        pending = list(range(len(tasks)))
        for _ in range(_DEATHS):
            live = self._live()
            actors = {k: live[k * step % len(live)] for k in pending}
            results |= {k: tasks[k](actor) for k, actor in actors.items()}
            if not (pending := [k for k in pending if not self._ended(results[k][0], actors[k])]):
                return [results[k][1:] for k in range(len(tasks))]
        raise FedweaveRuntimeError(
            f"{_DEATHS} workers died on the same clients. They may have run out of memory."
        )

    def dismiss(self) -> None:
        while self.actors:
            self._ray.kill(self.actors.pop())

    def _ended(self, outcome: Any, actor: Any) -> bool:
        try:
            error = self._ray.get(outcome)
        except (self._ray.exceptions.RayActorError, self._ray.exceptions.OutOfMemoryError):
            self._replace(actor)
            return False
        if error is not None:
            raise error
        return True

    def _replace(self, actor: Any) -> None:
        if actor in self.actors:
            self._ray.kill(actor)
            self._starting.pop(actor, None)
            self.actors[self.actors.index(actor)] = new = self._kind.remote()
            self._starting[new] = new.ready.remote()

    def _live(self) -> list[Any]:
        """Those that have started. If a node has gone, some may never find room."""
        if waits := [*self._starting.values()]:
            if len(waits) == len(self.actors):
                self._ray.wait(waits, timeout=_START_SECONDS)
            _, late = self._ray.wait(waits, num_returns=len(waits), timeout=0)
            self._starting = {actor: ref for actor, ref in self._starting.items() if ref in late}
        if live := [actor for actor in self.actors if actor not in self._starting]:
            return live
        raise FedweaveRuntimeError(
            f"No worker started in {_START_SECONDS} s. The cluster may have no CPU free."
        )
