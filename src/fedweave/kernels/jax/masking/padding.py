"""Arrays padded to a capacity, and one operation upon them.

An axis that was traced with a symbolic size, such as `2*b`, starts with as many real entries as
that size has at the live count. The rest may hold anything. The axis is long enough for any live
count up to the capacity, and equal sizes are padded alike.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import max_dim
from jax.export import is_symbolic_dim
from jax.extend.core import InconclusiveDimensionOperation, Primitive, find_top_trace

from fedweave.errors import Location
from fedweave.kernels.jax.sizes import Shape, Size, computed, upper_bound

# The parameters that may hold a symbol. Each is a size, and becomes the padded size.
_SIZES = {"shape", "new_sizes", "slice_sizes", "k", "feature_group_count", "batch_group_count"}


class Unmaskable(Exception):
    """A function cannot run on padded rows. The message is a short reason, for users.

    `location` is the line of the user's code that needs exact shapes, where that is known.
    """

    def __init__(self, reason: str, location: Location | None = None) -> None:
        super().__init__(reason)
        self.location = location


@dataclass(frozen=True, eq=False)
class LiveRows:
    """What a symbol stands for: `1 <= live <= capacity` real rows, followed by padding."""

    capacity: int
    live: jax.Array
    _made: dict[Any, jax.Array] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], jax.Array]) -> jax.Array:
        """What `make` gives, shared within one trace. A deep model needs each mask many times."""
        if (key := (find_top_trace([]), key)) not in self._made:
            self._made[key] = make()
        return self._made[key]


def has_symbol(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(has_symbol, value))
    return is_symbolic_dim(value)


def row_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if is_symbolic_dim(size)]


def multiple_of(size: Size) -> str | None:
    """The name of `b`, if `size` is `k*b`."""
    match = re.fullmatch(r"(?:\d+\*)?([^\W\d]\w*)", str(size))
    return match[1] if match else None


def padded_size(size: Size, rows: Mapping[str, LiveRows]) -> Size:
    """Never zero for a symbolic size, so that there is always an entry to read."""
    if not is_symbolic_dim(size):
        return size
    try:
        return max_dim(upper_bound(size, {name: own.capacity for name, own in rows.items()}), 1)
    except (KeyError, InconclusiveDimensionOperation):
        raise Unmaskable(f"an axis of size {size}") from None


def live_size(size: Size, rows: Mapping[str, LiveRows], dtype: Any = jnp.int32) -> jax.Array:
    """The value of a size, such as `3*b - 1`, at the live counts."""
    counts = {name: jnp.asarray(own.live, dtype) for name, own in rows.items()}
    try:
        return jnp.asarray(computed(size, counts), dtype)
    except (KeyError, InconclusiveDimensionOperation):
        raise Unmaskable(f"the size {size} as a number") from None


@dataclass
class Operation:
    """A primitive about to run on padded operands.

    A rule edits `args` and `params`, or works out the `results` itself, or refuses. The shapes are
    those of the trace, so they tell which axes are rows.
    """

    primitive: Primitive
    args: list[Any]
    params: dict[str, Any]
    shapes: list[Shape]
    out_shapes: list[Shape]
    rows: Mapping[str, LiveRows]
    results: list[Any] | None = None

    def refusal(self) -> Unmaskable:
        return Unmaskable(f"{self.primitive.name} along the rows")

    def require_fixed(self, axes: Iterable[int], shapes: Iterable[Shape]) -> None:
        """Refuse if any of these axes is rows in any of these shapes."""
        if {axis for shape in shapes for axis in row_axes(shape)}.intersection(axes):
            raise self.refusal()

    def fill(self, operand: int, axes: Iterable[int], value: Any) -> None:
        """Overwrite an operand's padding along those of `axes` that are rows."""
        x, shape = self.args[operand], self.shapes[operand]
        for axis in sorted(set(axes).intersection(row_axes(shape))):
            x = lax.select(self._mask(x.shape, axis, shape[axis]), x, lax.full_like(x, value))
        self.args[operand] = x

    def _mask(self, shape: Shape, axis: int, size: Size) -> jax.Array:
        def make() -> jax.Array:
            return lax.broadcasted_iota(jnp.int32, shape, axis) < self.live(size)

        first, *others = self.rows.values()
        return first.once((shape, axis, str(size), *self.rows, *others), make)

    def live(self, size: Size) -> jax.Array:
        return live_size(size, self.rows)

    def padded(self, sizes: Size | Shape) -> Any:
        if isinstance(sizes, tuple | list):
            return tuple(map(self.padded, sizes))
        return padded_size(sizes, self.rows)

    def positions(self, size: Size) -> jax.Array:
        """Numbers each entry of an axis of this size, padding included."""
        return lax.iota(jnp.int32, self.padded(size))

    def padded_params(self) -> dict[str, Any]:
        symbolic = {key for key, value in self.params.items() if has_symbol(value)}
        if symbolic - _SIZES:
            raise self.refusal()
        return self.params | {key: self.padded(self.params[key]) for key in symbolic}

    def bind(self) -> Any:
        """Runs the primitive as it now stands, for a rule that has more to do afterwards."""
        return self.primitive.bind(*self.args, **self.padded_params())
