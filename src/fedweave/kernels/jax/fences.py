"""Has XLA compute an array once and store it, where it would repeat the work in each reader."""

import jax
import jax.numpy as jnp
from jax import lax


def fenced(*arrays: jax.Array) -> list[jax.Array]:
    """The same arrays, after a loop that XLA cannot tell will never turn.

    A barrier alone would not do: on a CPU it is removed before operations are fused.
    """
    start = lax.optimization_barrier(False), [*arrays]
    return lax.while_loop(
        lambda at: at[0], lambda at: (False, [*map(jnp.zeros_like, at[1])]), start
    )[1]
