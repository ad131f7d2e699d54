"""Pools in any number of dimensions, with the channels last. A tie goes to the first maximum."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fedweave.kernels.torch.layouts import ChannelsLast, channels_last, plain
from fedweave.kernels.torch.rules.convolutions import per_axis
from fedweave.kernels.torch.rules.reductions import position
from fedweave.kernels.torch.table import RuleContext, rule

Sizes = Sequence[int]


def on_images(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` gets a batch with the channels last, and the sizes of the result's other axes.

    PyTorch also takes one image with no batch axis, so the rows may be on what it calls channels.
    """

    def adapted(x: Any, *args: Any, step: RuleContext) -> list[Any]:
        rank = int(re.findall(r"(\d)d", step.operation)[0])
        batched = len(x.shape) == rank + 2
        images = channels_last(x) if batched else plain(x)[..., None]
        found = function(images, step.shape[-rank:], *args, step=step)
        results = found if isinstance(found, tuple) else [found]
        return [ChannelsLast(each) if batched else each[..., 0] for each in results]

    return adapted


def _geometry(x: Array, out: Sizes, window: Sizes, strides: Sizes, padding: Sizes) -> Any:
    """The window, strides and edges that give `out`. With `ceil_mode`, the far edges are wider."""
    window, strides, padding = (per_axis(n, len(out)) for n in (window, strides or window, padding))
    axes = zip(x.shape[1:-1], out, window, strides, padding, strict=True)
    edges = [(pad, max((n - 1) * by + span - size - pad, 0)) for size, n, span, by, pad in axes]
    return window, strides, edges


def _reduced(x: Array, first: float, combine: Any, window: Any, strides: Any, edges: Any) -> Array:
    start = np.array(first, x.dtype)
    return lax.reduce_window(
        x, start, combine, (1, *window, 1), (1, *strides, 1), [(0, 0), *edges, (0, 0)]
    )


@rule("avg_pool1d avg_pool2d avg_pool3d", "any")
@on_images
def _avg_pool(
    x: Array,
    out: Sizes,
    window: Sizes,
    strides: Sizes,
    padding: Sizes,
    _: bool,
    counts_padding: bool,
    divisor: int | None = None,
    *,
    step: RuleContext,
) -> Array:
    window, strides, edges = _geometry(x, out, window, strides, padding)
    counts = []
    for size, n, span, by, (pad, _high) in zip(x.shape[1:], out, window, strides, edges):  # noqa: B905
        starts, margin = np.arange(n) * by - pad, pad * counts_padding
        counts.append(np.minimum(starts + span, size + margin) - np.maximum(starts, -margin))
    sizes = divisor or functools.reduce(np.multiply.outer, counts)[..., None]
    return _reduced(x, 0, lax.add, window, strides, edges) / np.asarray(sizes, x.dtype)


@rule("max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices", "any")
@on_images
def _max_pool(
    x: Array,
    out: Sizes,
    window: Sizes,
    strides: Sizes,
    padding: Sizes,
    dilation: Sizes,
    _: bool,
    *,
    step: RuleContext,
) -> Any:
    window, strides, edges = _geometry(x, out, window, strides, padding)
    gaps = per_axis(dilation, len(out))
    if {*gaps} == {1} and not any(step.wanted[1:]) and jnp.issubdtype(x.dtype, jnp.floating):
        return _reduced(x, -np.inf, lax.max, window, strides, edges)
    windows = []
    for size, n, span, by, gap, (pad, _high) in zip(x.shape[1:], out, window, strides, gaps, edges):  # noqa: B905
        taps = np.arange(n)[:, None] * by - pad + np.arange(span) * gap
        inside = (taps >= 0) & (taps < size)
        windows.append(np.where(inside, taps, taps[np.arange(n), inside.argmax(1)][:, None]))
    return _maxima(x, windows)


@rule("adaptive_max_pool2d adaptive_max_pool3d", "any")
@on_images
def _adaptive_max_pool(x: Array, out: Sizes, _: Sizes, *, step: RuleContext) -> tuple[Array, Array]:
    windows = []
    for size, n in zip(x.shape[1:-1], out, strict=True):
        starts, ends = np.arange(n) * size // n, -(-np.arange(1, n + 1) * size // n)
        taps = starts[:, None] + np.arange((ends - starts).max())
        windows.append(np.where(taps < ends[:, None], taps, starts[:, None]))
    return _maxima(x, windows)


def _maxima(x: Array, windows: Sequence[Any]) -> tuple[Array, Array]:
    """Each window's maximum and its flat position. `windows` has each axis's taps, by output."""
    flat = np.zeros((1, 1), np.int32)
    for size, taps in zip(x.shape[1:-1], windows, strict=True):
        flat = flat[:, None, :, None] * size + taps[None, :, None, :].astype(np.int32)
        flat = flat.reshape(math.prod(flat.shape[:2]), -1)
    candidates = jnp.take(lax.collapse(x, 1, x.ndim - 1), flat, 1, mode="clip")
    won = position(candidates, 2) == np.arange(flat.shape[1])[:, None]
    shape = (x.shape[0], *map(len, windows), x.shape[-1])
    values, positions = (jnp.where(won, each, 0).sum(2) for each in (candidates, flat[..., None]))
    return values.reshape(shape), positions.reshape(shape)
