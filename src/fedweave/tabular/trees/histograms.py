"""A client's part of a round: it keeps its rows' scores up to date, and sums them into histograms.

The scores are only a cache. Those that are missing, behind, or of another row are worked out again
from the trees, so a client may miss rounds, outgrow its cache or even change its rows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedweave.data.hashes import mixed
from fedweave.tabular.trees import losses
from fedweave.tabular.trees.forest import Forest, ForestShape, Splits, descended, taken, with_leaves
from fedweave.types import Array

_BLOCK = 512  # rows that are summed at a time


class ScoreCache(NamedTuple):
    """The sum of a client's first rows' leaves in the first `trees`, and a hash of each row."""

    trees: Any  # int32
    scores: Any  # int64[rows, scores]
    hashes: Any  # uint32[rows]


class Question(NamedTuple):
    """Asks for the histograms of some nodes on one level of the tree that is growing."""

    base: Any  # float32[scores]
    splits: Splits  # so far
    count_bits: Any  # int64: enough for the number of all the clients' rows
    slots: Any  # int32[nodes on the level]: a node's place in the answer, or -1


def empty_cache(shape: ForestShape, rows: int) -> ScoreCache:
    scores = np.zeros((rows, shape.scores), np.int64)
    return ScoreCache(np.int32(0), scores, np.zeros(rows, np.uint32))


def refreshed(
    forest: Forest, cache: ScoreCache, offset: jax.Array, x: jax.Array
) -> tuple[ScoreCache, jax.Array]:
    """The cache with these rows, which begin at `offset`, and their scores. `trees` is left."""
    factors = mixed(np.arange(1, x.shape[1] + 1, dtype=np.uint64)).astype(np.uint32) | 1
    hashes = (x.astype(jnp.uint32) * factors).sum(1, jnp.uint32)
    rows = offset + jnp.arange(x.shape[0], dtype=jnp.int32)
    is_known = (rows < len(cache.hashes)) & (taken(cache.hashes, rows) == hashes)
    scores = _caught_up(forest, cache, rows, x, is_known.all())
    return cache._replace(
        scores=cache.scores.at[rows].set(scores, mode="drop"),
        hashes=cache.hashes.at[rows].set(hashes, mode="drop"),
    ), scores


def with_batch(
    histograms: jax.Array,
    shape: ForestShape,
    forest: Forest,
    question: Question,
    cache: ScoreCache,
    offset: jax.Array,
    batch: Any,
) -> jax.Array:
    """Adds a batch to `histograms[slot, bin]`. The cache has been `refreshed`."""
    x, y = batch["x"], batch["y"]
    wanted, slots, count = _asked_for(question, x)
    is_cached = offset + x.shape[0] <= len(cache.hashes)

    def add(block: jax.Array, histograms: jax.Array) -> jax.Array:
        places = block * _BLOCK + jnp.arange(_BLOCK, dtype=jnp.int32)
        rows = taken(wanted, places)
        bins, labels, slot = (taken(each, rows) for each in (x, y, slots))
        scores = _caught_up(forest, cache, offset + rows, bins, is_cached)
        found = losses.derivatives(scores + losses.fixed(question.base), labels, shape.classes)
        sums = jnp.where((places < count)[:, None], _packed(*found, question.count_bits), 0)
        first = jnp.maximum(slot, 0) * shape.starts[-1]
        cells = (first + shape.starts[:-1, None] + bins.T).astype(jnp.uint32)
        # An input at a time, or XLA would work each row's sums out again for every input.
        return lax.scan(lambda each, at: (each.at[at].add(sums), None), histograms, cells)[0]

    flat = histograms.reshape(-1, histograms.shape[-1])
    return jnp.reshape(lax.fori_loop(0, -(-count // _BLOCK), add, flat), histograms.shape)


def unpacked(sums: Array, count_bits: Any) -> Array:
    """On a new first axis: each score's gradient, each one's hessian, and the number of rows."""
    gradients, words = np.split(np.moveaxis(sums, -1, 0).copy(), 2)
    hessians = words >> count_bits << _lost_bits(count_bits)
    return np.concatenate([gradients, hessians, words[:1] & ((1 << count_bits) - 1)])


def _asked_for(question: Question, x: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
    """The rows in the nodes that are asked for, moved to the front; each row's slot; their number.

    Below the root they are fewer than half, and the others would cost as much to skip as to add.
    """
    rows = jnp.arange(x.shape[0], dtype=jnp.int32)
    if not (level := len(question.slots).bit_length() - 1):
        return rows, jnp.zeros_like(rows), jnp.int32(x.shape[0])
    slots = taken(question.slots, descended(question.splits, x, level))
    ranks = jnp.cumsum(slots >= 0, dtype=jnp.int32)
    places = jnp.where(slots >= 0, ranks - 1, x.shape[0]).astype(jnp.uint32)
    return jnp.zeros_like(rows).at[places].set(rows, mode="drop"), slots, ranks[-1]


def _packed(gradients: jax.Array, hessians: jax.Array, count_bits: jax.Array) -> jax.Array:
    """Rows are counted in the low bits of the hessian's word, which saves a third of the work."""
    lost = _lost_bits(count_bits)
    rounded = (hessians + (1 << lost) // 2) >> lost
    return jnp.hstack([gradients, rounded << count_bits | 1])


def _lost_bits(count_bits: Any) -> Any:
    """Of a hessian, so that its word's sum stays below 2**62. A million rows leave it 22."""
    excess = losses.BITS + 2 * count_bits - 62
    return excess * (excess > 0)


def _caught_up(
    forest: Forest, cache: ScoreCache, rows: jax.Array, x: jax.Array, is_cached: jax.Array
) -> jax.Array:
    is_cached &= cache.trees <= forest.count
    known = jnp.where(is_cached, taken(cache.scores, rows), 0)
    first = jnp.where(is_cached, cache.trees, 0)
    return jnp.asarray(with_leaves(forest, x, first, known, losses.fixed))
