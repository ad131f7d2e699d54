"""The one table of rules: for each ATen operation, the JAX code that gives its value and gradient.

A rule takes the arguments of the operation's schema in order, and `step` if it has that keyword.
It need not cast its results, and it may leave out those at the end that only a backward pass reads.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])


class Unsupported(Exception):
    """A rule does not cover these arguments. The message says what about them."""


@dataclass(frozen=True)
class Rule:
    """`layout` says how it takes a tensor that is `Arranged`: made plain, as the array that it
    holds with the other operands arranged alike, or as it is.

    `dtypes` says what its tensors are cast to: the result's dtype, or their own. Either way 16-bit
    floats are computed in 32 bits, as in PyTorch, unless they are "untouched".
    """

    function: Callable[..., Any]
    layout: Literal["plain", "elementwise", "any"]
    dtypes: Literal["result", "own", "untouched"]
    takes_step: bool


@dataclass(frozen=True)
class RuleContext:
    """What a rule may know of the operation at hand. Shape and dtype are the first result's."""

    operation: str
    shape: tuple[Any, ...]
    dtype: np.dtype[Any]
    # The axes that hold rows, known also at exact shapes, where a key must give the same draws.
    rows: tuple[int, ...]
    given_rows: tuple[int, ...]  # of the first argument
    wanted: tuple[bool, ...]  # whether each result is read
    key: Callable[[], jax.Array]  # a new one at each call
    conditions: list[jax.Array]

    def require(self, condition: Any) -> None:
        """PyTorch raises unless this holds everywhere. Compiled code cannot, so it gives NaN."""
        self.conditions.append(jnp.all(condition))

    def positions(self, index: jax.Array, size: Any, wraps: bool = False) -> jax.Array:
        """`index` in 32 bits, required to be in range. With `wraps`, -1 is the last position."""
        if wraps:
            index = jnp.where(index < 0, index + size, index)
        inside = (index >= 0) & (index < size)
        self.require(inside)
        return jnp.where(inside, index, 0).astype(jnp.int32)


RULES: dict[str, Rule] = {}


def rule(
    names: str,
    layout: Literal["plain", "elementwise", "any"] = "plain",
    dtypes: Literal["result", "own", "untouched"] = "own",
) -> Callable[[Function], Function]:
    """Enters a function under each name: `max` for all its overloads, or `max.dim` for one."""

    def enter(function: Function) -> Function:
        takes_step = "step" in inspect.signature(function).parameters
        for name in names.split():
            assert name not in RULES, name
            RULES[name] = Rule(function, layout, dtypes, takes_step)
        return function

    return enter


def widened(dtype: Any) -> Any:
    return np.dtype(np.float32) if dtype in (jnp.bfloat16, jnp.float16) else dtype
