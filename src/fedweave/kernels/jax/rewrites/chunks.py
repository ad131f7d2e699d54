"""Work on a batch, a few rows at a time.

What a chunk needs in between then stays in the cache, and chunks of padding are passed over.
The last chunk ends where the batch does, so it may overlap the one before it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import min_dim

from fedweave.kernels.jax.sizes import Size


def mapped(fn: Callable[[jax.Array], jax.Array], x: jax.Array, rows: int, live: Any) -> jax.Array:
    """`fn(x)`, for a function that treats each row alone. Only the first `live` are sure to be."""
    size = min_dim(rows, x.shape[0])
    like = jax.eval_shape(fn, x[:size])

    def step(start: jax.Array, out: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(out, fn(_chunk(x, start, size)), start, 0)

    return _each(step, jnp.zeros((x.shape[0], *like.shape[1:]), like.dtype), rows, live)


def summed(
    fn: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    y: jax.Array,
    rows: int,
    live: Any,
) -> jax.Array:
    """`fn(x, y)`, for a sum over the rows that is linear in `y`, which is zero after `live`."""
    size = min_dim(rows, x.shape[0])
    like = jax.eval_shape(fn, x[:size], y[:size])

    def step(start: jax.Array, total: jax.Array) -> jax.Array:
        part, overlap = _chunk(y, start, size), start - jnp.int32(x.shape[0] - size)
        repeated = lax.broadcasted_iota(jnp.int32, part.shape, 0) < overlap
        return total + fn(_chunk(x, start, size), jnp.where(repeated, 0, part))

    return _each(step, jnp.zeros(like.shape, like.dtype), rows, live)


def _chunk(x: jax.Array, start: jax.Array, size: Size) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False)


def _each(step: Callable[..., jax.Array], first: jax.Array, rows: int, live: Any) -> jax.Array:
    # The barrier keeps even one turn a loop, which has XLA store the operands as a fence would.
    stop = lax.optimization_barrier(jnp.asarray(live, jnp.int32))
    return lax.while_loop(
        lambda at: at[0] < stop, lambda at: (at[0] + rows, step(*at)), (jnp.int32(0), first)
    )[1]
