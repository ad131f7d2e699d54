"""Noise that is correlated over rounds by a binary tree, as DP-FTRL needs.

The running total after `t` rounds carries one node's noise for each 1 in the binary digits of
`t`. A round adds the node that it completes, and subtracts the lower ones that this replaces.
Whoever has the nodes can subtract the noise.
"""

from typing import Any

import jax
import jax.numpy as jnp

from fedweave.types import StructType, TensorType


def tree_type(period: int, size: int) -> StructType:
    # Each float64 is kept as two words. A 64-bit type in a process's state would change the default
    # dtype of every kernel that takes the state.
    nodes = TensorType("uint32", (period.bit_length(), size, 2))
    return StructType([("round", TensorType("int32")), ("secret_nodes", nodes)])


def grown(number: jax.Array, words: jax.Array, fresh: jax.Array, period: int) -> tuple[Any, Any]:
    """The leaves of the next tree, and this round's noise."""
    number = number % period + 1
    level = jax.lax.population_count((number & -number) - 1)
    nodes = jax.lax.bitcast_convert_type(words, jnp.float64)
    noise = jax.lax.fori_loop(0, level, lambda lower, noise: noise - nodes[lower], fresh)
    words = words.at[level].set(jax.lax.bitcast_convert_type(fresh, jnp.uint32))
    return [number % period, words], noise
