"""Masking rules for the primitives that take indices.

Each reads or writes windows of an operand, and two things can go wrong. A live index may point
past the live rows: that is out of bounds, and must be clamped or dropped as it would have been.
And a padded index may point anywhere: what it reads is padding again, but it must write nothing.
A window that is itself padded needs room after the operand's end, or it would be moved to fit.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim

from fedweave.kernels.jax.masking.movement import take
from fedweave.kernels.jax.masking.padding import Operation, has_symbol, row_axes
from fedweave.kernels.jax.sizes import Shape

Mode = lax.GatherScatterMode


def dynamic_slice(op: Operation) -> None:
    _clamp_starts(op, op.params["slice_sizes"], first=1)
    _make_room(op, op.params["slice_sizes"])


def dynamic_update_slice(op: Operation) -> None:
    window = op.shapes[1]
    _clamp_starts(op, window, first=2)
    if not (axes := _partial_axes(op, window)):
        return
    # The update is stretched over those axes, with the old values around its live part.
    (x, update), starts, inside = op.args[:2], op.args[2:], jnp.bool_(True)
    for axis in axes:
        places = op.positions(op.shapes[0][axis]) - starts[axis]
        update, starts[axis] = take(update, places, axis), jnp.zeros_like(starts[axis])
        own = (places >= 0) & (places < op.live(window[axis]))
        inside &= lax.expand_dims(own, [other for other in range(len(window)) if other != axis])
    old = lax.dynamic_slice(x, starts, update.shape, allow_negative_indices=False)
    op.args = [x, jnp.where(inside, update, old), *starts]


def gather(op: Operation) -> None:
    window, indexed = op.params["slice_sizes"], op.params["dimension_numbers"].start_index_map
    _make_room(op, window)
    _withdraw_promises(op, indexed)
    # A gather that breaks its promise to stay in bounds is clamped, and `x[i]` relies on that.
    if op.params["mode"] == Mode.PROMISE_IN_BOUNDS:
        op.params["mode"] = Mode.CLIP
    if _ends_vary(op, window, indexed):
        _confine_indices(op, window, indexed)


def scatter(op: Operation) -> None:
    numbers = op.params["dimension_numbers"]
    indexed = numbers.scatter_dims_to_operand_dims
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = (op.shapes[2][axis] for axis in numbers.update_window_dims)
    window = tuple(1 if axis in single else next(sizes) for axis in range(len(op.shapes[0])))
    _withdraw_promises(op, indexed)
    if op.params["mode"] == Mode.CLIP or _ends_vary(op, window, indexed):
        _confine_indices(op, window, indexed)
    op.params["mode"] = Mode.FILL_OR_DROP

    # Along a batching axis, padding is written only to padding.
    if strays := set(row_axes(op.shapes[1])).difference(numbers.scatter_indices_batching_dims):
        if not indexed:
            raise op.refusal()
        op.args[1] = _signed(op.args[1])
        op.fill(1, strays, -1)

    if _partial_axes(op, window):
        if op.primitive.name not in ("scatter-add", "scatter-sub"):
            raise op.refusal()
        op.fill(2, numbers.update_window_dims, 0)
        op.params["unique_indices"] = False
        _make_room(op, window)
        op.results = [lax.slice(op.bind(), [0] * len(window), op.padded(op.shapes[0]))]


def _partial_axes(op: Operation, window: Shape) -> list[int]:
    """Those along which a window has a symbolic size, and does not span the operand."""
    return [axis for axis in row_axes(window) if window[axis] != op.shapes[0][axis]]


def _ends_vary(op: Operation, window: Shape, indexed: Sequence[int]) -> bool:
    return has_symbol([(op.shapes[0][axis], window[axis]) for axis in indexed])


def _make_room(op: Operation, window: Shape) -> None:
    for axis in _partial_axes(op, window):
        length = op.args[0].shape[axis] + op.padded(window[axis])
        op.args[0] = take(op.args[0], lax.iota(jnp.int32, length), axis)


def _withdraw_promises(op: Operation, indexed: Sequence[int]) -> None:
    if row_axes(op.shapes[1]) or any(is_symbolic_dim(op.shapes[0][axis]) for axis in indexed):
        op.params.update(unique_indices=False, indices_are_sorted=False)


def _clamp_starts(op: Operation, window: Shape, first: int) -> None:
    starts = [_signed(start) for start in op.args[first:]]
    for axis in sorted({*row_axes(op.shapes[0]), *row_axes(window)}):
        last = op.live(op.shapes[0][axis] - window[axis])
        starts[axis] = jnp.clip(starts[axis], 0, last.astype(starts[axis].dtype))
    op.args[first:] = starts


def _confine_indices(op: Operation, window: Shape, indexed: Sequence[int]) -> None:
    """Apply the out-of-bounds mode at the end of the live rows. Any mode but CLIP drops at -1."""
    indices = _signed(op.args[1])
    lasts = [op.live(op.shapes[0][axis] - window[axis]) for axis in indexed]
    last = lax.broadcast(jnp.array(lasts, indices.dtype), indices.shape[:-1])
    if op.params["mode"] == Mode.CLIP:
        op.args[1] = jnp.clip(indices, 0, last)
    else:
        op.args[1] = jnp.where(indices > last, -1, indices)


def _signed(indices: jax.Array) -> jax.Array:
    """Indices in a type that holds -1 and any row's number. Huge ones stay out of bounds."""
    indices = jnp.asarray(indices)
    if indices.dtype in (jnp.int32, jnp.int64):
        return indices
    if indices.dtype in (jnp.uint32, jnp.uint64):
        indices = jnp.minimum(indices, 2**31 - 1)
    return indices.astype(jnp.int32)
