"""Bounded numbers as integers for a secure sum.

A number is sent as `half + rounded(x / step)`, in `[0, 2 * half]`, so zero is exact. A secure sum's
errors name the field at fault, so the field that counts the clients is named for its check.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedweave.ir.private.mechanisms import Grid
from fedweave.kernels.jax.bundles import Bundles
from fedweave.types import Leaves

_CLIENTS = "clients_up_to_max_clients"


class GridCode:
    """For tensors like these. Call its methods with 64-bit types enabled."""

    def __init__(self, grid: Grid, tensors: Any) -> None:
        self._bundles, self._half = Bundles(tensors), 2 ** (grid.bits - 1) - 1
        self._dtype = "uint32" if grid.total_bits <= 32 else "uint64"
        # What each client adds to a count that overflows beyond `max_clients`.
        self._ticket = (2**64 - 1) // grid.max_clients
        self.limits = {_CLIENTS: self._ticket, "value": 2 * self._half}

    def encode(
        self, leaves: Leaves, bound: Any, rounded: Callable[[Any], Any] = jnp.trunc
    ) -> dict[str, Any]:
        """By default it rounds towards zero, so that a norm cannot grow."""

        def levels(x: jax.Array) -> jax.Array:
            unit = jnp.clip(jnp.nan_to_num(x.astype(jnp.float64)) / bound, -1, 1)
            return (rounded(unit * self._half) + self._half).astype(self._dtype)

        ticket = jnp.asarray(np.uint64(self._ticket))
        return {_CLIENTS: ticket, "value": [*map(levels, self._bundles.join(leaves))]}

    def decode(self, totals: Any, bound: Any) -> list[jax.Array]:
        offset = totals[_CLIENTS] // np.uint64(self._ticket) * np.uint64(self._half)

        def number(total: jax.Array) -> jax.Array:
            signed = (total.astype(jnp.uint64) - offset).astype(jnp.int64)
            return signed.astype(jnp.float64) * (bound / self._half)

        return self._bundles.split([*map(number, totals["value"])])
