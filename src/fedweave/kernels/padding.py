"""Arrays padded to a capacity, and one operation upon them.

An axis that was traced with size `k*b` holds `k*capacity` entries, of which the first `k*live`
are real. The rest may hold anything. No other symbolic size has a padded form.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim

from fedweave.errors import Location

# An int or a symbolic dimension, for which JAX has no public type.
Size = Any
Shape = tuple[Size, ...]


class Unmaskable(Exception):
    """A function cannot run on padded rows. The message is a short reason, for users.

    `location` is the line of the user's code that needs exact shapes, where that is known.
    """

    def __init__(self, reason: str, location: Location | None = None) -> None:
        super().__init__(reason)
        self.location = location


class Rows(NamedTuple):
    """What a symbol stands for: `1 <= live <= capacity` real rows, followed by padding."""

    capacity: int
    live: jax.Array


def row_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if is_symbolic_dim(size)]


def factor(size: Size) -> tuple[int, str]:
    """Split `k*b` into `k` and the name of `b`. The printed form is all that JAX makes public."""
    match = re.fullmatch(r"(?:(\d+)\*)?(\w+)", str(size))
    if match is None:
        raise Unmaskable(f"an axis of size {size}")
    return int(match[1] or 1), match[2]


def padded_size(size: Size, rows: Mapping[str, Rows]) -> Size:
    if not is_symbolic_dim(size):
        return size
    multiple, symbol = factor(size)
    if symbol not in rows:
        raise Unmaskable(f"an axis of size {size}")
    return multiple * rows[symbol].capacity


def live_size(size: Size, rows: Mapping[str, Rows], dtype: Any = jnp.int32) -> jax.Array:
    """The value of a polynomial in the symbols, such as `3*b - 1`, at the live counts."""

    def power(text: str) -> Any:
        base, _, exponent = text.partition("^")
        if base.isdigit():
            return int(base)
        if base not in rows:
            raise Unmaskable(f"the size {size} as a number")
        return jnp.asarray(rows[base].live, dtype) ** int(exponent or 1)

    terms = re.findall(r"(-?) ?([^-+ ]+)", str(size))
    products = [(sign, math.prod(map(power, term.split("*")))) for sign, term in terms]
    return jnp.asarray(sum(-x if sign else x for sign, x in products), dtype)


@dataclass
class Operation:
    """A primitive about to run on padded operands. A rule edits `args` and `params`, or refuses.

    The shapes are those of the trace, so they tell which axes are rows.
    """

    name: str
    args: list[Any]
    params: dict[str, Any]
    shapes: list[Shape]
    out_shapes: list[Shape]
    rows: Mapping[str, Rows]

    def refusal(self) -> Unmaskable:
        return Unmaskable(f"{self.name} along the rows")

    def require_fixed(self, axes: Iterable[int], shapes: Iterable[Shape]) -> None:
        """Refuse if any of these axes is rows in any of these shapes."""
        if {axis for shape in shapes for axis in row_axes(shape)}.intersection(axes):
            raise self.refusal()

    def fill(self, operand: int, axes: Iterable[int], value: Any) -> None:
        """Overwrite an operand's padding along those of `axes` that are rows."""
        x, shape = self.args[operand], self.shapes[operand]
        for axis in sorted(set(axes).intersection(row_axes(shape))):
            live = lax.broadcasted_iota(jnp.int32, x.shape, axis) < self.live(shape[axis])
            x = lax.select(live, x, lax.full_like(x, value))
        self.args[operand] = x

    def live(self, size: Size) -> jax.Array:
        return live_size(size, self.rows)
