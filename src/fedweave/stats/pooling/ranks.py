"""Exact quantiles in each group of rows, from counts alone: radix selection, a byte in each call.

A float's bits become a key that sorts as the float does. For each rank that is sought, the server
knows the leading bytes of its key, and the clients count the next byte of the keys that begin so.
"""

import jax
import jax.numpy as jnp
import numpy as np

from fedweave.stats.pooling.pool import PooledTable
from fedweave.stats.pooling.queries import Arrays, Query
from fedweave.types import Array

CALLS, QUARTILES = 8, np.array([0.25, 0.5, 0.75])

_SIGN = np.uint64(2**63)


class NextBytes(Query, frozen=True):
    """Of a frame's `values`: for all rows, and then for each `group`."""

    groups: int
    columns: int

    @property
    def batch_size(self) -> int:
        return 4096

    @property
    def shape(self) -> tuple[int, int, int]:
        return 1 + self.groups, self.columns, 2 * len(QUARTILES)

    @property
    def given(self) -> dict[str, str]:
        return {"prefix": f"uint64{list(self.shape)}", "shift": "uint64"}

    def terms(self, batch: Arrays, given: Arrays) -> Arrays:
        bits = jax.lax.bitcast_convert_type(values := batch["values"][..., None], jnp.uint64)
        leading = jnp.where(bits >= _SIGN, ~bits, bits | _SIGN) >> given["shift"]
        firsts = 256 * jnp.arange(np.prod(self.shape)).reshape(self.shape)

        def counted(row: jax.Array | int) -> jax.Array:
            matches = (leading >> 8 == given["prefix"][row]) & ~jnp.isnan(values)
            slots = firsts[row] + (leading & 255).astype(jnp.int64)
            return jnp.zeros(256 * firsts.size, jnp.int64).at[slots].add(matches.astype(jnp.int64))

        counts = counted(0) + (counted(1 + batch["group"]) if self.groups else 0)
        return {"counts": counts.reshape(*self.shape, 256)}


def quartiles(pooled: PooledTable, query: NextBytes, count: Array) -> Array:
    """As R and NumPy interpolate them, for the `count` values of each group and column."""
    lower, share = np.divmod(QUARTILES * (count[..., None] - 1), 1)
    ranks = np.concatenate([lower, lower + (share > 0)], -1).astype(np.int64)
    keys = np.zeros(query.shape, np.uint64)
    for shift in range(56, -1, -8):
        counts = pooled.total(query, prefix=keys, shift=np.uint64(shift))["counts"]
        passed = counts.cumsum(-1) <= ranks[..., None]
        keys = keys << 8 | passed.sum(-1).astype(np.uint64)
        ranks -= (counts * passed).sum(-1)
    found = np.where(keys >= _SIGN, keys ^ _SIGN, ~keys).view(np.float64)
    below, above = np.split(np.where(count[..., None] > 0, found, np.nan), 2, -1)
    return below + (above - below) * share
