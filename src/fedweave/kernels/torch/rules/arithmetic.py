"""Elementwise arithmetic, comparisons and logic. At a kink, the gradient is PyTorch's choice."""

import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from fedweave.kernels.torch.table import RuleContext, Unsupported, rule, widened


def _namesakes(module: ModuleType, names: str) -> dict[str, Callable[..., Any]]:
    """The operations that have the same name and meaning in ATen as in this module."""
    return {name: getattr(module, name) for name in names.split()}


_UNARY: dict[str, Callable[..., Any]] = {
    **_namesakes(jnp, "cos cosh sin sinh tan acos acosh asin asinh atan atanh"),
    **_namesakes(jnp, "exp exp2 expm1 log log10 log1p log2 reciprocal sqrt"),
    **_namesakes(jnp, "bitwise_not ceil floor sign trunc"),
    **_namesakes(special, "digamma erf erfc erfinv i0"),
    "lgamma": special.gammaln,
    "neg": jnp.negative,
    "round.default round.decimals": jnp.round,
    "rsqrt": lax.rsqrt,
    "special_i0e": special.i0e,
    "special_i1": special.i1,
    "special_i1e": special.i1e,
    "special_ndtri": special.ndtri,
}
_BINARY: dict[str, Callable[..., Any]] = {
    **_namesakes(jnp, "atan2 copysign floor_divide fmod hypot logaddexp maximum minimum remainder"),
    "bitwise_and __and__": jnp.bitwise_and,
    "bitwise_left_shift __lshift__": jnp.left_shift,
    "bitwise_or __or__": jnp.bitwise_or,
    "bitwise_right_shift __rshift__": jnp.right_shift,
    "bitwise_xor __xor__": jnp.bitwise_xor,
    "fmax": lambda x, y: jnp.where((x >= y) | jnp.isnan(y), x, y),
    "fmin": lambda x, y: jnp.where((x <= y) | jnp.isnan(y), x, y),
    "mul": jnp.multiply,
    "xlogy": special.xlogy,
}
_TESTS: dict[str, Callable[..., Any]] = {
    **_namesakes(operator, "eq ge gt le lt ne"),
    **_namesakes(jnp, "isinf isnan logical_and logical_not logical_or logical_xor signbit"),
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


@rule("add sub", "elementwise", "result")
def _add(x: Any, y: Any, alpha: Any, *, step: RuleContext) -> Array:
    x, y = number(x, step), number(y, step)
    scaled = y if alpha == 1 else y * number(alpha, step)
    return x - scaled if "sub" in step.operation else x + scaled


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


rule("polygamma", "elementwise", "result")(special.polygamma)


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
    return lax.bitcast_convert_type(x, step.dtype)
