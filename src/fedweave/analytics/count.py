"""How many values are present, and how many are missing."""

import math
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
    """Builds the number of values in each column that are not missing: not NaN, nor empty text.

    Args:
        batch_type: The type of one batch, usually `data.batch_type`.
        columns: A column's name, or a list of names. By default, every numeric or text column.
        protection: `secure(...)` or `dp(...)`, which need no ranges. By default, none.

    Returns:
        A statistic that gives `{column: count}`. A count is exact, but under DP it is a float with
            Gaussian noise of `noise_stddev`.
    """
    return _counting(batch_type, columns, resolved(protection), of_missing=False)


def missing(
    batch_type: Any, columns: Names = None, *, protection: Protection | None = None
) -> Statistic:
    """Builds the number of missing values in each column: NaN, or empty text.

    Args:
        batch_type: The type of one batch, usually `data.batch_type`.
        columns: A column's name, or a list of names. By default, every numeric or text column.
        protection: `secure(...)` or `dp(...)`, which need no ranges. By default, none.

    Returns:
        A statistic that gives `{column: count}`. A count is exact, but under DP it is a float with
            Gaussian noise of `noise_stddev`.
    """
    return _counting(batch_type, columns, resolved(protection), of_missing=True)


def _counting(batch_type: Any, names: Names, protection: Protection, of_missing: bool) -> Statistic:
    columns = Columns(batch_type, names, (NUMBERS, STRINGS), protection.ids)

    def terms(batch: Batch) -> jax.Array:
        absent = jnp.isnan(columns.matrix(batch))
        return (absent if of_missing else ~absent).sum(axis=0)

    sums = Sums(columns, protection, terms, math.sqrt(columns.width))
    return sums.statistic("missing" if of_missing else "count", columns.split)
