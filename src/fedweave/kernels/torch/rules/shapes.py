"""New tensors, and operations that move elements without changing them."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim

from fedweave.kernels.torch.layouts import ChannelsLast, Unmerged, channels_last, plain
from fedweave.kernels.torch.table import RuleContext, Unsupported, rule, widened


@rule("empty empty_strided empty_permuted empty_like")
def _empty(*_: Any, step: RuleContext) -> Array:
    return jnp.zeros(step.shape, step.dtype)


@rule("full full_like fill")
def _full(_: Any, value: Any, *__: Any, step: RuleContext) -> Array:
    return _scalar(value, step=step)


@rule("scalar_tensor")
def _scalar(value: Any, *_: Any, step: RuleContext) -> Array:
    return jnp.broadcast_to(jnp.asarray(value).astype(step.dtype), step.shape)


@rule("arange.start_step")
def _arange(start: Any, _: Any, stride: Any, *__: Any, step: RuleContext) -> Array:
    if all(isinstance(x, int | float) for x in (start, stride, *step.shape)):
        return jnp.asarray(start + np.arange(*step.shape) * stride, step.dtype)
    return lax.iota(widened(step.dtype), *step.shape) * jnp.asarray(stride) + jnp.asarray(start)


@rule("tril_indices triu_indices")
def _triangle(rows: int, columns: int, offset: int, *_: Any, step: RuleContext) -> Any:
    indices = np.tril_indices if "tril" in step.operation else np.triu_indices
    return np.stack(indices(rows, offset, columns))


@rule("copy", dtypes="untouched")
def _copy(_: Array, source: Any, __: bool, *, step: RuleContext) -> Array:
    return jnp.broadcast_to(jnp.asarray(source), step.shape)


@rule("expand", dtypes="untouched")
def _expand(x: Array, *_: Any, step: RuleContext) -> Array:
    return jnp.broadcast_to(x, step.shape)


@rule("view.default squeeze unsqueeze", "any", "untouched")
def _view(x: Any, *_: Any, step: RuleContext) -> Any:
    shape = step.shape
    if x.shape == shape and step.given_rows == step.rows:
        return x
    before = x.held_axes(step.given_rows) if isinstance(x, Unmerged) else step.given_rows
    x = x.array if isinstance(x, Unmerged) else plain(x)
    if len(before) == len(step.rows) == 1:
        (at,) = step.rows
        merged, rest = divmod(math.prod(x.shape[: before[0]]), math.prod(shape[:at]) or 1)
        if merged > 1 and not rest and shape[at] % merged == 0:
            return Unmerged(x.reshape(*shape[:at], merged, -1, *shape[at + 1 :]), at)
    return x.reshape(shape)


@rule("permute", "any", "untouched")
def _permute(x: Any, order: Sequence[int]) -> Any:
    order = [axis % len(order) for axis in order]
    last = len(order) - 1
    if isinstance(x, ChannelsLast):
        return x.array.transpose(x.held_axes(order))
    if last > 2 and order == [0, last, *range(1, last)]:
        return ChannelsLast(plain(x))
    return plain(x).transpose(order)


@rule("repeat", dtypes="untouched")
def _repeat(x: Array, counts: Sequence[Any], *, step: RuleContext) -> Array:
    sizes = [1] * (len(counts) - x.ndim) + [*x.shape]
    copies = [size for pair in zip(counts, sizes, strict=True) for size in pair]
    kept = range(2 * (len(counts) - x.ndim) + 1, len(copies), 2)
    return lax.broadcast_in_dim(x, copies, kept).reshape(step.shape)


@rule("flip", dtypes="untouched")
def _flip(x: Array, axes: Sequence[int]) -> Array:
    return jnp.flip(x, axes) if x.ndim else x


@rule("cat", "any", "result")
def _cat(parts: Sequence[Any], axis: int, *, step: RuleContext) -> Any:
    rank = len(step.shape)
    parts = [x for x in parts if len(x.shape) == rank]  # PyTorch passes over an empty vector.
    if images := next((x for x in parts if isinstance(x, ChannelsLast)), None):
        (moved,) = images.held_axes([axis])
        return ChannelsLast(jnp.concatenate([*map(channels_last, parts)], moved))
    return jnp.concatenate([*map(plain, parts)], axis)


@rule("split_with_sizes", dtypes="untouched")
def _split(x: Array, sizes: Sequence[Any], axis: int) -> Sequence[Array]:
    return lax.split(x, sizes, axis % x.ndim)


def _start(start: Any, size: Any) -> Any:
    if isinstance(start, Array):
        raise Unsupported("at a position that depends on the data")
    start = start or 0
    if not is_symbolic_dim(start) and not is_symbolic_dim(size):
        return slice(start, None).indices(size)[0]
    return start if start >= 0 else start + size


@rule("slice", dtypes="untouched")
def _slice(x: Array, axis: int, start: Any, _: Any, stride: int, *, step: RuleContext) -> Array:
    if step.shape == x.shape:
        return x
    if (count := step.shape[axis]) == 0:
        return jnp.zeros(step.shape, x.dtype)
    first = _start(start, x.shape[axis])
    return lax.slice_in_dim(x, first, first + (count - 1) * stride + 1, stride, axis % x.ndim)


@rule("select", dtypes="untouched")
def _select(x: Array, axis: int, index: Any, *, step: RuleContext) -> Array:
    if isinstance(index, Array):
        index = step.positions(index, x.shape[axis], wraps=True)
        return lax.dynamic_index_in_dim(x, index, axis % x.ndim, keepdims=False)
    return lax.index_in_dim(x, index, axis % x.ndim, keepdims=False)


@rule("slice_scatter", dtypes="result")
def _slice_scatter(x: Array, part: Array, axis: int, start: Any, _: Any, stride: int) -> Array:
    if part.shape == x.shape:
        return part
    if (count := part.shape[axis]) == 0:
        return x
    first, edges = _start(start, x.shape[axis]), [(0, 0, 0)] * x.ndim
    edges[axis] = (first, x.shape[axis] - first - (count - 1) * stride - 1, stride - 1)
    inside = lax.pad(jnp.ones(part.shape, bool), False, edges)
    return jnp.where(inside, lax.pad(part, np.zeros((), part.dtype), edges), x)


@rule("select_scatter", dtypes="untouched")
def _select_scatter(x: Array, part: Array, axis: int, index: Any, *, step: RuleContext) -> Array:
    index = step.positions(jnp.asarray(index), x.shape[axis], wraps=True)
    here = lax.broadcasted_iota(jnp.int32, x.shape, axis % x.ndim) == index
    return jnp.where(here, jnp.expand_dims(part, axis).astype(x.dtype), x)


@rule("diagonal", dtypes="untouched")
def _diagonal(x: Array, offset: int, first: int, second: int, *, step: RuleContext) -> Array:
    """As a masked sum, which also works along the rows."""
    x = jnp.moveaxis(x, (first, second), (-2, -1))
    down, across = (lax.broadcasted_iota(jnp.int32, x.shape[-2:], axis) for axis in (0, 1))
    found = jnp.where(across - down == offset, x, jnp.zeros_like(x)).sum(-1 if offset >= 0 else -2)
    return lax.slice_in_dim(found, 0, step.shape[-1], axis=-1)


@rule("diagonal_scatter", dtypes="result")
def _diagonal_scatter(x: Array, part: Array, offset: int, first: int, second: int) -> Array:
    x = jnp.moveaxis(x, (first, second), (-2, -1))
    down, across = (lax.broadcasted_iota(jnp.int32, x.shape[-2:], axis) for axis in (0, 1))
    along = -2 if offset >= 0 else -1
    part = jnp.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, x.shape[along] - part.shape[-1])])
    found = jnp.where(across - down == offset, jnp.expand_dims(part, -3 - along), x)
    return jnp.moveaxis(found, (-2, -1), (first, second))


@rule("unfold", dtypes="untouched")
def _unfold(x: Array, axis: int, size: int, stride: int, *, step: RuleContext) -> Array:
    axis %= x.ndim
    windows = np.arange(step.shape[axis])[:, None] * stride + np.arange(size)
    return jnp.moveaxis(jnp.take(x, windows.astype(np.int32), axis, mode="clip"), axis + 1, -1)


def _edges(pads: Sequence[Any], rank: int) -> list[tuple[Any, Any]]:
    """PyTorch lists them from the last axis back."""
    pairs = [*zip(pads[::2], pads[1::2], strict=True)]
    return [(0, 0)] * (rank - len(pairs)) + pairs[::-1]


@rule("constant_pad_nd", "any", "untouched")
def _pad(x: Any, pads: Sequence[Any], value: Any, *, step: RuleContext) -> Any:
    edges = [(*edge, 0) for edge in _edges(pads, len(x.shape))]
    filler = jnp.asarray(value).astype(step.dtype)
    if isinstance(x, ChannelsLast):
        return x.holding(lax.pad(x.array, filler, [edges[0], *edges[2:], edges[1]]))
    return lax.pad(plain(x), filler, edges)


@rule("reflection_pad1d reflection_pad2d reflection_pad3d", dtypes="untouched")
@rule("replication_pad1d replication_pad2d replication_pad3d", dtypes="untouched")
def _pad_with_itself(x: Array, pads: Sequence[int], *, step: RuleContext) -> Array:
    edges = _edges(pads, x.ndim)
    mode: Any = "reflect" if "reflection" in step.operation else "edge"
    for axis, (low, high) in enumerate(edges):
        if low > 0 or high > 0:
            places = np.arange(x.shape[axis])
            before = np.pad(places, (max(low, 0), 0), mode)[: max(low, 0)]
            after = np.pad(places, (0, max(high, 0)), mode)[len(places) :]
            left, right = (jnp.take(x, at, axis, mode="clip") for at in (before, after))
            x = jnp.concatenate([left, x, right], axis)
    return lax.pad(x, np.zeros((), x.dtype), [(min(a, 0), min(b, 0), 0) for a, b in edges])
