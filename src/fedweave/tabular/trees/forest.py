"""The trees as arrays: how they are laid out, how a row goes through them, and their checks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fedweave as fw
from fedweave.types import Array

_FIRST_ROOM, _GROWTH = 128, 4  # in trees. The room grows seldom, as each shape is compiled anew.


class Splits(NamedTuple):
    """The inner nodes of a complete tree, in which node `n` has the children `2n + 1` and `2n + 2`.

    A row goes right if its bin of the node's input has its bit set, counting from each byte's
    lowest. That serves thresholds, sets of labels and missing values alike. A node that does not
    split sends every row left.
    """

    input: Any  # int32[nodes]
    right: Any  # uint8[nodes, bytes]


class Forest(NamedTuple):
    """A row's scores are `base` plus its leaf in each of the first `count` trees."""

    count: Any  # int32
    base: Any  # float32[scores]
    splits: Splits  # for each tree
    leaves: Any  # float32[trees, leaves, scores]


@dataclass(frozen=True)
class ForestShape:
    """Each input has so many `bins`, of which the last is for a missing value."""

    bins: tuple[int, ...]
    is_ordered: tuple[bool, ...]  # as a number's bins are, and a category's are not
    classes: int  # 0 in a regression
    depth: int

    @property
    def scores(self) -> int:
        """Two classes need only one: the log odds of the second."""
        return self.classes if self.classes > 2 else 1

    @cached_property
    def starts(self) -> Array:
        """Where each input's bins begin when all are in one row, and where the last one's end."""
        return np.cumsum([0, *self.bins], dtype=np.int32)

    @property
    def type(self) -> fw.Type:
        def for_each_tree(one: Array) -> fw.Type:
            return fw.TensorType(one.dtype, (None, *one.shape))

        splits = Splits(*map(for_each_tree, self.unsplit()))
        leaves = fw.TensorType("float32", (None, 2**self.depth, self.scores))
        return fw.to_type(Forest("int32", fw.TensorType("float32", [self.scores]), splits, leaves))

    def answer(self, level: int) -> tuple[int, int, int]:
        """The shape of a level's histograms: of one in each pair of nodes, by bin and sum."""
        return max(2**level // 2, 1), int(self.starts[-1]), 2 * self.scores

    def unsplit(self, *leading: int) -> Splits:
        nodes = *leading, 2**self.depth - 1
        width = -(-max(self.bins) // 8)
        return Splits(np.zeros(nodes, np.int32), np.zeros((*nodes, width), np.uint8))

    def empty(self) -> Forest:
        leaves = np.zeros((_FIRST_ROOM, 2**self.depth, self.scores), np.float32)
        base = np.zeros(self.scores, np.float32)
        return Forest(np.int32(0), base, self.unsplit(_FIRST_ROOM), leaves)

    def fault_in(self, forest: Forest) -> str | None:
        """What is wrong with arrays that have this `type`. XLA would clamp a bad index silently."""
        rooms = {len(array) for array in (*forest.splits, forest.leaves)}
        if len(rooms) > 1 or not 0 <= forest.count <= min(rooms) or 0 in rooms:
            return "their arrays disagree on the number of trees"
        if not ((forest.splits.input >= 0) & (forest.splits.input < len(self.bins))).all():
            return "a split is on an input that the model does not have"
        if not (np.isfinite(forest.base).all() and np.isfinite(forest.leaves).all()):
            return "a leaf is not finite"
        return None


def appended(forest: Forest, base: Array, splits: Splits, leaves: Array) -> Forest:
    def with_tree(array: Array, tree: Array) -> Array:
        more = (_GROWTH - 1) * (forest.count == len(array))
        array = np.concatenate([array, *[np.zeros_like(array)] * more])
        array[forest.count] = tree
        return array

    all_splits = Splits(*map(with_tree, forest.splits, splits))
    return Forest(forest.count + 1, base, all_splits, with_tree(forest.leaves, leaves))


def taken(array: jax.Array, positions: jax.Array) -> jax.Array:
    """`array[positions]`, without the time that JAX spends on negative ones."""
    return jnp.take(array, positions, 0, mode="clip")


def descended(splits: Splits, x: jax.Array, levels: int) -> jax.Array:
    """For each row of bins, its node after so many levels, counted from the left of that level."""
    width = splits.right.shape[1]

    def down(_: jax.Array, node: jax.Array) -> jax.Array:
        starts = jnp.arange(x.shape[0], dtype=jnp.int32) * x.shape[1]
        bin_ = taken(x.ravel(), starts + taken(splits.input, node)).astype(jnp.int32)
        byte = taken(splits.right.ravel(), node * width + (bin_ >> 3)).astype(jnp.int32)
        return 2 * node + 1 + (byte >> (bin_ & 7) & 1)

    root = jnp.zeros(x.shape[0], jnp.int32)
    return jnp.asarray(lax.fori_loop(0, levels, down, root)) - (2**levels - 1)


def with_leaves(forest: Forest, x: jax.Array, first: Any, scores: jax.Array, convert: Any) -> Any:
    """`scores`, plus each row's leaf in each tree from `first` on, as `convert` gives it."""
    depth = forest.leaves.shape[1].bit_length() - 1

    def add(number: jax.Array, scores: jax.Array) -> jax.Array:
        splits, leaves = jax.tree.map(lambda all_: all_[number], (forest.splits, forest.leaves))
        return scores + taken(convert(leaves), descended(splits, x, depth))

    return lax.fori_loop(first, forest.count, add, scores)


def scores_of(forest: Forest, x: jax.Array) -> jax.Array:
    start = jnp.broadcast_to(forest.base, (x.shape[0], len(forest.base)))
    return jnp.asarray(with_leaves(forest, x, jnp.int32(0), start, lambda leaves: leaves))
