"""Faster forms, on a CPU, of the lopsided matrix products that small batches give.

XLA would undo each of them, so barriers stand in its way.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, Literal, Var, primitives

from fedweave.kernels.jax.fences import fenced

Params = Mapping[str, Any]
Form = Callable[..., jax.Array]

_NARROW = 16  # columns, which are about one vector of floats
_FEW_ROWS, _DEEP = 32, 128
_MOST_UNROLLED, _WIDE = 12, 32  # From about 16 rows, XLA's own routine is as fast.


def contracts(axis: int, params: Params, lhs: Any, rhs: Any) -> bool:
    """Whether a `dot_general` is of two matrices, over this axis of both."""
    axes = [[*each] for pair in params["dimension_numbers"] for each in pair]
    return axes == [[axis], [axis], [], []] and lhs.ndim == rhs.ndim == 2


def faster(params: Params, lhs: jax.Array, rhs: jax.Array) -> Form | None:
    if contracts(0, params, lhs, rhs) and _known(*(widths := (lhs.shape[1], rhs.shape[1]))):
        return _narrow if 1 < min(widths) <= _NARROW < max(widths) // 4 else None
    if contracts(1, params, lhs, rhs) and _known(*rhs.shape) and rhs.shape[1] >= _DEEP:
        return _for_few(lhs.shape[0], min(_FEW_ROWS, len(rhs) // 4), _swapped)
    return None


def fusable(params: Params, lhs: jax.Array, rhs: jax.Array) -> Form | None:
    """As `faster`, for a product that is read once. A second reader would compute it again."""
    if (
        contracts(0, params, lhs, rhs)
        and lhs.dtype == rhs.dtype == jnp.float32
        and params["preferred_element_type"] in (None, lhs.dtype)
        and all(_known(x.shape[1]) and x.shape[1] >= _WIDE for x in (lhs, rhs))
    ):
        return _for_few(lhs.shape[0], _MOST_UNROLLED, _unrolled)
    return faster(params, lhs, rhs)


def readers(jaxpr: Jaxpr) -> Counter[Var]:
    read = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    return Counter(atom for atom in read if not isinstance(atom, Literal))


def read_once(jaxpr: Jaxpr) -> set[Var]:
    """The results of the products that one operation reads, as they are or transposed."""
    uses = readers(jaxpr)
    flips = (eqn for eqn in jaxpr.eqns if eqn.primitive is primitives.transpose_p)
    flipped = {eqn.invars[0]: eqn.outvars[0] for eqn in flips if isinstance(eqn.invars[0], Var)}
    made = (eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive is primitives.dot_general_p)
    return {var for var in made if uses[var] == uses[flipped.get(var, var)] == 1}


def _known(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _for_few(rows: Any, most: int, form: Form) -> Form | None:
    """A saved kernel has both forms. XLA drops one when it compiles, and so knows the rows."""

    def either(params: Params, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        usual = primitives.dot_general_p.bind(lhs, rhs, **params)
        return lax.select(jnp.asarray(rows) <= most, form(params, lhs, rhs), usual)

    return (form if rows <= most else None) if _known(rows) else either


def _narrow(params: Params, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """The gradient of a layer with few outputs, with its long side along the vectors."""
    swapped = lhs.shape[1] > rhs.shape[1]
    narrow, wide = (rhs, lhs) if swapped else (lhs, rhs)
    plain = {**params, "dimension_numbers": (((1,), (0,)), ((), ()))}
    product = primitives.dot_general_p.bind(lax.optimization_barrier(narrow.T), wide, **plain)
    product = lax.optimization_barrier(product)
    return product.T if swapped else product


def _unrolled(params: Params, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """A layer's gradient as a sum of outer products, which XLA fuses into the weights' update."""
    rows = lhs.shape[0]
    if not _known(rows):
        lhs, rhs = (jnp.pad(x, [(0, _MOST_UNROLLED), (0, 0)])[:_MOST_UNROLLED] for x in (lhs, rhs))
    lhs, rhs = fenced(lhs, rhs)
    terms = [lhs[k, :, None] * rhs[k, None] for k in range(len(lhs))]
    if not _known(rows):  # Those of the padding are zero, and this lets XLA see it.
        terms = [jnp.where(k < jnp.asarray(rows), term, 0) for k, term in enumerate(terms)]
    return reduce(lax.add, terms)


def _swapped(params: Params, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """A few rows times transposed weights. The right operand is copied, so let that be the rows."""
    return lax.optimization_barrier(primitives.dot_general_p.bind(rhs, lhs, **params)).T
