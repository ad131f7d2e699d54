"""Sums between rows and the spans of times at which they are at risk, with no subtraction.

With late entry, the difference of two running sums loses the digits of a small hazard that has a
great one on one side. So the times are the leaves of a binary tree, in which node `k` is over nodes
`2k` and `2k + 1`, and a span is at most two nodes of each level.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

# Of what has been summed so far, and one node for each row or time. Node 0 stands for none.
_Visit = Callable[[jax.Array, jax.Array], jax.Array]
_Climbing = tuple[jax.Array, jax.Array, jax.Array]


def at_each_time(entry: jax.Array, exit_: jax.Array, values: jax.Array, times: int) -> jax.Array:
    """The total of the rows of `values` whose span, from `entry` up to `exit_`, has that time."""
    tree = jnp.zeros((2 * times, *values.shape[1:]), values.dtype)
    tree = _over_spans(entry, exit_, times, lambda t, nodes: t.at[nodes].add(values), tree)
    tree, totals = tree.at[0].set(0), jnp.zeros_like(tree[times:])
    return _over_ancestors(times, lambda total, nodes: total + tree[nodes], totals)


def in_each_span(entry: jax.Array, exit_: jax.Array, values: jax.Array) -> jax.Array:
    """For each row, the total of `values`, which has one for each time, over its span."""
    tree = jnp.zeros(2 * (times := values.shape[0]), values.dtype)
    tree = _over_ancestors(times, lambda t, nodes: t.at[nodes].add(values), tree).at[0].set(0)
    totals = jnp.zeros(entry.shape, values.dtype)
    return _over_spans(entry, exit_, times, lambda total, nodes: total + tree[nodes], totals)


def _over_spans(
    entry: jax.Array, exit_: jax.Array, times: int, visit: _Visit, summed: jax.Array
) -> jax.Array:
    def climb(state: _Climbing) -> _Climbing:
        low, high, summed = state
        for end, node in (low, low), (high, high - 1):
            summed = visit(summed, jnp.where((low < high) & (end % 2 == 1), node, 0))
        return (low + 1) // 2, high // 2, summed

    start = entry + times, exit_ + times, summed
    return jax.lax.while_loop(lambda state: (state[0] < state[1]).any(), climb, start)[2]


def _over_ancestors(times: int, visit: _Visit, summed: jax.Array) -> jax.Array:
    def climb(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        nodes, summed = state
        return nodes // 2, visit(summed, nodes)

    start = times + jnp.arange(times), summed
    return jax.lax.while_loop(lambda state: state[0].any(), climb, start)[1]
