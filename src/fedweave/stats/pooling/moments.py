"""Counts, means and variances of numbers, in each group of rows."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedweave.errors import FedweaveValueError
from fedweave.stats.pooling.pool import PooledTable
from fedweave.stats.pooling.queries import Arrays, Query, tally
from fedweave.types import Array


class Deviations(Query, frozen=True):
    """Of a frame's `values` from a centre for each `group`."""

    groups: int
    columns: int

    @property
    def given(self) -> dict[str, str]:
        return {"centre": f"float64[{self.groups},{self.columns}]"}

    def terms(self, batch: Arrays, given: Arrays) -> Arrays:
        present = ~jnp.isnan(batch["values"])
        gap = jnp.where(present, batch["values"] - given["centre"][batch["group"]], 0)
        each = {"count": present.astype(jnp.int64), "sum": gap, "squares": gap**2}
        return {name: tally(batch["group"], x, self.groups) for name, x in each.items()}


class GroupMoments(NamedTuple):
    """Each array has a row for each group. `squares` are about the mean."""

    n: Array
    mean: Array
    squares: Array

    @property
    def variance(self) -> Array:
        return ratio(self.squares, self.n - 1)

    def with_overall(self) -> "GroupMoments":
        """With one more row, first, for all the groups together."""
        count, means = self.n.sum(0), np.nan_to_num(self.mean)
        mean = ratio((self.n * means).sum(0), count)
        squares = (self.squares + self.n * (means - mean) ** 2).sum(0)
        return GroupMoments(*map(np.vstack, zip((count, mean, squares), self, strict=True)))


def moments(pooled: PooledTable, query: Deviations) -> GroupMoments:
    """It takes two calls, since squares about zero would lose the digits of a narrow spread."""
    first = pooled.total(query, centre=np.zeros((query.groups, query.columns)))
    count = first["count"]
    centre = first["sum"] / np.maximum(count, 1)
    second = pooled.total(query, centre=centre)
    if not np.isfinite(second["squares"]).all():
        raise FedweaveValueError("A column's values are too large to square. Change its unit.")
    shift = second["sum"] / np.maximum(count, 1)
    squares = np.maximum(second["squares"] - count * shift**2, 0)
    return GroupMoments(count, np.where(count > 0, centre + shift, np.nan), squares)


def ratio(top: Array, bottom: Array) -> Array:
    """NaN unless `bottom` is positive."""
    return top / np.where(bottom > 0, bottom, np.nan)
