"""A convolution on a CPU, in the fastest of its forms.

All of them have the channels last. XLA's fast routine takes only that layout, and XLA arranges it
only outside of loops. Inside, a gradient, whose layout is always another, falls back to code that
is tens of times slower.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim
from jax.extend.core import primitives

from fedweave.kernels.jax.fences import fenced
from fedweave.kernels.jax.rewrites import winograd
from fedweave.kernels.jax.rewrites.products import Params
from fedweave.kernels.jax.rewrites.windows import taps, unrollable

Live = Callable[[int], jax.Array]  # the size of an axis of the left operand, without its padding

# XLA's routine is slow on a filter with few weights and few outputs, as a first layer's is.
_FEW, _NARROW = 27, range(8, 32)


def convolve(params: Params, lhs: jax.Array, rhs: jax.Array, live: Live) -> jax.Array:
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    lhs_order, rhs_order = _last(lhs_spec), (*rhs_spec[2:], rhs_spec[1], rhs_spec[0])
    out = jax.eval_shape(partial(primitives.conv_general_dilated_p.bind, **params), lhs, rhs)
    out = out.update(shape=[out.shape[axis] for axis in _last(out_spec)])
    params, lhs = _cropped(params, lhs)
    result = _tiled(params, lhs.transpose(lhs_order), rhs.transpose(rhs_order), out, live)
    if result is None:
        lhs, rhs = fenced(lhs, rhs)
        result = _direct(params, lhs.transpose(lhs_order), rhs.transpose(rhs_order), out)
    return result.transpose(np.argsort(_last(out_spec)))


def _last(spec: Sequence[int]) -> tuple[int, ...]:
    return spec[0], *spec[2:], spec[1]


def _cropped(params: Params, lhs: jax.Array) -> tuple[Params, jax.Array]:
    """The same convolution with no negative padding, some of which XLA's routine misreads."""
    if all(not is_symbolic_dim(edge) and edge >= 0 for pair in params["padding"] for edge in pair):
        return params, lhs
    config, spatial = [(0, 0, 0)] * lhs.ndim, params["dimension_numbers"].lhs_spec[2:]
    for axis, pair, gap in zip(spatial, params["padding"], params["lhs_dilation"], strict=True):
        config[axis] = *pair, gap - 1
    done = {"padding": ((0, 0),) * len(spatial), "lhs_dilation": (1,) * len(spatial)}
    return {**params, **done}, lax.pad(lhs, np.zeros((), lhs.dtype), config)


def _tiled(
    params: Params, lhs: jax.Array, rhs: jax.Array, out: Any, live: Live
) -> jax.Array | None:
    """By minimal filtering, if that pays. Asking for a `precision` keeps the plain sum."""
    steps = {*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]}
    window, image = rhs.shape[:-2], out.shape[1:-1]
    if not (
        steps == {params["feature_group_count"], params["batch_group_count"]} == {1}
        and params["precision"] is None
        and lhs.dtype == rhs.dtype == out.dtype == jnp.float32
        and not any(map(is_symbolic_dim, window + image + lhs.shape[1:-1]))
        and 0 not in image
    ):
        return None
    # A filter's gradient has a long window and few outputs, and its images are the channels.
    gradient = window > image
    window, image = (image, window) if gradient else (window, image)
    images = lhs.swapaxes(0, -1) if gradient else lhs
    tiling = winograd.Tiling(window, params["padding"], image)
    channels = images.shape[-1], out.shape[-1]
    if any(map(is_symbolic_dim, channels)) or not tiling.pays(images.shape[0], *channels):
        return None
    batch, feature, *_ = params["dimension_numbers"].lhs_spec
    if not gradient:
        return winograd.convolve(tiling, images, rhs, live(batch))
    errors = jnp.moveaxis(rhs, -2, 0)
    return jnp.moveaxis(winograd.filter_gradient(tiling, images, errors, live(feature)), -2, 0)


def _direct(params: Params, lhs: jax.Array, rhs: jax.Array, out: Any) -> jax.Array:
    groups = params["feature_group_count"]
    if params["batch_group_count"] != 1:
        # The fast routine knows groups of features only.
        groups = params["batch_group_count"]
        lhs = jnp.moveaxis(lhs.reshape(groups, lhs.shape[0] // groups, *lhs.shape[1:]), 0, -2)
        lhs = lax.collapse(lhs, lhs.ndim - 2)
    window, (inputs, outputs) = rhs.shape[:-2], rhs.shape[-2:]
    if (
        lhs.dtype == out.dtype in (jnp.float32, jnp.float64)
        and unrollable(window, lhs.shape[1:-1])
        and out.size != 0
    ):
        # It takes one group at a time, which is wasteful when each is a single channel.
        if groups != 1 and (inputs, outputs) == (1, groups):
            return _unrolled(params, lhs, rhs, out.shape)
        known = not any(map(is_symbolic_dim, (inputs, outputs)))
        if groups == 1 and known and math.prod(window) * inputs <= _FEW and outputs in _NARROW:
            return fenced(_unrolled(params, lhs, rhs, out.shape))[0]
    last, spatial = lhs.ndim - 1, range(lhs.ndim - 2)
    image = (0, last, *(axis + 1 for axis in spatial))
    layout = lax.ConvDimensionNumbers(image, (last, last - 1, *spatial), image)
    changes = {"dimension_numbers": layout, "feature_group_count": groups, "batch_group_count": 1}
    return primitives.conv_general_dilated_p.bind(lhs, rhs, **{**params, **changes})


def _unrolled(params: Params, lhs: jax.Array, rhs: jax.Array, shape: Sequence[int]) -> jax.Array:
    """A term for each weight of a filter. It is depthwise, or has only one group."""
    edges = zip(params["padding"], params["lhs_dilation"], strict=True)
    config = [(0, 0, 0), *((low, high, gap - 1) for (low, high), gap in edges), (0, 0, 0)]
    [lhs] = fenced(lax.pad(lhs, np.zeros((), lhs.dtype), config))
    window = (1, *rhs.shape[:-1])
    strides, dilation = ((1, *params[key], 1) for key in ("window_strides", "rhs_dilation"))
    weights = rhs.reshape(math.prod(window), rhs.shape[-1])
    slices = taps(lhs, window, strides, dilation, (*shape[:-1], lhs.shape[-1] // window[-1]))
    terms = (x * lax.broadcast(weights[i], shape[:-1]) for i, x in enumerate(slices))
    return reduce(lax.add, terms)
