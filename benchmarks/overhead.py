"""What the language itself costs: in a small call, and in a long program."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

import fedweave as fw
from benchmarks.measuring import Row, timed

LINKS = 2000


def call() -> Iterator[Row]:
    @fw.jax_computation("float32", "float32")
    def over(reading, limit):
        return (reading > limit).astype("float32")

    @fw.federated_computation("{float32}@CLIENTS", "float32@SERVER")
    def share_over(readings, limit):
        return fw.federated_mean(fw.federated_map(over, (readings, fw.federated_broadcast(limit))))

    for what, fn, first in (
        ("local", over, 68.0),
        ("federated", share_over, [68.0, 71.5, 70.2, 69.0]),
    ):
        seconds = [timed(fn, first, 70.0)[0] for _ in range(2001)][1:]
        yield Row(f"a warm {what} call", 1000 * np.median(seconds), 0.5, "ms")


def chains() -> Iterator[Row]:
    once = fw.jax_computation(lambda x: jnp.sin(x) + 0.1)
    twice = fw.jax_computation(lambda x, y: jnp.sin(x) * 0.5 + jnp.cos(y))
    yield chain("each result used once", once)
    yield chain("each result used twice", lambda x: twice(x, x))


def chain(what, link) -> Row:
    """The time to trace, compile and run it."""

    def program(x):
        for _ in range(LINKS):
            x = link(x)
        return x

    start = np.linspace(0, 1, 8, dtype=np.float32)
    seconds, result = timed(lambda: fw.federated_computation(program, "float32[8]")(start))
    with fw.using(fw.backends.Reference()):
        np.testing.assert_allclose(result, program(start), atol=1e-5)
    return Row(f"{LINKS:,} calls, {what}", seconds, 10, "s")
