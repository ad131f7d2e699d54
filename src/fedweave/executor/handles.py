"""Handles, and the threads that compute their values.

A pending handle holds its inputs, and lets go of them when it is done. Everything else refers to
a handle weakly, so dropping one frees its value, or its work if that has not begun. Work is queued
only once its inputs are done, so no thread waits for another, and no chain recurses.
"""

import asyncio
import itertools
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from fedweave.errors import FedweaveRuntimeError, FedweaveValueError
from fedweave.types import Type


class Handle:
    """A numbered value of an executor, which may not have been computed yet. It can be awaited."""

    def __init__(self, scheduler: "Scheduler", number: int, type_: Type) -> None:
        self.id, self.type_signature = number, type_
        self._scheduler = scheduler
        self._future: Future[Any] = Future()
        self._future.set_running_or_notify_cancel()  # so that a cancelled `await` spares it
        self._work: tuple[Callable[..., Any], Sequence[Handle]] | None = None
        self._missing = 0  # inputs that are not done
        self._dependents: weakref.WeakSet[Handle] = weakref.WeakSet()

    def __await__(self) -> Generator[Any, None, Any]:
        return (yield from asyncio.wrap_future(self._future).__await__())

    def __repr__(self) -> str:
        return f"<handle {self.id}: {self.type_signature}>"


class Scheduler:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(thread_name_prefix="fedweave-executor")
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._pending: weakref.WeakSet[Handle] = weakref.WeakSet()
        self._closed = self._abandoned = False

    def ready(self, type_: Type, value: Any) -> Handle:
        handle = self._new(type_)
        handle._future.set_result(value)
        return handle

    def later(self, type_: Type, work: Callable[..., Any], inputs: Sequence[Handle]) -> Handle:
        """A handle for `work(*values)`, given the values of `inputs`."""
        if foreign := [source for source in inputs if source._scheduler is not self]:
            raise FedweaveValueError(
                f"{foreign[0]} belongs to another executor. Materialize it, and pass its value."
            )
        with self._lock:
            handle = self._new(type_)
            awaited = {source for source in inputs if source in self._pending}
            handle._work, handle._missing = (work, inputs), len(awaited)
            for source in awaited:
                source._dependents.add(handle)
            self._pending.add(handle)
            self._queue_if_ready(handle)
        return handle

    def close(self, abandon: bool) -> None:
        """Waits for the pending handles. With `abandon`, those that have not begun fail."""
        with self._lock:
            self._closed, self._abandoned = True, abandon
            pending = list(self._pending)
        wait([handle._future for handle in pending])
        self._pool.shutdown()

    def _new(self, type_: Type) -> Handle:
        if self._closed:
            raise FedweaveRuntimeError("The executor is closed. Make a new one for more calls.")
        return Handle(self, next(self._numbers), type_)

    def _queue_if_ready(self, handle: Handle) -> None:
        if not handle._missing:
            self._pool.submit(self._run, weakref.ref(handle))

    def _run(self, reference: "weakref.ref[Handle]") -> None:
        if (handle := reference()) is not None:
            self._finish(handle, *self._outcome(handle))

    def _finish(self, handle: Handle, value: Any, error: BaseException | None) -> None:
        with self._lock:
            if error is None:
                handle._future.set_result(value)
            else:
                handle._future.set_exception(error)
            self._pending.remove(handle)
            for dependent in sorted(handle._dependents, key=lambda each: each.id):
                dependent._missing -= 1
                self._queue_if_ready(dependent)
            handle._dependents.clear()

    def _outcome(self, handle: Handle) -> tuple[Any, BaseException | None]:
        assert handle._work is not None
        (work, inputs), handle._work = handle._work, None
        # Passed on and not raised, or its traceback would grow along a chain.
        errors = (source._future.exception() for source in inputs)
        if (error := next((each for each in errors if each is not None), None)) is not None:
            return None, error
        if self._abandoned:
            return None, FedweaveRuntimeError("An error closed the executor before this could run.")
        try:
            return work(*(source._future.result() for source in inputs)), None
        except BaseException as raised:
            return None, raised
