"""Gaussian noise in which every value has secret bits of its own, and the clip that scales it.

A JAX key holds 64 bits at most, so whoever guessed it could subtract all the noise that it gave.
Call all of this with 64-bit types enabled.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from fedweave.kernels.jax.bundles import Bundles
from fedweave.kernels.jax.norms import LEAST, MOST
from fedweave.types import Leaves, TensorType


def standard_normal(high: Any, low: Any) -> jax.Array:
    """A number for each pair of 32-bit words."""
    # An odd multiple of 2**-53 in (-1, 1): exact, symmetric, and never at an end.
    odd = (high.astype(jnp.float64) - 2.0**31) * 2.0**22 + (low >> 10 | 1).astype(jnp.float64)
    return math.sqrt(2) * jax.lax.erf_inv(odd * 2.0**-53)


def entropy_for(leaf: Any) -> TensorType:
    """The type of the words that the noise for a tensor is made of."""
    return TensorType("uint32", (2, math.prod(leaf.shape)))


def noise_like(tensors: Any, words: Leaves, stddev: Any) -> list[jax.Array]:
    bundles = Bundles(tensors)
    high, low = (bundles.join([own[k] for own in words]) for k in range(2))
    return bundles.split([stddev * standard_normal(*two) for two in zip(high, low, strict=True)])


def usable_clip(clip: Any) -> jax.Array:
    """A program may compute any clip. With a tiny one, norms would underflow and pass it."""
    return jnp.clip(jnp.nan_to_num(jnp.asarray(clip, jnp.float64)), LEAST, MOST)
