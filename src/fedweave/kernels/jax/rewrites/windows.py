"""A sliding window, unrolled into one slice for each of its positions."""

import itertools
import math
from collections.abc import Iterator, Sequence

import jax
from jax import lax
from jax.export import is_symbolic_dim

_MAX_TAPS = 49  # Beyond this size of window, compiling costs too much.


def unrollable(window: Sequence[int], sizes: Sequence[int]) -> bool:
    return not any(map(is_symbolic_dim, [*window, *sizes])) and math.prod(window) <= _MAX_TAPS


def taps(
    x: jax.Array,
    window: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
    counts: Sequence[int],
) -> Iterator[jax.Array]:
    """For each position in a window, in row-major order, what all of the windows hold there."""
    offsets = [range(0, size * gap, gap) for size, gap in zip(window, dilation, strict=True)]
    for start in itertools.product(*offsets):
        limit = [i + (n - 1) * step + 1 for i, n, step in zip(start, counts, strides, strict=True)]
        yield lax.slice(x, start, limit, strides)
