"""Faster forms, on a CPU, of the lopsided matrix products that small batches give.

XLA would undo each of them, so barriers stand in its way.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import lax
from jax.extend.core import primitives

Params = Mapping[str, Any]

_NARROW = 16  # columns, which are about one vector of floats
_FEW_ROWS, _DEEP = 32, 256


def contracts(axis: int, params: Params, lhs: Any, rhs: Any) -> bool:
    """Whether a `dot_general` is of two matrices, over this axis of both."""
    axes = [[*each] for pair in params["dimension_numbers"] for each in pair]
    return axes == [[axis], [axis], [], []] and lhs.ndim == rhs.ndim == 2


def faster(params: Params, lhs: jax.Array, rhs: jax.Array) -> Callable[..., jax.Array] | None:
    if contracts(0, params, lhs, rhs) and _known(*(widths := (lhs.shape[1], rhs.shape[1]))):
        return _narrow if 1 < min(widths) <= _NARROW < max(widths) // 4 else None
    if contracts(1, params, lhs, rhs) and _known(*lhs.shape, *rhs.shape):
        return (
            _swapped
            if len(lhs) <= min(_FEW_ROWS, len(rhs) // 4) and lhs.shape[1] >= _DEEP
            else None
        )
    return None


def _known(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _narrow(params: Params, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """The gradient of a layer with few outputs, with its long side along the vectors."""
    swapped = lhs.shape[1] > rhs.shape[1]
    narrow, wide = (rhs, lhs) if swapped else (lhs, rhs)
    plain = {**params, "dimension_numbers": (((1,), (0,)), ((), ()))}
    product = primitives.dot_general_p.bind(lax.optimization_barrier(narrow.T), wide, **plain)
    product = lax.optimization_barrier(product)
    return product.T if swapped else product


def _swapped(params: Params, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """A few rows times transposed weights. The right operand is copied, so let that be the rows."""
    return lax.optimization_barrier(primitives.dot_general_p.bind(rhs, lhs, **params)).T
