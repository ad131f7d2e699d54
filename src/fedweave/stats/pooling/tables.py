"""Counts of categories' labels, in each group of rows."""

import jax.numpy as jnp

from fedweave.stats.pooling.queries import Arrays, Query, tally


class CellCounts(Query, frozen=True):
    """Of a frame's codes `category0`, `category1` and so on, which have these numbers of `levels`.

    Each result has a row for each `group`, and a last column for missing labels.
    """

    groups: int
    levels: tuple[int, ...]

    def terms(self, batch: Arrays, given: Arrays) -> Arrays:
        ones, counts = jnp.ones_like(batch["group"], jnp.int64), {}
        for k, levels in enumerate(self.levels):
            cells = batch["group"] * (levels + 1) + batch[name := f"category{k}"]
            counts[name] = tally(cells, ones, self.groups * (levels + 1)).reshape(self.groups, -1)
        return counts
