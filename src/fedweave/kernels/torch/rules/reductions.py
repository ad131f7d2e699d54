"""Reductions, running totals and orderings."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fedweave.kernels.torch.layouts import ChannelsLast, plain
from fedweave.kernels.torch.rules.arithmetic import absolute
from fedweave.kernels.torch.table import RuleContext, rule

Axes = int | Sequence[int] | None


def _axes(x: Any, axes: Axes) -> tuple[int, ...]:
    """No axes at all mean every axis, and a scalar may be reduced along its axis 0."""
    rank = len(x.shape)
    listed = [axes] if isinstance(axes, int) else axes or range(rank)
    return tuple(axis % rank for axis in listed) if rank else ()


def count(x: Array, axes: Sequence[int]) -> Array:
    """How many elements lie along these axes, as a float."""
    return jnp.asarray(math.prod(x.shape[axis] for axis in axes)).astype(x.dtype)


def _reduction(function: Callable[..., Array]) -> Callable[..., Any]:
    def reduced(x: Any, axes: Axes = None, keep: bool = False, *_: Any, step: RuleContext) -> Any:
        over = _axes(x, axes)
        if isinstance(x, ChannelsLast):
            found = x.holding(function(x.array, x.held_axes(over), keepdims=True))
            return found if keep else found.plain().reshape(step.shape)
        return function(plain(x), over).reshape(step.shape)

    return reduced


def _product(x: Array, axes: tuple[int, ...], keepdims: bool = False) -> Array:
    """The last of the running products, since JAX cannot differentiate its own for any rows."""
    for axis in axes:
        x = lax.index_in_dim(lax.cumprod(x, axis), -1, axis, keepdims=True)
    return x if keepdims else x.squeeze(axes)


_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "sum": jnp.sum,
    "mean": jnp.mean,
    "prod": _product,
    "amax max.default": jnp.max,
    "amin min.default": jnp.min,
    "any": jnp.any,
    "all": jnp.all,
    "logsumexp": jax.nn.logsumexp,
}
for _names, _function in _REDUCTIONS.items():
    rule(_names, "any", "result")(_reduction(_function))


def root(total: Array, order: float = 2) -> Array:
    """With a gradient of zero at zero, as PyTorch's norms and deviations have."""
    safe = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0, jnp.sqrt(safe) if order == 2 else safe ** (1 / order))


@rule("var.correction")
def _var(x: Array, axes: Axes, correction: float | None, _: bool, *, step: RuleContext) -> Array:
    over = _axes(x, axes)
    freedom = jnp.maximum(count(x, over) - (1 if correction is None else correction), 0)
    return (jnp.square(x - x.mean(over, keepdims=True)).sum(over) / freedom).reshape(step.shape)


@rule("var_mean.correction")
def _var_mean(
    x: Array, axes: Axes, correction: float | None, keep: bool, *, step: RuleContext
) -> Any:
    return _var(x, axes, correction, keep, step=step), x.mean(_axes(x, axes)).reshape(step.shape)


@rule("std.correction")
def _std(x: Array, axes: Axes, correction: float | None, keep: bool, *, step: RuleContext) -> Array:
    return root(_var(x, axes, correction, keep, step=step))


def norm(x: Array, order: float, axes: tuple[int, ...]) -> Array:
    if order == 2 and not jnp.iscomplexobj(x):
        return root(jnp.square(x).sum(axes))
    sizes = absolute(x)
    if math.isinf(order):
        return sizes.max(axes) if order > 0 else sizes.min(axes)
    if order in (0, 1):
        return (sizes if order else sizes != 0).sum(axes)
    powers = jnp.where(
        sizes == 0, 0 if order > 0 else jnp.inf, jnp.where(x == 0, 1, sizes) ** order
    )
    return root(powers.sum(axes), order)


@rule("linalg_vector_norm")
def _vector_norm(x: Array, order: float, axes: Axes, *_: Any, step: RuleContext) -> Array:
    return norm(x, order, _axes(x, axes)).reshape(step.shape)


@rule("argmax argmin")
def _position(x: Array, axis: int | None, _: bool, *, step: RuleContext) -> Array:
    x, axis = (x.ravel(), 0) if axis is None or not x.ndim else (x, axis)
    return position(x, axis, "max" in step.operation).reshape(step.shape)


