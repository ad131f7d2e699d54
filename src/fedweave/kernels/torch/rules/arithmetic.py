"""Elementwise arithmetic, comparisons and logic. At a kink, the gradient is PyTorch's choice."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from fedweave.kernels.torch.table import RuleContext, Unsupported, rule, widened

_UNARY: dict[str, Callable[..., Any]] = {
    "acos": jnp.arccos,
    "acosh": jnp.arccosh,
    "asin": jnp.arcsin,
    "asinh": jnp.arcsinh,
    "atan": jnp.arctan,
    "atanh": jnp.arctanh,
    "bitwise_not": jnp.invert,
    "ceil": jnp.ceil,
    "cos": jnp.cos,
    "cosh": jnp.cosh,
    "digamma": special.digamma,
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "exp": jnp.exp,
    "exp2": jnp.exp2,
    "expm1": jnp.expm1,
    "floor": jnp.floor,
    "i0": special.i0,
    "lgamma": special.gammaln,
    "log": jnp.log,
    "log10": jnp.log10,
    "log1p": jnp.log1p,
    "log2": jnp.log2,
    "neg": jnp.negative,
    "reciprocal": jnp.reciprocal,
    "round.default": jnp.round,
    "round.decimals": jnp.round,
    "rsqrt": lax.rsqrt,
    "sign": jnp.sign,
    "sin": jnp.sin,
    "sinh": jnp.sinh,
    "special_i0e": special.i0e,
    "special_i1": special.i1,
    "special_i1e": special.i1e,
    "special_ndtri": special.ndtri,
    "sqrt": jnp.sqrt,
    "tan": jnp.tan,
    "trunc": jnp.trunc,
}
_BINARY: dict[str, Callable[..., Any]] = {
    "atan2": jnp.arctan2,
    "bitwise_and __and__": jnp.bitwise_and,
    "bitwise_left_shift __lshift__": jnp.left_shift,
    "bitwise_or __or__": jnp.bitwise_or,
    "bitwise_right_shift __rshift__": jnp.right_shift,
    "bitwise_xor __xor__": jnp.bitwise_xor,
    "copysign": jnp.copysign,
    "floor_divide": jnp.floor_divide,
    "fmax": lambda x, y: jnp.where((x >= y) | jnp.isnan(y), x, y),
    "fmin": lambda x, y: jnp.where((x <= y) | jnp.isnan(y), x, y),
    "fmod": jnp.fmod,
    "hypot": jnp.hypot,
    "logaddexp": jnp.logaddexp,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "mul": jnp.multiply,
    "remainder": jnp.remainder,
    "xlogy": special.xlogy,
}
_TESTS: dict[str, Callable[..., Any]] = {
    "eq": operator.eq,
    "ge": operator.ge,
    "gt": operator.gt,
    "le": operator.le,
    "lt": operator.lt,
    "ne": operator.ne,
    "isinf": jnp.isinf,
    "isnan": jnp.isnan,
    "logical_and": jnp.logical_and,
    "logical_not": jnp.logical_not,
    "logical_or": jnp.logical_or,
    "logical_xor": jnp.logical_xor,
    "signbit": jnp.signbit,
}


def number(x: Any, step: RuleContext) -> Array:
    """A Python number, a size or a tensor, in the dtype in which the result is computed."""
    return jnp.asarray(x).astype(widened(step.dtype))


def _of_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y, *, step: function(number(x, step), number(y, step))


def _test(function: Callable[..., Any]) -> Callable[..., Any]:
    """A Python number is first rounded as the tensor was, which matters in 16 bits."""
    return lambda *args: function(*map(jnp.asarray, args))


for _name, _function in _UNARY.items():
    rule(_name, "elementwise", "result")(_function)
for _name, _function in _BINARY.items():
    rule(_name, "elementwise", "result")(_of_numbers(_function))
for _name, _function in _TESTS.items():
    rule(_name, "elementwise", "untouched")(_test(_function))


@rule("add", "elementwise", "result")
def _add(x: Any, y: Any, alpha: Any, *, step: RuleContext) -> Array:
    x, y = number(x, step), number(y, step)
    return x + (y if alpha == 1 else y * number(alpha, step))


@rule("sub", "elementwise", "result")
def _sub(x: Any, y: Any, alpha: Any, *, step: RuleContext) -> Array:
    x, y = number(x, step), number(y, step)
    return x - (y if alpha == 1 else y * number(alpha, step))


@rule("div", "elementwise", "result")
def _div(x: Any, y: Any, rounding: str | None = None, *, step: RuleContext) -> Array:
    x, y = number(x, step), number(y, step)
    whole = jnp.issubdtype(x.dtype, jnp.integer)
    if whole:
        step.require(y != 0)
    if rounding is None:
        return x / y
    if rounding == "floor":
        return lax.stop_gradient(x // y)
    return lax.div(*jnp.broadcast_arrays(x, y)) if whole else jnp.trunc(x / y)


@rule("pow", "elementwise", "result")
def _pow(x: Any, y: Any, *, step: RuleContext) -> Array:
    x = number(x, step)
    if isinstance(y, int | float) and float(y).is_integer():
        return lax.integer_pow(x, int(y))
    return jnp.power(x, number(y, step))


@rule("abs", "elementwise")
def absolute(x: Array) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.abs(x)
    zero = x == 0
    return jnp.where(zero, 0, jnp.abs(jnp.where(zero, 1, x) if jnp.iscomplexobj(x) else x))


@rule("clamp", "elementwise", "result")
def clamp(x: Array, low: Any, high: Any, *, step: RuleContext) -> Array:
    if low is not None:
        x = jnp.where(x < (low := number(low, step)), low, x)
    if high is not None:
        x = jnp.where(x > (high := number(high, step)), high, x)
    return x


@rule("where.self", "elementwise")
def _where(condition: Array, x: Array, y: Array, *, step: RuleContext) -> Array:
    return jnp.where(condition, number(x, step), number(y, step))


@rule("polygamma", "elementwise", "result")
def _polygamma(order: int, x: Array) -> Array:
    return special.polygamma(order, x)


@rule("_to_copy clone alias", "elementwise", "untouched")
def _same(x: Array, *_: Any) -> Array:
    """Memory formats and devices mean nothing here, and the interpreter casts."""
    return x


@rule("_local_scalar_dense")
def _item(x: Array) -> Array:
    return lax.stop_gradient(x.reshape(()))


@rule("_assert_async")
def _assert(condition: Array, *_: Any, step: RuleContext) -> tuple[()]:
    step.require(condition)
    return ()


@rule("view.dtype", dtypes="untouched")
def _bits(x: Array, _: Any, *, step: RuleContext) -> Array:
    if x.dtype.itemsize != step.dtype.itemsize:
        raise Unsupported("between dtypes of different sizes")
    return jax.lax.bitcast_convert_type(x, step.dtype)
