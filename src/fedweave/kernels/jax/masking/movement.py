"""Masking rules for the primitives that move entries along an axis of rows.

Where an entry goes depends on the live count. So each rule works out, at run time, the place that
each live entry of the result comes from, and gathers it. What the padding gathers does not matter.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fedweave.kernels.jax.masking.padding import Operation, has_symbol, multiple_of, row_axes
from fedweave.kernels.jax.sizes import Shape, Size


def take(x: Any, places: jax.Array, axis: int) -> jax.Array:
    return jnp.take(x, places, axis, mode="clip")


def concatenate(op: Operation) -> None:
    axis = op.params["dimension"]
    if not has_symbol(total := op.out_shapes[0][axis]):
        return
    sizes = [shape[axis] for shape in op.shapes[:-1]]
    places = wanted = op.positions(total)
    for size, end in zip(sizes, itertools.accumulate(sizes), strict=True):
        gap = jnp.asarray(op.padded(size), jnp.int32) - op.live(size)
        places += (wanted >= op.live(end)) * gap
    op.results = [take(op.bind(), places, axis)]


def slice_(op: Operation) -> None:
    (shape,), (out,), (x,) = op.shapes, op.out_shapes, op.args
    strides = op.params["strides"] or [1] * len(shape)
    cuts = zip(op.params["start_indices"], op.params["limit_indices"], strides, strict=True)
    for axis, (start, limit, stride) in enumerate(cuts):
        if (start, limit, stride) == (0, shape[axis], 1):
            continue
        if has_symbol([start, limit, stride, shape[axis]]):
            x = take(x, op.live(start) + op.live(stride) * op.positions(out[axis]), axis)
        else:
            x = lax.slice_in_dim(x, start, limit, stride, axis)
    op.results = [x]


def split(op: Operation) -> None:
    axis, sizes = op.params["axis"], op.params["sizes"]
    if has_symbol(sizes):
        parts = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
        op.results = [take(op.args[0], op.live(at) + op.positions(n), axis) for at, n in parts]


def rev(op: Operation) -> None:
    (shape,), (x,) = op.shapes, op.args
    for axis in op.params["dimensions"]:
        if has_symbol(size := shape[axis]):
            x = take(x, op.live(size - 1) - op.positions(size), axis)
        else:
            x = lax.rev(x, [axis])
    op.results = [x]


def pad(op: Operation) -> None:
    (shape, _), (out,), config = op.shapes, op.out_shapes, op.params["padding_config"]
    edited = [axis for axis, own in enumerate(config) if tuple(own) != (0, 0, 0)]
    moved = [axis for axis in edited if has_symbol([config[axis], shape[axis]])]
    # Each such axis gains one entry of the padding value, at its end, for the gaps to read.
    x, value = op.args
    x = lax.pad(x, value, [(0, 1, 0) if a in moved else own for a, own in enumerate(config)])
    for axis in moved:
        low, _, interior = config[axis]
        places, offset = divmod(op.positions(out[axis]) - op.live(low), op.live(interior + 1))
        real = (offset == 0) & (places >= 0) & (places < op.live(shape[axis]))
        x = take(x, jnp.where(real, places, x.shape[axis] - 1), axis)
    op.results = [x]


def tile(op: Operation) -> None:
    (shape,), (out,), (x,) = op.shapes, op.out_shapes, op.args
    for axis, count in enumerate(op.params["reps"]):
        if count != 1:
            x = take(x, op.positions(out[axis]) % op.live(shape[axis]), axis)
    op.results = [x]


def sort(op: Operation) -> None:
    """A first key sends the padding to the end."""
    axis = op.params["dimension"]
    if has_symbol(size := op.shapes[0][axis]):
        places = lax.broadcasted_iota(jnp.int32, op.args[0].shape, axis)
        op.args.insert(0, places >= op.live(size))
        op.params["num_keys"] += 1
        op.results = op.bind()[1:]


def top_k(op: Operation) -> None:
    """Ranks everything and then sends the padding to the end, since no value loses to every NaN."""
    axis, k = op.params["axis"], op.params["k"]
    if has_symbol([size := op.shapes[0][axis], k]):
        op.params["k"] = size
        values, places = op.bind()
        _, *ranked = lax.sort([places >= op.live(size), values, places], axis, is_stable=True)
        op.results = [take(x, op.positions(k), axis) for x in ranked]


def reshape(op: Operation) -> None:
    (shape,), (out,), (x,) = op.shapes, op.out_shapes, op.args
    if (order := op.params["dimensions"]) is not None:
        shape, x = tuple(shape[axis] for axis in order), lax.transpose(x, order)
    op.results = [reshaped(op, x, shape, out)]


def reshaped(op: Operation, x: jax.Array, old: Shape, new: Shape) -> jax.Array:
    """`x`, padded for the shape `old`, with its live entries laid out for `new`."""
    padded = op.padded(new)
    if 0 in old or 0 in new:
        return lax.full(padded, 0, x.dtype)
    if _keeps_rows_first(old, new):
        return lax.reshape(x, padded)
    # What lies behind the last axis of rows moves in runs, so that few places are worked out.
    run = math.gcd(_behind_rows(old), _behind_rows(new))
    old, new = _in_runs(old, run), _in_runs(new, run)
    flat: Any = 0
    for size in new:
        flat = jnp.expand_dims(flat * op.live(size), -1) + op.positions(size)
    places, stride = 0, 1
    for size in reversed(old):
        flat, place = divmod(flat, op.live(size))
        places, stride = places + place * stride, stride * op.padded(size)
    return lax.reshape(take(lax.reshape(x, (stride, run)), jnp.asarray(places), 0), padded)


def _keeps_rows_first(old: Shape, new: Shape) -> bool:
    """The live rows stay a prefix as long as nothing moves into or out of the axes before them."""

    def layout(shape: Shape) -> list[tuple[Size, str | None]]:
        return [(math.prod(shape[:axis]), multiple_of(shape[axis])) for axis in row_axes(shape)]

    return layout(old) == layout(new) and all(symbol for _, symbol in layout(old))


def _behind_rows(shape: Shape) -> int:
    return math.prod(shape[_depth(shape) :])


def _in_runs(shape: Shape, run: int) -> Shape:
    return (*shape[: _depth(shape)], _behind_rows(shape) // run)


def _depth(shape: Shape) -> int:
    return max(row_axes(shape), default=-1) + 1
