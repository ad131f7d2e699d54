"""Exact quantiles with no value leaving a client: radix selection, a byte in each phase.

A float's bits become a key that sorts as the float does. For each rank that is sought, the server
holds the leading bytes of its key, and its rank among the values that begin so. The clients count
the next byte of those values.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fedweave as fw
from fedweave.analytics.columns import Batch, Columns
from fedweave.analytics.histogram import tallied
from fedweave.types import Array


def exact_quantiles(columns: Columns, cohort: fw.Value, levels: Array) -> fw.Value:
    """`float64[width, levels]`, at the server, interpolated between two neighbouring ranks."""
    narrow = all(np.can_cast(type_.dtype, np.float32) for type_ in columns.types.values())
    real, bits = (np.float32, np.uint32) if narrow else (np.float64, np.uint64)
    size = 8 * np.dtype(bits).itemsize
    sign, shape = bits(2 ** (size - 1)), (columns.width, 2 * len(levels))

    def next_bytes(batch: Batch, prefix: jax.Array, shift: jax.Array) -> jax.Array:
        x = jnp.repeat(columns.matrix(batch), shape[1], axis=1)
        raw = jax.lax.bitcast_convert_type(x.astype(real), bits)
        leading = jnp.where(raw >= sign, ~raw, raw | sign) >> shift
        counted = ~jnp.isnan(x) & (leading >> 8 == prefix.ravel())
        return tallied((leading & 255).astype(jnp.int32), counted, 256).reshape(*shape, 256)

    def first_ranks(counts: jax.Array) -> Any:
        last = counts[:, 0].sum(axis=1, keepdims=True) - 1
        rank, share = jnp.divmod(levels * last, 1)
        ranks = jnp.hstack([rank, rank + (share > 0)]).astype(jnp.int64)
        return ranks, jnp.where(last < 0, jnp.nan, share)

    @fw.jax_computation
    def narrowed(prefix: jax.Array, ranks: jax.Array, counts: jax.Array) -> Any:
        passed = jnp.cumsum(counts, axis=-1) <= ranks[..., None]
        return prefix << 8 | passed.sum(axis=-1).astype(bits), ranks - (counts * passed).sum(-1)

    def interpolated(keys: jax.Array, share: jax.Array) -> jax.Array:
        found = jax.lax.bitcast_convert_type(jnp.where(keys >= sign, keys ^ sign, ~keys), real)
        below, above = jnp.hsplit(found.astype(jnp.float64), 2)
        return jnp.where((below == above) & ~jnp.isnan(share), below, _between(below, above, share))

    zero = np.zeros((*shape, 256), np.int64)
    prefix = fw.federated_value(np.zeros(shape, bits), fw.SERVER)
    for shift in range(size - 8, -1, -8):
        given = fw.federated_broadcast(prefix), fw.federated_value(bits(shift), fw.CLIENTS)
        counts = fw.federated_sum(columns.fold(cohort, next_bytes, zero, jnp.add, *given))
        if shift == size - 8:
            ranks, share = fw.federated_map(first_ranks, counts)
        prefix, ranks = fw.federated_map(narrowed, (prefix, ranks, counts))
    return fw.federated_map(interpolated, (prefix, share))


def _between(below: jax.Array, above: jax.Array, share: jax.Array) -> jax.Array:
    gap = above - below
    return jnp.where(jnp.isfinite(gap), below + gap * share, below * (1 - share) + above * share)
