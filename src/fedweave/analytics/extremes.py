"""The minimum and the maximum of each column."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fedweave as fw
from fedweave.analytics.columns import Batch, Columns, Names
from fedweave.analytics.protection import Protection, resolved
from fedweave.analytics.statistic import Statistic
from fedweave.errors import FedweaveValueError


def extremes(
    batch_type: Any, columns: Names = None, *, protection: Protection | None = None
) -> Statistic:
    """Builds the exact minimum and maximum of each column.

    Args:
        batch_type: The type of one batch, usually `data.batch_type`.
        columns: A column's name, or a list of names. By default, every numeric column.
        protection: It must be None, since each result is one client's raw value.

    Returns:
        A statistic that gives `{column: {"min": ..., "max": ...}}`, in the column's dtype. With no
            values, both are NaN, or for integers and booleans `min > max`.

    Raises:
        FedweaveError: If a protection is given. Ask for `quantiles` then.
    """
    chosen, protection = Columns(batch_type, columns), resolved(protection)
    if not protection.plain:
        raise FedweaveValueError(
            "A minimum or a maximum is one client's raw value, so it cannot be protected, for "
            "any unit. Ask for quantiles, such as q=[0.01, 0.99]."
        )
    return Statistic("extremes", chosen, lambda cohort: pooled_extremes(chosen, cohort), protection)


def pooled_extremes(columns: Columns, cohort: fw.Value) -> fw.Value:
    limits = {name: _limits(type_.dtype) for name, type_ in columns.types.items()}

    def of_batch(batch: Batch) -> dict[str, Any]:
        return {
            name: {
                "min": jnp.where(x == x, x, most).min(axis=0, initial=most),
                "max": jnp.where(x == x, x, least).max(axis=0, initial=least),
            }
            for x, (name, (least, most)) in zip(batch, limits.items(), strict=True)
        }

    def merged(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
        picks = {"min": jnp.minimum, "max": jnp.maximum}
        return {n: {end: pick(a[n][end], b[n][end]) for end, pick in picks.items()} for n in a}

    def finished(total: dict[str, Any]) -> dict[str, Any]:
        return {name: _blank_if_empty(ends) for name, ends in total.items()}

    zero = {
        name: {"min": np.full(shape, limits[name][1]), "max": np.full(shape, limits[name][0])}
        for name, shape in columns.shapes.items()
    }
    partial = columns.fold(cohort, of_batch, zero, merged)
    return fw.federated_aggregate(partial, zero, merged, merged, finished)


def _limits(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.array([False, True] if dtype.kind == "b" else [-np.inf, np.inf], dtype)


def _blank_if_empty(ends: dict[str, jax.Array]) -> dict[str, jax.Array]:
    if not jnp.issubdtype(ends["min"].dtype, jnp.floating):
        return ends
    return {end: jnp.where(ends["min"] > ends["max"], jnp.nan, x) for end, x in ends.items()}
