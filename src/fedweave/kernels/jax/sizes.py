"""Arithmetic on JAX's symbolic sizes, such as `2*b` or `b - mod(-1, b)`.

The printed form of a size is all that JAX makes public, so that is what is read here.
"""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.core import max_dim, min_dim
from jax.extend.core import InconclusiveDimensionOperation

# An int or a symbolic dimension, for which JAX has no public type.
Size = Any
Shape = tuple[Size, ...]
Functions = Mapping[str, Callable[[Any, Any], Any]]

_ON_SIZES: Functions = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": min_dim,
    "max": max_dim,
}


def substituted(size: Size, sizes: Mapping[str, Size]) -> Size:
    """`size`, with a number or another size in place of each of its symbols."""
    return _fold(size, lambda leaf: sizes.get(leaf, leaf), _ON_SIZES)


def computed(size: Size, values: Mapping[str, Any]) -> Any:
    """The value of `size` at run time, from an array for each of its symbols."""
    functions: Functions = {**_ON_SIZES, "min": jnp.minimum, "max": jnp.maximum}
    return _fold(size, lambda leaf: values[leaf] if isinstance(leaf, str) else leaf, functions)


def upper_bound(size: Size, largest: Mapping[str, Size]) -> Size:
    """What `size` cannot exceed while each symbol lies between 1 and its `largest`.

    Raises `InconclusiveDimensionOperation` if no bound is found.
    """

    def span(leaf: str | int) -> _Span:
        return _Span(1, largest[leaf]) if isinstance(leaf, str) else _Span(leaf, leaf)

    return _fold(size, span, _ON_SPANS).high


def _fold(size: Size, leaf: Callable[[Any], Any], functions: Functions) -> Any:
    add, mul = functions["add"], functions["mul"]

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Name(found) | ast.Constant(found):
                return leaf(found)
            case ast.UnaryOp(ast.USub(), x):
                return mul(leaf(-1), value(x))
            case ast.BinOp(x, ast.Add(), y):
                return add(value(x), value(y))
            case ast.BinOp(x, ast.Sub(), y):
                return add(value(x), mul(leaf(-1), value(y)))
            case ast.BinOp(x, ast.Mult(), y):
                return mul(value(x), value(y))
            case ast.BinOp(x, ast.Pow(), ast.Constant(int(power))):
                return functools.reduce(mul, [value(x)] * power)
            case ast.Call(ast.Name(name), [x, y]) if name in functions:
                return functions[name](value(x), value(y))
        raise InconclusiveDimensionOperation(f"The size {size} has an unknown form.")

    return value(_parsed(str(size)))


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> ast.expr:
    return ast.parse(text.replace("^", "**"), mode="eval").body


class _Span(NamedTuple):
    low: Size
    high: Size


def _product(x: _Span, y: _Span) -> _Span:
    corners = [a * b for a in x for b in y]
    return _Span(functools.reduce(min_dim, corners), functools.reduce(max_dim, corners))


def _divisor(y: _Span) -> _Span:
    if y.low < 1:
        raise InconclusiveDimensionOperation("A size is divided by one that may be zero.")
    return y


def _quotient(x: _Span, y: _Span) -> _Span:
    lows, highs = ([end // divisor for divisor in _divisor(y)] for end in x)
    return _Span(min_dim(*lows), max_dim(*highs))


def _monotone(function: Callable[[Size, Size], Size]) -> Callable[[_Span, _Span], _Span]:
    return lambda x, y: _Span(*map(function, x, y))


_ON_SPANS: Functions = {
    **{name: _monotone(_ON_SIZES[name]) for name in ("add", "min", "max")},
    "mul": _product,
    "floordiv": _quotient,
    "mod": lambda x, y: _Span(0, _divisor(y).high - 1),
}
