"""Quantiles: exact without protection, and read from a histogram with it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

import fedweave as fw
from fedweave.analytics.columns import Batch, Columns, Names
from fedweave.analytics.histogram import tallied
from fedweave.analytics.protection import Protection, numbers_of, resolved
from fedweave.analytics.selection import exact_quantiles
from fedweave.analytics.statistic import Statistic
from fedweave.analytics.sums import Sums
from fedweave.errors import FedweaveValueError, require_count


def quantiles(
    batch_type: Any,
    columns: Names = None,
    *,
    q: ArrayLike = (0.25, 0.5, 0.75),
    bins: int = 256,
    protection: Protection | None = None,
) -> Statistic:
    """Builds quantiles of each column, as `np.nanquantile(x, q, axis=0)` gives them.

    Without protection they are exact. That takes 4 round trips to the clients, or 8 if a column
    does not fit in `float32`, so there is no mergeable form.

    With protection they take one, and come from a histogram over the column's range. Secure ones
    are within one bin's width. Under DP they are never NaN, and each is within one bin's width of a
    quantile whose level is off by at most about `noise_stddev * sqrt(bins) / n`, for `n` values.

    Args:
        batch_type: The type of one batch, usually `data.batch_type`.
        columns: A column's name, or a list of names. By default, every numeric column.
        q: A level in [0, 1], or a list of them.
        bins: The number of bins in the histogram. Only a protected statistic uses it.
        protection: `secure(...)` or `dp(...)`, with a range for each column. By default, none.

    Returns:
        A statistic that gives `{column: quantiles}`. With no values, they are NaN.

    Examples:
        >>> data = fw.data.ClientData.from_arrays({"age": [20.0, 70.0, 30.0]}, clients=[0, 0, 1])
        >>> median = fw.analytics.quantiles(data.batch_type, q=0.5)
        >>> print(median(data.batches(100))["age"])
        30.0
    """
    protection = resolved(protection)
    chosen = Columns(batch_type, columns, ids=protection.ids)
    levels, bins = numbers_of("q", q), require_count("bins", bins, 1)
    if levels.ndim > 1 or not levels.size or not np.all((levels >= 0) & (levels <= 1)):
        raise FedweaveValueError(f"q: expected a number in [0, 1], or a list of them, found {q!r}.")

    def report(found: jax.Array) -> dict[str, jax.Array]:
        return chosen.split(found.T.reshape(*levels.shape, chosen.width))

    def exact(cohort: fw.Value) -> fw.Value:
        return fw.federated_map(report, exact_quantiles(chosen, cohort, levels.ravel()))

    if protection.plain:
        return Statistic("quantiles", chosen, exact, protection)
    low, high = protection.ends(chosen)
    step = (high - low) / bins

    def terms(batch: Batch) -> jax.Array:
        x = chosen.matrix(batch)
        slot = jnp.clip(jnp.where(jnp.isnan(x), 0, (x - low) / step), 0, bins - 1)
        return tallied(slot.astype(jnp.int32), ~jnp.isnan(x), bins)

    def estimated(counts: jax.Array) -> dict[str, jax.Array]:
        found = low[:, None] + step[:, None] * jax.vmap(_places, (0, None))(counts, levels.ravel())
        empty = not protection.budget and counts.sum(axis=1, keepdims=True) == 0
        return report(jnp.where(empty, jnp.nan, found))

    sums = Sums(chosen, protection, terms, math.sqrt(chosen.width), ranged=True)
    return sums.statistic("quantiles", estimated)


def _places(counts: jax.Array, levels: Any) -> jax.Array:
    """The quantiles of one histogram, in bins from its start."""
    # Noise is left to cancel along the sum: raising each count to 0 first would bias it.
    running = jnp.cumsum(jnp.append(0.0, counts))
    total = jnp.maximum(running[-1], 1)
    running = jnp.minimum(jax.lax.cummax(running), total).at[-1].set(total)

    def place(rank: jax.Array) -> jax.Array:
        """Where the value of this rank lies, if each bin's are spread evenly over it."""
        middle = jnp.minimum(rank + 0.5, total - 0.5)
        slot = jnp.searchsorted(running, middle, side="right") - 1
        return slot + (middle - running[slot]) / (running[slot + 1] - running[slot])

    rank, share = jnp.divmod(levels * (total - 1), 1)
    return (1 - share) * place(rank) + share * place(rank + 1)
