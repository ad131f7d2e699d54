"""Reading and writing at indices, and embeddings. Every index is required to be in range."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fedweave.kernels.torch.table import RuleContext, Unsupported, rule

Indices = Sequence[Array | None]
_MEAN, _MAX = 1, 2  # modes of a bag of embeddings


def _is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (jnp.bool_, jnp.uint8)


def _subscript(x: Array, indices: Indices, step: RuleContext) -> tuple[Any, ...]:
    if any(map(_is_mask, indices)):
        raise Unsupported("with a mask that selects as many values as the data says")
    return tuple(
        slice(None) if index is None else step.positions(index, size, wraps=True)
        for index, size in zip(indices, x.shape, strict=False)
    )


@rule("index", dtypes="untouched")
def _index(x: Array, indices: Indices, *, step: RuleContext) -> Array:
    return x.at[_subscript(x, indices, step)].get(mode="clip")


@rule("index_put")
def _index_put(x: Array, indices: Indices, new: Array, add: bool, *, step: RuleContext) -> Array:
    new = new.astype(x.dtype)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    (axis, mask), *others = given
    after = x.ndim - axis - mask.ndim
    if _is_mask(mask) and not others and (new.ndim <= after or new.shape[-after - 1] == 1):
        if new.ndim > after:
            new = jnp.expand_dims(new, range(new.ndim - after, new.ndim - after + mask.ndim - 1))
        return jnp.where(mask.reshape(*mask.shape, *[1] * after), x + new if add else new, x)
    place = x.at[_subscript(x, indices, step)]
    return place.add(new) if add else place.set(new)


@rule("index_select", dtypes="untouched")
def _index_select(x: Array, axis: int, index: Array, *, step: RuleContext) -> Array:
    x = jnp.atleast_1d(x)
    return jnp.take(x, step.positions(index, x.shape[axis]), axis, mode="clip").reshape(step.shape)


def _cut(x: Array, shape: Sequence[Any], but: int | None = None) -> Array:
    """An index may be smaller than the tensors that it goes with."""
    limits = [x.shape[axis] if axis == but else size for axis, size in enumerate(shape)]
    return x if (*limits,) == x.shape else lax.slice(x, [0] * x.ndim, limits)


@rule("gather", dtypes="untouched")
def _gather(x: Array, axis: int, index: Array, _: bool, *, step: RuleContext) -> Array:
    x, index = jnp.atleast_1d(x), jnp.atleast_1d(index)
    index, axis = step.positions(index, x.shape[axis]), axis % x.ndim
    found = jnp.take_along_axis(_cut(x, index.shape, axis), index, axis, mode="clip")
    return found.reshape(step.shape)


def _along(x: Array, axis: int, index: Array, new: Any, step: RuleContext) -> tuple[Any, Array]:
    """The subscript of a scatter, and the values that it writes."""
    grid = [lax.broadcasted_iota(jnp.int32, index.shape, each) for each in range(x.ndim)]
    grid[axis] = step.positions(index, x.shape[axis])
    new = jnp.asarray(new).astype(x.dtype)
    return tuple(grid), _cut(new, index.shape) if new.ndim else new


@rule("scatter")
def _scatter(
    x: Array, axis: int, index: Array, new: Any, how: str = "set", *, step: RuleContext
) -> Array:
    at, new = _along(x, axis, index, new, step)
    return getattr(x.at[at], how)(new)


@rule("scatter_add")
def _scatter_add(x: Array, axis: int, index: Array, new: Array, *, step: RuleContext) -> Array:
    return _scatter(x, axis, index, new, "add", step=step)


@rule("scatter_reduce")
def _scatter_reduce(
    x: Array,
    axis: int,
    index: Array,
    new: Array,
    how: str,
    include_self: bool,
    *,
    step: RuleContext,
) -> Array:
    at, new = _along(x, axis, index, new, step)
    floats = jnp.issubdtype(x.dtype, jnp.floating)
    if how == "prod" and floats:
        raise Unsupported('with reduce="prod"')
    hits = jnp.zeros_like(x).at[at].add(1)
    if not include_self:
        limits: Any = jnp.finfo(x.dtype) if floats else jnp.iinfo(x.dtype)
        neutral = {"amax": limits.min, "amin": limits.max, "prod": 1}.get(how, 0)
        x = jnp.where(hits > 0, neutral, x)
    method = {"amax": "max", "amin": "min", "prod": "multiply"}.get(how, "add")
    found = getattr(x.at[at], method)(new)
    if how != "mean":
        return found
    terms = jnp.maximum(hits + include_self, 1)
    return found / terms if floats else found // terms


@rule("masked_scatter")
def _masked_scatter(x: Array, mask: Array, source: Array, *, step: RuleContext) -> Array:
    mask = jnp.broadcast_to(mask, step.shape)
    taken = jnp.cumsum(mask.ravel(), dtype=jnp.int32).reshape(step.shape)
    step.require(taken <= source.size)
    return jnp.where(mask, jnp.take(source.ravel(), taken - 1, mode="clip"), x)


@rule("embedding", dtypes="untouched")
def _embedding(
    table: Array, index: Array, padding: int, by_frequency: bool, _: bool, *, step: RuleContext
) -> Array:
    index = step.positions(index, table.shape[0])
    found = jnp.take(table, index, 0, mode="clip")
    constant = lax.stop_gradient(found)
    if by_frequency:
        uses = jnp.zeros(table.shape[0], found.dtype).at[index].add(1)[index]
        found = constant + (found - constant) / uses[..., None]
    return jnp.where((index == padding)[..., None], constant, found) if padding >= 0 else found


@rule("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    table: Array,
    index: Array,
    offsets: Array,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Array | None,
    has_end: bool,
    padding: int,
    *,
    step: RuleContext,
) -> Array:
    if by_frequency:
        raise Unsupported("with scale_grad_by_freq")
    found = _embedding(table, index, -1, False, sparse, step=step)
    if weights is not None:
        found = found * weights[:, None]
    starts = jnp.zeros(index.shape, jnp.int32).at[offsets.astype(jnp.int32)].add(1, mode="drop")
    bags = jnp.where(index == padding, step.shape[0], jnp.cumsum(starts, dtype=jnp.int32) - 1)
    sizes = jnp.zeros(step.shape[:1], found.dtype).at[bags].add(1, mode="drop")[:, None]
    if mode == _MAX:
        largest = jnp.full(step.shape, -jnp.inf, found.dtype).at[bags].max(found, mode="drop")
        return jnp.where(sizes > 0, largest, 0)
    total = jnp.zeros(step.shape, found.dtype).at[bags].add(found, mode="drop")
    return total / jnp.maximum(sizes, 1) if mode == _MEAN else total