def position(x: Array, axis: int, largest: bool = True) -> Array:
    """Of the first extreme, with the axis kept. In 32 bits, as XLA gives it outside a kernel."""
    found = (lax.argmax if largest else lax.argmin)(x, axis % x.ndim, jnp.int32)
    return jnp.expand_dims(found, axis)


def _picked(x: Array, positions: Array, axis: int, step: RuleContext) -> tuple[Array, Array]:
    """The gradient goes to the position that is returned, and to none that ties with it."""
    values = jnp.take_along_axis(x, positions.astype(jnp.int32), axis, mode="clip")
    return values.reshape(step.shape), positions.reshape(step.shape)


@rule("max.dim min.dim")
def _extreme(x: Array, axis: int, _: bool, *, step: RuleContext) -> tuple[Array, Array]:
    x = jnp.atleast_1d(x)
    return _picked(x, position(x, axis, "max" in step.operation), axis, step)


def _order(x: Array, axis: int, descending: bool = False) -> Array:
    return jnp.argsort(lax.stop_gradient(x), axis, stable=True, descending=descending)


@rule("sort.default")
def _sort(x: Array, axis: int, descending: bool, *, step: RuleContext) -> tuple[Array, Array]:
    return _picked(x, _order(x, axis, descending), axis, step)


@rule("sort.stable")
def _stable_sort(x: Array, _: Any, axis: int, descending: bool, *, step: RuleContext) -> Any:
    return _sort(x, axis, descending, step=step)


@rule("topk")
def _topk(x: Array, k: int, axis: int, largest: bool, _: bool, *, step: RuleContext) -> Any:
    keys = lax.stop_gradient(jnp.moveaxis(x, axis, -1))
    if not largest:
        keys = -keys if jnp.issubdtype(x.dtype, jnp.floating) else ~keys
    return _picked(x, jnp.moveaxis(lax.top_k(keys, k)[1], -1, axis), axis, step)


@rule("kthvalue")
def _kth(x: Array, k: Any, axis: int, _: bool, *, step: RuleContext) -> tuple[Array, Array]:
    return _picked(x, lax.slice_in_dim(_order(x, axis), k - 1, k, axis=axis), axis, step)


@rule("median.dim")
def _median_along(x: Array, axis: int, keep: bool, *, step: RuleContext) -> tuple[Array, Array]:
    values, positions = _kth(x, (x.shape[axis] + 1) // 2, axis, keep, step=step)
    missing = jnp.isnan(x).any(axis).reshape(step.shape)
    return jnp.where(missing, x.sum(axis).reshape(step.shape), values), positions


@rule("median.default")
def _median(x: Array, *, step: RuleContext) -> Array:
    """Its gradient is shared among the elements that tie."""
    middle = lax.stop_gradient(_median_along(x.ravel(), 0, False, step=step)[0])
    ties = x == middle
    return middle + jnp.where(ties, x - middle, 0).sum() / ties.sum()


def _running(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axis, *_: function(x, axis % x.ndim) if x.ndim else x


rule("cumsum", dtypes="result")(_running(lax.cumsum))
rule("cumprod", dtypes="result")(_running(lax.cumprod))
rule("logcumsumexp", dtypes="result")(_running(lax.cumlogsumexp))


@rule("cummax cummin")
def _running_extreme(x: Array, axis: int, *, step: RuleContext) -> tuple[Array, Array]:
    axis %= x.ndim
    best = (lax.cummax if "max" in step.operation else lax.cummin)(lax.stop_gradient(x), axis)
    records = jnp.where((x == best) | jnp.isnan(x), lax.broadcasted_iota("int32", x.shape, axis), 0)
    return _picked(x, lax.cummax(records, axis), axis, step)


@rule("searchsorted")
def _searchsorted(
    edges: Array, x: Any, _: bool, right: bool, side: str | None = None, order: Any = None
) -> Array:
    if order is not None:
        edges = jnp.take_along_axis(edges, order, -1)
    edges, x = edges if edges.ndim == 1 else edges[..., None, :], jnp.asarray(x)[..., None]
    return (~(edges > x if right or side == "right" else edges >= x)).sum(-1)


@rule("bucketize")
def _bucketize(x: Any, edges: Array, narrow: bool, right: bool) -> Array:
    return _searchsorted(edges, x, narrow, right)
