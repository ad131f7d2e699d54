"""A pytree as one vector: its L2 norm, and how it is clipped, flattened and put back.

Norms are taken in float64, in which no float32 value overflows.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fedweave.kernels.jax.bundles import bundled
from fedweave.types import Type, values

# Norms stay well inside float32's range, so that neither a clip nor its noise is zero or infinite.
LEAST, MOST = 1e-30, 1e30

# Rounding to float32 raises a vector's norm by at most 2**-24 of itself.
_INWARD = 1 - 2.0**-22


def result_dtype(dtype: Any) -> Any:
    """What a mean or a noisy sum of this dtype is given in: at least float32."""
    return jnp.promote_types(dtype, jnp.float32)


def kept_if(keep: jax.Array, value: Any) -> Any:
    """`value`, or else zeros."""
    return jax.tree.map(lambda x: lax.select(keep, x, lax.full_like(x, 0)), value)


def l2_norm(value: Any) -> jax.Array:
    """The L2 norm over all leaves. Call it with 64-bit types enabled."""
    squares = (jnp.sum(jnp.abs(x).astype(jnp.float64) ** 2) for x in bundled(value))
    return jnp.sqrt(sum(squares, jnp.float64(0)))


def clip_factor(norm: jax.Array, limit: Any) -> jax.Array:
    """The factor that brings a vector of this `norm` within `limit`, after rounding too."""
    return jnp.where(norm <= limit, 1, _INWARD * jnp.asarray(limit, jnp.float64) / norm)


def clip(value: Any, limit: Any) -> tuple[Any, jax.Array]:
    """`value` clipped to the norm `limit`, or zero if it is not finite, and if it was within it."""
    with jax.enable_x64(True):
        value = jax.tree.map(lambda x: x.astype(result_dtype(x.dtype)), value)
        norm = l2_norm(value)
        factor = clip_factor(norm, limit)
        scaled = jax.tree.map(lambda x: (x * factor).astype(x.dtype), value)
        return kept_if(jnp.isfinite(norm), scaled), norm <= limit


def unravel(vector: Any, type_: Type) -> Any:
    """A value of `type_` whose leaves are consecutive stretches of `vector`, in its dtype."""
    start = 0

    def take(leaf: Any) -> Any:
        nonlocal start
        start += (count := math.prod(leaf.shape))
        return vector[start - count : start].reshape(leaf.shape)

    return values.build(type_, take)


def size(type_: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in type_.leaves)
