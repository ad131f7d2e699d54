"""Masking rules for the primitives that take indices.

Each reads or writes windows of an operand, and two things can go wrong. A live index may point
past the live rows: that is out of bounds, and must be clamped or dropped as it would have been.
And a padded index may point anywhere: what it reads is padding again, but it must write nothing.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim

from fedweave.kernels.padding import Operation, Shape, row_axes

Mode = lax.GatherScatterMode


def dynamic_slice(op: Operation) -> None:
    _clamp_starts(op, op.params["slice_sizes"], first=1)


def dynamic_update_slice(op: Operation) -> None:
    _clamp_starts(op, op.shapes[1], first=2)


def gather(op: Operation) -> None:
    window, indexed = op.params["slice_sizes"], op.params["dimension_numbers"].start_index_map
    _check_window(op, window)
    _withdraw_promises(op, indexed)
    # A gather that breaks its promise to stay in bounds is clamped, and `x[i]` relies on that.
    if op.params["mode"] == Mode.PROMISE_IN_BOUNDS:
        op.params["mode"] = Mode.CLIP
    if set(indexed).intersection(row_axes(op.shapes[0])):
        _confine_indices(op, window, indexed)


def scatter(op: Operation) -> None:
    numbers = op.params["dimension_numbers"]
    indexed = numbers.scatter_dims_to_operand_dims
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = (op.shapes[2][axis] for axis in numbers.update_window_dims)
    window = tuple(1 if axis in single else next(sizes) for axis in range(len(op.shapes[0])))
    _check_window(op, window)
    _withdraw_promises(op, indexed)
    if op.params["mode"] == Mode.CLIP or set(indexed).intersection(row_axes(op.shapes[0])):
        _confine_indices(op, window, indexed)
    op.params["mode"] = Mode.FILL_OR_DROP

    # Along a batching axis, padding is written only to padding.
    if strays := set(row_axes(op.shapes[1])).difference(numbers.scatter_indices_batching_dims):
        if not indexed:
            raise op.refusal()
        op.args[1] = _signed(op.args[1])
        op.fill(1, strays, -1)


def _check_window(op: Operation, window: Shape) -> None:
    """A window spans all of the rows, or a fixed number that tracing has proved to exist."""
    if any(window[axis] != op.shapes[0][axis] for axis in row_axes(window)):
        raise op.refusal()


def _withdraw_promises(op: Operation, indexed: Sequence[int]) -> None:
    if row_axes(op.shapes[1]) or any(is_symbolic_dim(op.shapes[0][axis]) for axis in indexed):
        op.params.update(unique_indices=False, indices_are_sorted=False)


def _clamp_starts(op: Operation, window: Shape, first: int) -> None:
    _check_window(op, window)
    starts = [_signed(start) for start in op.args[first:]]
    for axis in row_axes(op.shapes[0]):
        last = op.live(op.shapes[0][axis] - window[axis])
        starts[axis] = lax.min(starts[axis], last.astype(starts[axis].dtype))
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
