"""Clients side by side under `vmap`, as an accelerator needs them.

A block's loops run for as long as its longest client's, so the caller puts like with like.
Its values are then folded in one at a time, as in the plain loop, so any aggregation will do.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

from fedweave.backends.shards.xla_routines import Elements, Stage, row
from fedweave.types import Leaves

RunClient = Callable[[Stage, Any], Leaves]  # gives the values of the client at a position
AddClient = Callable[[Any, Leaves, Leaves], Leaves]  # takes a position, those values and the state


class Unbatchable(Exception):
    """The clients' work cannot go under `vmap`. The plain loop can still take it."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """A chunk has `slots` for clients. With `room`, in bytes, they go in blocks that fit it."""

    slots: int
    room: int | None = None


def side_by_side(client: RunClient, checks: Any, positions: jax.Array) -> tuple[Leaves, jax.Array]:
    """The values of the clients at these positions, stacked, and the check that each one failed."""
    try:
        return jax.vmap(_lane(client, checks))(positions)
    except NotImplementedError:
        raise Unbatchable("a kernel that has no rule for vmap, as loaded ones have not") from None


def fold(
    stage: Stage, count: Any, client: RunClient, add: AddClient, zero: Leaves, layout: Layout
) -> Leaves:
    """`add(k, client(stage, k), state)`, for each `k` below `count`."""
    one = jax.make_jaxpr(_lane(client, stage.checks))(jnp.int32(0))
    width = max(min((layout.room or 0) // footprint(one.jaxpr), layout.slots), 1)

    def block(number: Any, state: Leaves) -> Leaves:
        first = number * width
        positions = jnp.minimum(first + jnp.arange(width, dtype=jnp.int32), count - 1)
        values, failures = side_by_side(client, stage.checks, positions)

        def each(j: Any, state: Leaves) -> Leaves:
            stage.failure = jnp.where(stage.failure == 0, row(failures, j), stage.failure)
            return add(first + j, jax.tree.map(lambda x: row(x, j), values), state)

        return stage.loop(0, jnp.minimum(width, count - first), each, state)

    return stage.loop(0, (count + width - 1) // width, block, zero)


def _lane(client: RunClient, checks: Any) -> Callable[[Any], Any]:
    def lane(position: Any) -> Any:
        values = client(stage := Stage(checks), position)
        if any(isinstance(value, Elements) for value in values):
            raise Unbatchable("a sequence that is aggregated")
        return [*values], stage.failure

    return lane


def footprint(jaxpr: Jaxpr) -> int:
    """The bytes of all that it makes, as if none were freed."""
    made: Any = (var.aval for eqn in jaxpr.eqns for var in eqn.outvars)
    inner = (inner for eqn in jaxpr.eqns for inner in jaxprs_in_params(eqn.params))
    own = sum(aval.size * aval.dtype.itemsize for aval in made if hasattr(aval, "dtype"))
    return 1 + own + sum(map(footprint, inner))
