"""FedAvg tuned by hand in JAX, with a thread for each core. It uses nothing of Fedweave's."""

import functools
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.workloads import RATE, loss


def convolve_patches(images, filters):
    """A convolution as one matrix product, whose gradient stays fast inside a loop."""
    (rows, height, width, _), side = images.shape, len(filters)
    framed = jnp.pad(images, [(0, 0), (side // 2,) * 2, (side // 2,) * 2, (0, 0)])
    shifts = itertools.product(range(side), repeat=2)
    patches = jnp.concatenate([framed[:, i : i + height, j : j + width] for i, j in shifts], -1)
    matrix = filters.reshape(-1, filters.shape[-1])
    return (patches.reshape(-1, len(matrix)) @ matrix).reshape(rows, height, width, -1)


def pool_reshaped(images):
    rows, height, width, channels = images.shape
    return images.reshape(rows, height // 2, 2, width // 2, 2, channels).max((2, 4))


class ByHand:
    """A round, as a function of the parameters and the clients' numbers.

    With `looped`, a thread's clients go through one compiled loop. Otherwise each step is
    dispatched from Python, where XLA's own convolution is fast.
    """

    def __init__(self, columns, sizes, batch, looped):
        self.columns, self.sizes, self.batch = jax.device_put(columns), sizes, batch
        self.starts = np.cumsum(sizes) - sizes
        self.loss = functools.partial(loss, pool=pool_reshaped)
        if looped:
            self.loss = functools.partial(self.loss, convolve=convolve_patches)
        self.shard = self._looped if looped else self._stepped
        self.step, self.fold = jax.jit(self._step), jax.jit(self._fold)
        self.workers = len(os.sched_getaffinity(0))
        self.pool = ThreadPoolExecutor(self.workers)

    def __call__(self, params, cohort):
        def total(clients):
            return jax.block_until_ready(self.shard(params, clients, len(cohort)))

        totals = list(self.pool.map(total, self._balanced(cohort)))
        return _apply(params, totals, float(self.sizes[cohort].sum()))

    def _balanced(self, cohort):
        shards, loads = [[] for _ in range(self.workers)], [0] * self.workers
        pairs = zip(self.sizes[cohort].tolist(), cohort.tolist(), strict=True)
        for size, client in sorted(pairs, reverse=True):
            lightest = loads.index(min(loads))
            shards[lightest].append(client)
            loads[lightest] += self._steps(size) + 1
        return shards

    def _steps(self, size):
        return (size + self.batch - 1) // self.batch

    def _step(self, columns, start, size, number, params):
        done = number * self.batch
        batch = {
            k: lax.dynamic_slice_in_dim(v, start + done, self.batch) for k, v in columns.items()
        }
        live = (done + jnp.arange(self.batch) < size).astype(jnp.float32)
        grads = jax.grad(lambda p: (self.loss(p, batch) * live).sum() / live.sum())(params)
        return jax.tree.map(lambda p, g: p - RATE * g, params, grads)

    def _fold(self, params, columns, starts, sizes, count):
        def client(k, total):
            step = functools.partial(self._step, columns, starts[k], sizes[k])
            trained = lax.fori_loop(0, self._steps(sizes[k]), step, params)
            return _add(total, trained, params, sizes[k])

        return lax.fori_loop(0, count, client, jax.tree.map(jnp.zeros_like, params))

    def _looped(self, params, clients, room):
        padded = clients + [0] * (room - len(clients))
        return self.fold(
            params, self.columns, self.starts[padded], self.sizes[padded], len(clients)
        )

    def _stepped(self, params, clients, room):
        total = jax.tree.map(jnp.zeros_like, params)
        for client in clients:
            trained, start, size = params, int(self.starts[client]), int(self.sizes[client])
            for number in range(self._steps(size)):
                trained = self.step(self.columns, start, size, number, trained)
            total = _add_in_place(total, trained, params, size)
        return total


def _add(total, trained, params, size):
    return jax.tree.map(lambda t, q, p: t + size * (q - p), total, trained, params)


_add_in_place = jax.jit(_add, donate_argnums=0)


@jax.jit
def _apply(params, totals, rows):
    return jax.tree.map(lambda p, *parts: p + sum(parts) / rows, params, *totals)
