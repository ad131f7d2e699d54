"""The default backend: a shard of the clients on each core, or on each accelerator."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from fedweave.backends.base import Backend, Invocation
from fedweave.backends.columns import reassembled
from fedweave.backends.devices import Destination
from fedweave.backends.shards.work import ClientWork, Held, Partial, Shard
from fedweave.backends.walk import executable_of
from fedweave.errors import FedweaveTypeError, FedweaveValueError, require_count
from fedweave.ir.expressions import Expression
from fedweave.kernels.base import side_by_side
from fedweave.types import Array, Leaves

_LIGHT_COST = 200_000  # numbers touched in about the time that it takes to wake a thread
_MANY_CLIENTS = 32  # for each shard: enough that consecutive stretches balance well


class Compiled(Backend):
    """The default backend: it compiles programs with XLA, and shares the clients among threads.

    Results are the same to the bit for the same settings, and to rounding otherwise.

    Args:
        workers: How many threads run clients. By default there is one for each core, or just one
            for work that is too light to share. With accelerators or `devices`, there is one for
            each of those.
        strategy: `"loop"` runs a worker's clients one after another, and is the default on a CPU.
            `"vmap"` runs blocks of them at once, and is the default on an accelerator.
        devices: Some of `jax.devices()`, which the workers take in turn. By default they are this
            machine's accelerators, if JAX has any.

    Examples:
        >>> mean = fw.federated_computation(lambda x: fw.federated_mean(x), "{float32}@CLIENTS")
        >>> with fw.using(fw.backends.Compiled(workers=2)):
        ...     print(mean([1.0, 2.0, 6.0]))
        3.0
    """

    def __init__(
        self,
        workers: int | None = None,
        *,
        strategy: str | None = None,
        devices: Sequence[Any] | None = None,
    ) -> None:
        if strategy not in (None, "loop", "vmap"):
            raise FedweaveValueError(f"`strategy` must be 'loop' or 'vmap', got {strategy!r}.")
        listed = isinstance(devices, Sequence) and all(isinstance(d, jax.Device) for d in devices)
        if devices is not None and not (listed and devices):
            raise FedweaveTypeError(f"`devices` must list some of jax.devices(), got {devices!r}.")
        self._workers = None if workers is None else require_count("workers", workers, 1)
        self._strategy, self._devices = strategy, devices

    @property
    def workers(self) -> int:
        """The most threads that it runs clients on."""
        return len(self._targets)

    @functools.cached_property
    def strategy(self) -> str:  # type: ignore[override]
        """`"loop"` or `"vmap"`: the one that was given, or else the default for its devices."""
        return "vmap" if self._targets[0].blocks else "loop"

    @functools.cached_property
    def _targets(self) -> list[Destination]:
        """Worked out at the first call, since asking for its devices starts JAX."""
        devices = self._devices or [d for d in jax.local_devices() if d.platform != "cpu"]
        accelerated = any(device.platform != "cpu" for device in devices)
        blocks = self._strategy == "vmap" if self._strategy else accelerated
        count = self._workers or len(devices) or cores()
        return [
            Destination(devices[k % len(devices)] if devices else None, blocks)
            for k in range(count)
        ]

    @functools.cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.workers, "fedweave")

    def run(self, program: Expression, arguments: Leaves, invocation: Invocation) -> Leaves:
        return executable_of(program).follow(arguments, invocation, self.run_clients)

    def run_clients(self, work: ClientWork, held: Held, invocation: Invocation) -> None:
        """Adds the phase's totals and stored columns to `held`."""
        phase, count = work.phase, invocation.num_clients
        load = work.load(held, count)
        light = self._workers is None and work.cost * float(load.work.sum()) < _LIGHT_COST
        busy = phase.client.outputs or phase.zero
        parts = shards(load.work, 1 if light else self.workers, work.ordered) if busy else []

        def shard(k: int) -> Partial:
            token = side_by_side.set(len(parts))
            try:
                return work.run_shard(Shard(parts[k], self._targets[k], held, load, invocation))
            finally:
                side_by_side.reset(token)

        work.tidy()
        partials = self._each(shard, len(parts))
        carries, captured = [p.carry for p in partials], [held[var] for var in phase.captured]
        totals = work.merged(carries or [[held[var] for var in phase.zero]], captured)
        held.update(zip(phase.totals, totals, strict=True))
        for index, var in enumerate(phase.stored):
            pieces = [(ks, columns[index]) for p in partials for ks, columns in p.stored]
            held[var] = reassembled(var.type, pieces, count)

    def _each(self, run: Callable[[int], Partial], count: int) -> list[Partial]:
        """This thread runs the first shard, and then any that no other thread has started."""
        futures = {number: self._pool.submit(run, number) for number in range(1, count)}
        try:
            return [
                run(number) if not number or futures[number].cancel() else futures[number].result()
                for number in range(count)
            ]
        finally:
            for future in futures.values():
                future.cancel()

    def __repr__(self) -> str:
        forced = f", strategy={self._strategy!r}" if self._strategy else ""
        return f"Compiled(workers={self.workers}{forced})"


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


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
