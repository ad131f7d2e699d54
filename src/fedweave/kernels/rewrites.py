"""Faster forms of the convolutions, poolings and products that XLA runs slowly on a CPU.

A rewrite gives the values of its primitive up to rounding, and needs a small multiple of its
operands' memory. A pool breaks ties as the primitive does. The choice is made when the program is
lowered, so other platforms keep the primitive, also in a program that is exported for several.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim
from jax.extend.core import Primitive, primitives

from fedweave.kernels import products, winograd
from fedweave.kernels.fences import fenced
from fedweave.kernels.products import Form, Params

Choice = Callable[..., Form | None]  # from a primitive's parameters and operands

# A window is unrolled, position by position, up to this size. Beyond it, compiling costs too much.
_MAX_TAPS = 49


def rewrite(primitive: Primitive, args: Sequence[Any], params: Params, choose: Choice) -> jax.Array:
    """Apply a primitive, on a CPU in the faster form that `choose` gives."""
    args = [jnp.asarray(x) for x in args]
    original = partial(primitive.bind, **params)
    sharded = not jax.sharding.get_abstract_mesh().empty
    if sharded or any(x.size == 0 for x in args):
        return original(*args)
    faster = choose(params, *args)
    if faster is None:
        return original(*args)
    return lax.platform_dependent(*args, cpu=partial(faster, params), default=original)


def _choose_convolution(params: Params, lhs: jax.Array, rhs: jax.Array) -> Form:
    return _convolution


def _convolution(params: Params, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Convolve with the channels last.

    XLA's fast routine takes only that layout, and XLA arranges it only outside of loops. Inside,
    a gradient, whose layout is always another, falls back to code that is tens of times slower.
    """
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    lhs, rhs = fenced(lhs, rhs)
    lhs = lhs.transpose(lhs_spec[0], *lhs_spec[2:], lhs_spec[1])
    rhs = rhs.transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0])
    out = _channels_last(params, lhs, rhs)
    return out.transpose(np.argsort([out_spec[0], *out_spec[2:], out_spec[1]]))


def _channels_last(params: Params, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    groups = params["feature_group_count"]
    if params["batch_group_count"] != 1:
        # The fast routine knows groups of features only.
        groups = params["batch_group_count"]
        lhs = jnp.moveaxis(lhs.reshape(groups, lhs.shape[0] // groups, *lhs.shape[1:]), 0, -2)
        lhs = lax.collapse(lhs, lhs.ndim - 2)
    last, spatial = lhs.ndim - 1, range(lhs.ndim - 2)
    image = (0, last, *(axis + 1 for axis in spatial))
    layout = lax.ConvDimensionNumbers(image, (last, last - 1, *spatial), image)
    changes = {"dimension_numbers": layout, "feature_group_count": groups, "batch_group_count": 1}
    params = {**params, **changes}
    convolve = partial(primitives.conv_general_dilated_p.bind, **params)
    out = jax.eval_shape(convolve, lhs, rhs)
    if winograd.suits(params, lhs, rhs, out):
        return winograd.convolve(convolve, params["padding"], lhs, rhs)
    # That routine takes one group at a time, which is wasteful when each is a single channel.
    if (
        groups != 1
        and rhs.shape[-2:] == (1, groups)
        and lhs.dtype == out.dtype in (jnp.float32, jnp.float64)
        and _unrollable(rhs.shape[:-2], lhs.shape[1:-1])
        and out.size != 0
    ):
        return _depthwise(params, lhs, rhs, out.shape)
    return convolve(lhs, rhs)


def _depthwise(params: Params, lhs: jax.Array, rhs: jax.Array, shape: Sequence[int]) -> jax.Array:
    edges = zip(params["padding"], params["lhs_dilation"], strict=True)
    config = [(0, 0, 0), *((low, high, gap - 1) for (low, high), gap in edges), (0, 0, 0)]
    lhs = lax.pad(lhs, np.zeros((), lhs.dtype), config)
    window, strides, dilation = (
        (1, *sizes, 1)
        for sizes in (rhs.shape[:-2], params["window_strides"], params["rhs_dilation"])
    )
    weights = rhs.reshape(math.prod(window), rhs.shape[-1])
    taps = _taps(lhs, window, strides, dilation, shape)
    return reduce(lax.add, (x * lax.broadcast(weights[i], shape[:-1]) for i, x in enumerate(taps)))


def _choose_max_pool(params: Params, x: jax.Array) -> Form | None:
    dilated = any(gap != 1 for gap in params["base_dilation"])
    return _max_pool if not dilated and _poolable(params, x) else None


def _max_pool(params: Params, x: jax.Array) -> jax.Array:
    return fenced(reduce(lax.max, _pool_taps(params, x)))[0]


def _choose_max_pool_gradient(params: Params, source: jax.Array, x: jax.Array) -> Form | None:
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
        and _unrollable(window, [*pooled, *strides])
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
    return _taps(padded, window, strides, dilation, _pooled_shape(params, x))


def _unrollable(window: Sequence[int], sizes: Sequence[int]) -> bool:
    return not any(map(is_symbolic_dim, [*window, *sizes])) and math.prod(window) <= _MAX_TAPS


def _taps(
    x: jax.Array,
    window: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
    counts: Sequence[int],
) -> Iterator[jax.Array]:
    """For each position in a window, in row-major order, what all of the windows hold there."""
    offsets = [range(0, size * gap, gap) for size, gap in zip(window, dilation, strict=True)]
    for start in itertools.product(*offsets):
        limit = [i + (n - 1) * step + 1 for i, n, step in zip(start, counts, strides, strict=True)]
        yield lax.slice(x, start, limit, strides)


REWRITES: Mapping[str, Choice] = {
    "conv_general_dilated": _choose_convolution,
    "dot_general": products.faster,
    "reduce_window_max": _choose_max_pool,
    "select_and_scatter_add": _choose_max_pool_gradient,
}
