"""A client's value as one vector: its L2 norm, and how it is clipped, flattened and summed.

Norms and sums are taken in float64, in which no float32 value overflows.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import fedweave as fw
from fedweave.errors import FedweaveTypeError
from fedweave.kernels.jax.bundles import bundled
from fedweave.kernels.jax.fences import fenced
from fedweave.types import is_static, leaf_paths, values

# Rounding to float32 raises a vector's norm by at most 2**-24 of itself.
_INWARD = 1 - 2.0**-22


def member(value: fw.Value) -> fw.Type:
    """The unplaced type of a value that is to be aggregated."""
    type_: Any = value.type_signature.children[0]
    for path, leaf in zip(leaf_paths(type_, "value"), type_.leaves, strict=True):
        if not is_static(leaf) or leaf.dtype.kind == "c":
            raise FedweaveTypeError(
                f"{path}: expected real numbers of a known shape, found {leaf}. Convert it first."
            )
    return type_


def result_dtype(dtype: Any) -> Any:
    """What a mean of this dtype is given in: at least float32."""
    return jnp.promote_types(dtype, jnp.float32)


def narrow(tree: Any, type_: fw.Type) -> Any:
    """Leaves that were computed in float64, as the result for values of `type_`."""
    leaves = iter(jax.tree.leaves(tree))
    return values.build(type_, lambda leaf: next(leaves).astype(result_dtype(leaf.dtype)))


def is_finite(value: Any) -> jax.Array:
    """Behind a barrier, or XLA would repeat the reduction for each leaf that depends on it."""
    return fenced(jnp.array([jnp.isfinite(x).all() for x in bundled(value)], bool).all())[0]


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


def ravel(value: Any) -> jax.Array:
    leaves = [x.ravel().astype(result_dtype(x.dtype)) for x in jax.tree.leaves(value)]
    return jnp.concatenate([jnp.zeros(0, jnp.float32), *leaves])


def unravel(vector: jax.Array, type_: fw.Type) -> Any:
    """The inverse of `ravel`, in the dtype of `vector`."""
    start = 0

    def take(leaf: Any) -> jax.Array:
        nonlocal start
        start += (count := math.prod(leaf.shape))
        return vector[start - count : start].reshape(leaf.shape)

    return values.build(type_, take)


def size(type_: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in type_.leaves)


def decoded_sum(message: fw.Value, decode: Callable[[Any], Any] = lambda x: x) -> fw.Value:
    """The float64 total of `decode(message)`. Only the message leaves a client."""
    sent: Any = message.type_signature

    def widened(message: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(jnp.float64), decode(message))

    def zero() -> Any:
        with jax.enable_x64(True):
            blank = values.build(sent.member, lambda leaf: jnp.zeros(leaf.shape, leaf.dtype))
            return jax.tree.map(jnp.zeros_like, widened(blank))

    def merge(total: Any, more: Any) -> Any:
        return jax.tree.map(jnp.add, total, more)

    def accumulate(total: Any, message: Any) -> Any:
        return merge(total, widened(message))

    start = fw.jax_computation(zero)()
    return fw.federated_aggregate(message, start, accumulate, merge, lambda total: total)


def decoded_mean(
    message: fw.Value, weight: fw.Value, decode: Callable[[Any], Any], type_: fw.Type
) -> fw.Value:
    """The weighted mean of `decode(message)`, or zero if there is no weight."""

    def weigh(sent: Any) -> Any:
        weight = sent["weight"].astype(jnp.float64)
        return jax.tree.map(lambda x: x * weight, decode(sent["message"])), weight

    totals = decoded_sum(fw.federated_zip({"message": message, "weight": weight}), weigh)
    return fw.federated_map(lambda total, weight: narrow(divide(total, weight), type_), totals)


def divide(total: Any, weight: jax.Array) -> Any:
    divisor = jnp.where(weight == 0, 1, weight)
    return jax.tree.map(lambda x: x / divisor, total)
