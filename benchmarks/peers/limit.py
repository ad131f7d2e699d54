"""The arithmetic limit: a workload's multiplications at the machine's best matrix rate."""

import math

import jax
import numpy as np

from benchmarks.measuring import timed


def best_rate() -> float:
    """Multiplications a second in the fastest `float32` product, by NumPy or XLA, on all cores."""
    rates = []
    for n in (1024, 2048):
        square = np.ones((n, n), np.float32)
        for multiply, a in [(np.matmul, square), (jax.jit(jax.lax.dot), jax.device_put(square))]:
            rates += [n**3 / timed(multiply, a, a)[0] for _ in range(5)]
    return max(rates)


def multiplications(name: str, params, columns) -> int:
    """In the matrix products and convolutions that training on one row needs.

    Each is done forward, for its weights' gradient, and for its input's unless that is the data.
    """
    if name == "char":  # The embedding is a look-up, and has a gradient.
        matrices = [w for layer in params[1:] for w in layer if w.ndim == 2]
        return 3 * columns["y"].shape[1] * sum(w.size for w in matrices)
    pixels = math.prod(columns["x"].shape[1:])
    if name == "resnet":  # Twice the channels come with a quarter of the pixels.
        (first, _), *blocks, (head, _) = params
        filters = [first, *(w for block in blocks for w in block)]
        forward = [w.size * pixels // (w.shape[-1] // first.shape[-1]) ** 2 for w in filters]
        forward.append(head.size)
    else:  # Each pooling leaves a quarter of the pixels.
        weights = enumerate(w for w, _ in params)
        forward = [w.size * (pixels // 4**k if w.ndim == 4 else 1) for k, w in weights]
    return 3 * sum(forward) - forward[0]
