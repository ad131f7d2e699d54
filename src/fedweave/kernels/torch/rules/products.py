"""Matrix products and attention. Weights are contracted as they lie, and never transposed."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from fedweave.kernels.jax.masking.padding import row_axes
from fedweave.kernels.torch.layouts import Unmerged, plain
from fedweave.kernels.torch.rules.draws import dropped
from fedweave.kernels.torch.rules.reductions import norm
from fedweave.kernels.torch.table import RuleContext, rule, widened


def contracted(x: Array, weight: Array, axis: int) -> Array:
    """The last axis of `x` with one of a weight's. The rewrites know products of two matrices."""
    flat = x.ndim > 2 and row_axes(x.shape) in ([], [0])
    rows = lax.collapse(x, 0, x.ndim - 1) if flat else x
    numbers = (((rows.ndim - 1,), (axis,)), ((), ()))
    found = lax.dot_general(rows, weight, numbers, preferred_element_type=widened(x.dtype))
    return found.reshape(*x.shape[:-1], *found.shape[1:]) if flat else found


def affine(x: Array, weight: Array, bias: Array | None = None) -> Array:
    found = contracted(x, weight, weight.ndim - 1)
    return found if bias is None else found + bias


def _keeps_its_last_axis(x: Any) -> bool:
    return isinstance(x, Unmerged) and x.axis < len(x.shape) - 1


@rule("linear", "any", "untouched")
def _linear(x: Any, weight: Any, bias: Any) -> Any:
    if _keeps_its_last_axis(x):
        return x.holding(affine(x.array, plain(weight), plain(bias)))
    return affine(plain(x), plain(weight), plain(bias))


@rule("matmul mm bmm", "any", "untouched")
def _matmul(x: Any, y: Any) -> Any:
    y = plain(y)
    if y.ndim != 2:
        return jnp.matmul(plain(x), y, preferred_element_type=widened(y.dtype))
    if _keeps_its_last_axis(x):
        return x.holding(contracted(x.array, y, 0))
    return contracted(plain(x), y, 0)


@rule("addmm", dtypes="untouched")
def _addmm(bias: Array, x: Array, y: Array, beta: float, alpha: float) -> Array:
    found = _matmul(x, y) if alpha == 1 else alpha * _matmul(x, y)
    return found if beta == 0 else found + (bias if beta == 1 else beta * bias)


@rule("einsum", dtypes="result")
def _einsum(equation: str, operands: Sequence[Array], _: Any) -> Array:
    # A given order, since the search for the best needs to know the number of rows.
    pairs: list[tuple[int, ...]] = [(0, 1)] * (len(operands) - 1) or [(0,)]
    return jnp.einsum(equation.replace(" ", ""), *operands, optimize=pairs)


@rule("bilinear")
def _bilinear(x: Array, y: Array, weight: Array, bias: Array | None) -> Array:
    found = (contracted(x, weight, 1) * y[..., None, :]).sum(-1)
    return found if bias is None else found + bias


@rule("cdist")
def _cdist(x: Array, y: Array, order: float, _: Any) -> Array:
    return norm(x[..., :, None, :] - y[..., None, :, :], order, (-1,))


@rule("scaled_dot_product_attention")
def _attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
    *,
    step: RuleContext,
) -> Array:
    if grouped:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = jnp.matmul(query, jnp.swapaxes(key, -1, -2)) * scale
    if causal:
        scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
    # A query that may see no key gets zeros.
    top = lax.stop_gradient(scores).max(-1, keepdims=True)
    blind = top == -jnp.inf
    weights = jnp.exp(scores - jnp.where(blind, 0, top))
    weights = weights / jnp.where(blind, 1, weights.sum(-1, keepdims=True))
    return jnp.matmul(dropped(weights, dropout, step), value)
