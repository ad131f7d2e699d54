"""A client's value as one vector: how it is checked, flattened and summed in float64."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.errors import FedweaveTypeError
from fedweave.kernels.jax.bundles import bundled
from fedweave.kernels.jax.fences import fenced
from fedweave.kernels.jax.norms import result_dtype
from fedweave.types import is_static, leaf_paths, values


def member(value: fw.Value) -> fw.Type:
    """The unplaced type of a value that is to be aggregated."""
    type_: Any = value.type_signature.children[0]
    for path, leaf in zip(leaf_paths(type_, "value"), type_.leaves, strict=True):
        if not is_static(leaf) or leaf.dtype.kind == "c":
            raise FedweaveTypeError(
                f"{path}: expected real numbers of a known shape, found {leaf}. Convert it first."
            )
    return type_


def narrow(tree: Any, type_: fw.Type) -> Any:
    """Leaves that were computed in float64, as the result for values of `type_`."""
    leaves = iter(jax.tree.leaves(tree))
    return values.build(type_, lambda leaf: next(leaves).astype(result_dtype(leaf.dtype)))


def is_finite(value: Any) -> jax.Array:
    """Behind a barrier, or XLA would repeat the reduction for each leaf that depends on it."""
    return fenced(jnp.array([jnp.isfinite(x).all() for x in bundled(value)], bool).all())[0]


def ravel(value: Any) -> jax.Array:
    leaves = [x.ravel().astype(result_dtype(x.dtype)) for x in jax.tree.leaves(value)]
    return jnp.concatenate([jnp.zeros(0, jnp.float32), *leaves])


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
