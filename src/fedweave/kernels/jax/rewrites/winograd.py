"""Convolutions with fewer multiplications, by Winograd's minimal filtering (Lavin and Gray, 2016).

The images are cut into tiles of 6 along each axis, which give 4 outputs of a window of 3, or 2 of
a window of 5. Once tile and filter are transformed, each of the tile's points is a matrix product
over the channels: 36 of them for 4 by 4 outputs, in place of 144.

The error is a few times that of the plain sum, and a NaN or an infinity may spoil its whole tile.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from fedweave.kernels.jax.fences import fenced
from fedweave.kernels.jax.rewrites import chunks
from fedweave.kernels.jax.rewrites.windows import taps
from fedweave.kernels.jax.sizes import Size
from fedweave.types import Array

_POINTS = 0, 1, -1, 0.5, -2  # and infinity
_TILE = len(_POINTS) + 1
_WINDOWS = range(3, _TILE)
_CHUNK = 32  # tiles, which are the rows of each product
_MOST_AXES = 2  # Each axis multiplies the error, and the memory that a chunk needs.
_TRANSFORM = 16  # multiplications in a matrix product, in the time that a point is transformed


class Tiling(NamedTuple):
    """Each field has an entry for each spatial axis. `padding` is never negative."""

    window: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    outputs: tuple[int, ...]

    @property
    def strides(self) -> list[int]:
        return [_TILE + 1 - size for size in self.window]

    @property
    def counts(self) -> list[int]:
        return [-(-n // stride) for n, stride in zip(self.outputs, self.strides, strict=True)]

    @property
    def rows(self) -> int:
        """The images in a chunk."""
        return -(-_CHUNK // math.prod(self.counts))

    def pays(self, images: Size, inputs: int, outputs: int) -> bool:
        """Whether it is the faster for a batch, between these numbers of channels."""
        points, size = _TILE ** len(self.window), math.prod(self.window)
        if not set(self.window) <= {*_WINDOWS} or len(self.window) > _MOST_AXES:
            return False
        rows = self.rows if is_symbolic_dim(images) else min(images, self.rows)
        tile = inputs * outputs + _TRANSFORM * (inputs + outputs)
        filters = inputs * outputs * (size + _TRANSFORM)
        plain = rows * math.prod(self.outputs) * size * inputs * outputs
        return points * (rows * math.prod(self.counts) * tile + filters) < plain


@partial(jax.jit, static_argnums=0)
def convolve(tiling: Tiling, images: jax.Array, filters: jax.Array, live: Any) -> jax.Array:
    """The channels come last. Only the first `live` images are sure to be convolved."""
    rank, (inputs, outputs) = len(tiling.window), filters.shape[-2:]
    filters = jnp.dot(_of_filters(tiling), filters.reshape(-1, inputs * outputs))
    filters = filters.reshape(-1, inputs, outputs)

    def chunk(images: jax.Array) -> jax.Array:
        rows = images.shape[0]
        out = _of_images(tiling, images) @ filters
        out = out.reshape(*[_TILE] * rank, rows, *tiling.counts, outputs)
        for axis in reversed(range(rank)):
            points = [lax.index_in_dim(out, k, axis, False) for k in range(_TILE)]
            out = _mixed(_powers(tiling.strides[axis]).T, points, 2 * axis + 2)
            out = lax.collapse(out, 2 * axis + 1, 2 * axis + 3)
            [out] = fenced(out) if axis else [out]
        out = out[:, *map(slice, tiling.outputs)]
        # A pair of outputs reads only its own windows, but more share their rounding errors.
        return out if max(tiling.strides) == 2 else jnp.where(_blank(tiling, images), 0, out)

    return chunks.mapped(chunk, images, tiling.rows, live)


@partial(jax.jit, static_argnums=0)
def filter_gradient(tiling: Tiling, images: jax.Array, errors: jax.Array, live: Any) -> jax.Array:
    """From the gradient of the outputs, which is zero after the first `live` images."""
    rank, inputs, outputs = len(tiling.window), images.shape[-1], errors.shape[-1]

    def chunk(images: jax.Array, errors: jax.Array) -> jax.Array:
        rows, cuts = images.shape[0], [*zip(tiling.counts, tiling.strides, strict=True)]
        errors = _padded(errors, [0] * rank, [count * stride for count, stride in cuts])
        errors = errors.reshape(rows, *(size for cut in cuts for size in cut), outputs)
        # The place in a tile, the channel, and then the tile.
        errors = errors.transpose(*range(2, 2 * rank + 1, 2), -1, 0, *range(1, 2 * rank, 2))
        for axis, stride in enumerate(tiling.strides):
            errors = lax.collapse(fenced(errors)[0], rank)
            places = [lax.index_in_dim(errors, k, axis, False) for k in range(stride)]
            errors = _mixed(_powers(stride), places, axis)
        errors = errors.reshape(_TILE**rank, outputs, rows * math.prod(tiling.counts))
        return errors @ _of_images(tiling, images)

    total = chunks.summed(chunk, images, errors, tiling.rows, live)
    total = jnp.dot(_of_filters(tiling).T, total.reshape(-1, outputs * inputs))
    return total.reshape(*tiling.window, outputs, inputs).mT


def _of_images(tiling: Tiling, images: jax.Array) -> jax.Array:
    """The transformed tiles, by point, tile and channel."""
    rows, rank, channels = images.shape[0], len(tiling.window), images.shape[-1]
    lasts = [(n - 1) * stride for n, stride in zip(tiling.counts, tiling.strides, strict=True)]
    x = _padded(images, [low for low, _ in tiling.padding], [last + _TILE for last in lasts])
    for axis, (last, stride) in enumerate(zip(lasts, tiling.strides, strict=True)):
        [x] = fenced(x)
        places = [lax.slice_in_dim(x, k, k + last + 1, stride, 2 * axis + 1) for k in range(_TILE)]
        x = _mixed(np.linalg.inv(_powers(_TILE)).T, places, axis)
    return x.reshape(_TILE**rank, rows * math.prod(tiling.counts), channels)


def _of_filters(tiling: Tiling) -> Array:
    """The transform, from a window's taps to a tile's points."""
    return reduce(np.kron, map(_powers, tiling.window)).astype(np.float32)


def _blank(tiling: Tiling, images: jax.Array) -> jax.Array:
    """Where a window holds only zeros. There the output must be exact, for a ReLU's gradient."""
    [marked] = fenced((images != 0).any(-1, keepdims=True))
    sizes = np.add(tiling.outputs, tiling.window) - 1
    marked = _padded(marked, [low for low, _ in tiling.padding], sizes.tolist())
    ones, counts = [1] * images.ndim, (images.shape[0], *tiling.outputs, 1)
    seen = reduce(lax.bitwise_or, taps(marked, (1, *tiling.window, 1), ones, ones, counts))
    return fenced(~seen)[0]


def _powers(terms: int) -> Array:
    """It evaluates a polynomial of that many terms at each point."""
    return np.vstack([np.vander(_POINTS, terms, True), np.eye(terms)[-1]])


def _mixed(matrix: Array, arrays: Sequence[jax.Array], axis: int) -> jax.Array:
    """Each row's weighted sum of the arrays, along a new axis."""
    others = tuple(each for each in range(arrays[0].ndim + 1) if each != axis)
    pairs = zip(matrix.T.round(12).astype(np.float32), arrays, strict=True)
    return reduce(lax.add, (jnp.expand_dims(x, axis) * np.expand_dims(w, others) for w, x in pairs))


def _padded(x: jax.Array, lows: Sequence[int], sizes: Sequence[int]) -> jax.Array:
    """Images of these sizes, with that many zeros in front."""
    edges = [(low, n - low - had, 0) for low, n, had in zip(lows, sizes, x.shape[1:], strict=False)]
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
