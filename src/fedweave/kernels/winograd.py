"""Convolutions with fewer multiplications, by Winograd's minimal filtering (Lavin and Gray, 2016).

Along one axis, two neighbouring outputs of a window of 5 take 6 products in place of 10. A filter's
gradient has a long window and few outputs, and there two neighbouring taps are taken together.
The error is a few times that of the plain sum, and an infinity may come out as NaN.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from fedweave.kernels.fences import fenced
from fedweave.types import Array

# With 0 and infinity among them, each of a pair of outputs reads nothing outside its own window.
_POINTS = 0, 1, -1, 0.5, -2
_SIZES = range(3, len(_POINTS) + 1)
_TERMS = 640  # With fewer in each sum, transforming the images takes back what is saved.


def suits(params: Mapping[str, Any], lhs: jax.Array, rhs: jax.Array, out: Any) -> bool:
    """The operands have their channels last. Asking for a `precision` keeps the plain sum."""
    steps = {params[key][:1] for key in ("window_strides", "lhs_dilation", "rhs_dilation")}
    window, image = rhs.shape[:-2], out.shape[1:-1]
    if not (
        steps == {(1,)}
        and params["feature_group_count"] == 1
        and params["precision"] is None
        and lhs.dtype == rhs.dtype == out.dtype == jnp.float32
        and not any(map(is_symbolic_dim, window + image + lhs.shape[1:-1]))
        and np.min(params["padding"]) >= 0  # XLA's routine misreads some negative padding.
    ):
        return False
    channels = lhs.shape[-1], out.shape[-1]
    if window[0] > image[0]:  # as in a filter's gradient, where the input's channels come first
        window, image, channels = image, window, (lhs.shape[0], out.shape[-1])
    return (
        window[0] in _SIZES
        and not any(map(is_symbolic_dim, channels))
        and min(channels) * math.prod(window) >= _TERMS
        and max(channels) <= 2 * math.prod(image)  # or the filters take too long to transform
    )


def convolve(
    plain: Callable[..., jax.Array], padding: Sequence[Any], lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    """`plain(lhs, rhs, padding=...)` is the convolution itself."""
    lhs, rhs = fenced(lhs, rhs)
    window, (low, high) = len(rhs), padding[0]
    length = lhs.shape[1] + low + high - window + 1
    taps, outputs = (window, 2) if window <= length else (2, length)
    points, pairs = taps + outputs - 1, -(-max(window, length) // 2)
    lhs, rhs = _padded(lhs, 1, low, high + 1), _padded(rhs, 0, 0, -window % taps)
    rows = [lax.slice_in_dim(lhs, k, k + 2 * pairs - 1, 2, axis=1) for k in range(points)]
    rows = _mixed(np.linalg.inv(_powers(points, points)).T, rows)
    filters = _mixed(
        _powers(points, taps), [lax.slice_in_dim(rhs, k, None, taps) for k in range(taps)]
    )
    rest = (0, 0), *padding[1:]
    products = [plain(x, w, padding=rest) for x, w in zip(rows, filters, strict=True)]
    out = jnp.stack(_mixed(_powers(points, outputs).T, products), 2)
    return fenced(lax.collapse(out, 1, 3)[:, :length])[0]


def _powers(points: int, terms: int) -> Array:
    """It evaluates a polynomial of that many terms at each point, the last of which is infinity."""
    return np.vstack([np.vander(_POINTS[: points - 1], terms, True), np.eye(terms)[-1]])


def _mixed(matrix: Array, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Each row's weighted sum of the arrays, without those whose weight is zero."""
    return [
        reduce(lax.add, (x * np.float32(c) for c, x in zip(row, arrays, strict=True) if c))
        for row in matrix.round(12)
    ]


def _padded(x: jax.Array, axis: int, low: int, high: int) -> jax.Array:
    config = [(low, high, 0) if each == axis else (0, 0, 0) for each in range(x.ndim)]
    return lax.pad(x, np.float32(0), config)
