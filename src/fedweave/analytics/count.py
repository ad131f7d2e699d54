"""How many values are present, and how many are missing."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedweave.analytics.columns import NUMBERS, STRINGS, Batch, Columns, Names
from fedweave.analytics.protection import Protection, resolved
from fedweave.analytics.statistic import Statistic
from fedweave.analytics.sums import Sums


def count(
    batch_type: Any, columns: Names = None, *, protection: Protection | None = None
) -> Statistic:
    """`{column: count}` of the values that are not NaN, or in text not empty.

    It is exact, but under DP each count is a float with Gaussian noise of `noise_stddev`.
    """
    return _counting("count", lambda x: ~jnp.isnan(x), batch_type, columns, protection)


def missing(
    batch_type: Any, columns: Names = None, *, protection: Protection | None = None
) -> Statistic:
    """`{column: count}` of the values that are NaN, or in text empty. Its error is `count`'s."""
    return _counting("missing", jnp.isnan, batch_type, columns, protection)


def _counting(
    name: str,
    counted: Callable[[jax.Array], jax.Array],
    batch_type: Any,
    names: Names,
    protection: Protection | None,
) -> Statistic:
    columns = Columns(batch_type, names, (NUMBERS, STRINGS))

    def terms(batch: Batch) -> jax.Array:
        return counted(columns.matrix(batch)).sum(axis=0)

    sums = Sums(columns, resolved(protection), terms, math.sqrt(columns.width))
    return sums.statistic(name, columns.split)
