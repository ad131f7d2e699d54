"""A table's usual descriptive statistics, in one round and for one privacy budget."""

from typing import Any

import fedweave as fw
from fedweave.analytics.columns import NUMBERS, STRINGS, Columns, Names
from fedweave.analytics.estimator import Estimator, Moments
from fedweave.analytics.extremes import pooled_extremes
from fedweave.analytics.protection import Protection, resolved
from fedweave.analytics.statistic import Statistic


def summary(
    batch_type: Any, columns: Names = None, *, ddof: int = 0, protection: Protection | None = None
) -> Statistic:
    """Builds each column's descriptive statistics, in one round and for one privacy budget.

    Each entry has the meaning and the error of the statistic of its name.

    Args:
        batch_type: The type of one batch, usually `data.batch_type`.
        columns: A column's name, or a list of names. By default, every numeric or text column.
        ddof: The variance of `n` values is divided by `n - ddof`, as in NumPy.
        protection: `secure(...)` or `dp(...)`, with a range for each numeric column. By default,
            none.

    Returns:
        A statistic that gives `{column: {"count": ..., "missing": ..., "mean": ..., "variance":
            ...}}`, with `"min"` and `"max"` too if it is unprotected. Text has only the two counts.

    Examples:
        >>> columns = {"age": [20.0, np.nan, 70.0], "city": ["Oslo", "Lima", ""]}
        >>> data = fw.data.ClientData.from_arrays(columns, clients=["a", "a", "b"])
        >>> table = fw.analytics.summary(data.batch_type)(data.batches(100))
        >>> print(table["age"]["mean"], table["age"]["max"], table["city"]["missing"])
        45.0 70.0 1
    """
    protection = resolved(protection)
    chosen = Columns(batch_type, columns, (NUMBERS, STRINGS), protection.ids)
    numeric = [name for name in chosen.types if name not in chosen.text]
    estimator = Estimator(chosen, protection, "variance", ddof)

    def report(moments: Moments) -> dict[str, dict[str, Any]]:
        count, missing, mean, variance = map(chosen.split, moments)
        table = {name: {"count": count[name], "missing": missing[name]} for name in chosen.types}
        for name in numeric:
            table[name] |= {"mean": mean[name], "variance": variance[name]}
        return table

    if not (protection.plain and numeric):
        return estimator.statistic("summary", report)

    def with_extremes(moments: Moments, ends: dict[str, Any]) -> dict[str, Any]:
        return {name: row | ends.get(name, {}) for name, row in report(moments).items()}

    def body(cohort: fw.Value) -> fw.Value:
        ends = pooled_extremes(Columns(batch_type, numeric), cohort)
        return fw.federated_map(with_extremes, (estimator.plain(cohort), ends))

    return Statistic("summary", chosen, body, protection)
