"""Counts in declared bins, or of declared categories."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedweave.analytics.columns import NUMBERS, STRINGS, Batch, Columns
from fedweave.analytics.protection import Protection, numbers_of, resolved
from fedweave.analytics.statistic import Statistic
from fedweave.analytics.sums import Sums
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.types import Array


def histogram(
    batch_type: Any, columns: Mapping[str, Iterable[Any]], *, protection: Protection | None = None
) -> Statistic:
    """Builds a histogram of each column: counts in bins for numbers, and by category for text.

    As in NumPy, a bin holds its lower edge, and the last one its upper edge too. Missing values are
    left out. Counts are exact, but under DP each is a float with Gaussian noise of `noise_stddev`.

    Args:
        batch_type: The type of one batch, usually `data.batch_type`.
        columns: Maps each column's name to its increasing bin edges or, for text, to its
            categories. They are public, so choose them without looking at the data.
        protection: `secure(...)` or `dp(...)`, which need no ranges. By default, none.

    Returns:
        A statistic that gives `{column: {"counts": ..., "below": ..., "above": ...}}`. Text has
            `"counts"` and `"other"`.

    Examples:
        >>> data = fw.data.ClientData.from_arrays({"age": [5, 30, 40, 99]}, clients=[0, 0, 1, 1])
        >>> ages = fw.analytics.histogram(data.batch_type, {"age": [0, 18, 65]})
        >>> found = ages(data.batches(100))["age"]
        >>> print(found["counts"], found["above"])
        [1 2] 1
    """
    if not isinstance(columns, Mapping):
        raise FedweaveTypeError(
            f"columns must map names to bin edges, as in {{'age': [0, 18, 65]}}, got {columns!r}."
        )
    protection = resolved(protection)
    chosen = Columns(batch_type, columns, (NUMBERS, STRINGS), protection.ids)
    categories = {name: _categories(name, columns[name]) for name in chosen.text}
    edges = {
        name: np.arange(len(categories[name]) + 1) - 0.5 if name in categories else _edges(name, e)
        for name, e in columns.items()
    }

    def terms(batch: Batch) -> dict[str, jax.Array]:
        return {name: binned(x, edges[name]) for name, x in zip(chosen.types, batch, strict=True)}

    def labelled(name: str, counts: jax.Array) -> dict[str, jax.Array]:
        below, inside, above = counts[..., 0], counts[..., 1:-1], counts[..., -1]
        rest = {"other": above} if name in categories else {"below": below, "above": above}
        return {"counts": inside, **rest}

    sums = Sums(chosen, protection, terms, math.sqrt(chosen.width), categories=categories)
    return sums.statistic("histogram", lambda all_: {n: labelled(n, c) for n, c in all_.items()})


def binned(column: jax.Array, edges: Array) -> jax.Array:
    """For each element of a row, how often it is below the edges, in each bin, and above them."""
    shape, slots = column.shape[1:], len(edges) + 1
    x = column.reshape(column.shape[0], math.prod(shape)).astype(jnp.float64)
    # A binary search written out, since short batches cannot be masked through a loop.
    depth = len(edges).bit_length()
    padded = jnp.asarray(np.pad(edges, (1, 2**depth - slots), constant_values=np.nan))
    slot = jnp.zeros(x.shape, jnp.int32)
    for level in reversed(range(depth)):
        slot = jnp.where(padded[slot + 2**level] <= x, slot + 2**level, slot)
    slot = jnp.where(x == edges[-1], slots - 2, slot)
    return tallied(slot, ~jnp.isnan(x), slots).reshape(*shape, slots)


def tallied(slot: jax.Array, counted: jax.Array, slots: int) -> jax.Array:
    """For each column of `slot[rows, width]`, how many of the `counted` rows name each slot."""
    width = slot.shape[1]
    counts = jnp.zeros(width * slots, jnp.int64)
    counts = counts.at[slot + slots * np.arange(width)].add(counted.astype(jnp.int64))
    return counts.reshape(width, slots)


def _edges(name: str, given: Any) -> Array:
    edges = numbers_of(f"The edges of {name!r}", given)
    if edges.ndim != 1 or len(edges) < 2 or not np.all(edges[:-1] < edges[1:]):
        raise FedweaveValueError(
            f"The edges of {name!r}: expected two or more increasing numbers, found {given!r}. "
            "For bins of one width, give np.linspace(low, high, bins + 1)."
        )
    return edges


def _categories(name: str, given: Any) -> Sequence[str]:
    found = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    valid = all(isinstance(category, str) and category for category in found)
    if not (found and valid) or len(set(found)) < len(found):
        raise FedweaveValueError(
            f"The categories of {name!r}: expected a list of distinct strings, none of them empty, "
            f"found {given!r}."
        )
    return [str(category) for category in found]
