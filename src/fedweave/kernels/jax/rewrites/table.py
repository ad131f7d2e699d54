"""Faster forms of the convolutions, poolings and products that XLA runs slowly on a CPU.

A rewrite gives the values of its primitive up to rounding, and needs a small multiple of its
operands' memory. A pool breaks ties as the primitive does. The choice is made when the program is
lowered, so other platforms keep the primitive, also in a program that is exported for several.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, primitives

from fedweave.kernels.jax.fences import fenced
from fedweave.kernels.jax.rewrites import convolutions, products
from fedweave.kernels.jax.rewrites.products import Form, Params
from fedweave.kernels.jax.rewrites.windows import taps, unrollable

_plain_products = ContextVar("plain_products", default=False)


@contextlib.contextmanager
def plain_products() -> Iterator[None]:
    """For a caller that reads the products in what it traces, and has its own form for them."""
    token = _plain_products.set(True)
    try:
        yield
    finally:
        _plain_products.reset(token)


class Surroundings(NamedTuple):
    """What is known of an operation, beside its parameters and operands."""

    read_once: bool  # of a product's result
    live: Callable[[int], Any]  # the size of an axis of the first operand, without its padding


def rewrite(
    primitive: Primitive, args: Sequence[Any], params: Params, context: Surroundings
) -> jax.Array:
    """Apply one of the primitives in `REWRITES`, on a CPU in its faster form if it has one."""
    args = [jnp.asarray(x) for x in args]
    original = partial(primitive.bind, **params)
    sharded = not jax.sharding.get_abstract_mesh().empty
    if sharded or any(x.size == 0 for x in args):
        return original(*args)
    faster = REWRITES[primitive.name](context, params, *args)
    if faster is None:
        return original(*args)
    return lax.platform_dependent(*args, cpu=partial(faster, params), default=original)


def _choose_convolution(context: Surroundings, params: Params, *operands: jax.Array) -> Form:
    return partial(convolutions.convolve, live=context.live)


def _choose_product(context: Surroundings, params: Params, *operands: jax.Array) -> Form | None:
    if _plain_products.get():
        return None
    return (products.fusable if context.read_once else products.faster)(params, *operands)


def _choose_max_pool(context: Surroundings, params: Params, x: jax.Array) -> Form | None:
    dilated = any(gap != 1 for gap in params["base_dilation"])
    return _max_pool if not dilated and _poolable(params, x) else None


def _max_pool(params: Params, x: jax.Array) -> jax.Array:
    return fenced(reduce(lax.max, _pool_taps(params, x)))[0]


def _choose_max_pool_gradient(
    context: Surroundings, params: Params, source: jax.Array, x: jax.Array
) -> Form | None:
    is_max = params["select_prim"] is primitives.ge_p
    return _max_pool_gradient if is_max and _poolable(params, x) else None


def _max_pool_gradient(params: Params, source: jax.Array, x: jax.Array) -> jax.Array:
    """Send each window's gradient to its first maximum, by comparing where XLA would scatter.

    Cut the operand into blocks of one stride. A window starts at a block and covers a few, so each
    block receives from a few windows: from one, unless they overlap.
    """
    window, strides = params["window_dimensions"], params["window_strides"]
    best, *others = _pool_taps(params, x)
    winner = jnp.zeros(source.shape, jnp.int32)
    for position, candidate in enumerate(others, 1):
        keep = best >= candidate
        best, winner = jnp.where(keep, best, candidate), jnp.where(keep, winner, position)

    spans = [-(-size // stride) for size, stride in zip(window, strides, strict=True)]
    positions = np.full(np.multiply(spans, strides), -1, np.int32)
    positions[tuple(map(slice, window))] = np.arange(math.prod(window)).reshape(window)

    def received(shift: tuple[int, ...]) -> jax.Array:
        block = positions[
            tuple(slice(i * n, i * n + n) for i, n in zip(shift, strides, strict=True))
        ]
        edges = [(i, span - 1 - i) for i, span in zip(shift, spans, strict=True)]
        # Each axis becomes two: the block, and the place within it.
        won, value = (
            lax.expand_dims(jnp.pad(a, edges), range(1, 2 * x.ndim, 2)) for a in (winner, source)
        )
        return jnp.where(won == np.expand_dims(block, tuple(range(0, 2 * x.ndim, 2))), value, 0)

    blocks = reduce(lax.add, map(received, np.ndindex(*spans)))
    out = blocks.reshape([math.prod(blocks.shape[2 * i : 2 * i + 2]) for i in range(x.ndim)])
    crops = zip(params["padding"], x.shape, out.shape, strict=True)
    config = [(-low, wanted + low - size, 0) for (low, _), wanted, size in crops]
    return lax.pad(out, np.zeros((), out.dtype), config)


def _poolable(params: Params, x: jax.Array) -> bool:
    window, strides = params["window_dimensions"], params["window_strides"]
    axes = zip(x.shape, window, strides, params["padding"], strict=True)
    pooled = [size for size, *steps, edges in axes if (*steps, *edges) != (1, 1, 0, 0)]
    return (
        x.dtype in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
        and unrollable(window, [*pooled, *strides])
        and all(edge >= 0 for edges in params["padding"] for edge in edges)
        and 0 not in _pooled_shape(params, x)
    )


def _pooled_shape(params: Params, x: jax.Array) -> tuple[int, ...]:
    keys = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    return lax.reduce_window_shape_tuple(x.shape, *map(params.get, keys))


def _pool_taps(params: Params, x: jax.Array) -> Iterator[jax.Array]:
    padded = lax.pad(x, np.array(-np.inf, x.dtype), [(lo, hi, 0) for lo, hi in params["padding"]])
    window, strides = params["window_dimensions"], params["window_strides"]
    dilation = params.get("window_dilation", [1] * x.ndim)
    return taps(padded, window, strides, dilation, _pooled_shape(params, x))


REWRITES: Mapping[str, Callable[..., Form | None]] = {
    "conv_general_dilated": _choose_convolution,
    "dot_general": _choose_product,
    "reduce_window_max": _choose_max_pool,
    "select_and_scatter_add": _choose_max_pool_gradient,
}
