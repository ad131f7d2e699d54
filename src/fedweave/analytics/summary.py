"""What one first asks of a table, in one round and for one privacy budget."""

from typing import Any

import fedweave as fw
from fedweave.analytics.columns import NUMBERS, STRINGS, Columns, Names
from fedweave.analytics.extremes import pooled_extremes
from fedweave.analytics.moments import Estimator, Moments
from fedweave.analytics.protection import Protection, resolved
from fedweave.analytics.statistic import Statistic


def summary(
    batch_type: Any, columns: Names = None, *, ddof: int = 0, protection: Protection | None = None
) -> Statistic:
    """`{column: {"count": ..., "missing": ..., "mean": ..., "variance": ...}}`.

    In plain it has "min" and "max" too, and a column of text has only the two counts. Each entry
    has the meaning and the error of the statistic of its name.
    """
    chosen, protection = Columns(batch_type, columns, (NUMBERS, STRINGS)), resolved(protection)
    numeric = [name for name in chosen.types if name not in chosen.text]
    estimator = Estimator(chosen, "variance", ddof)

    def report(moments: Moments) -> dict[str, dict[str, Any]]:
        count, missing, mean, variance = map(chosen.split, moments)
        table = {name: {"count": count[name], "missing": missing[name]} for name in chosen.types}
        for name in numeric:
            table[name] |= {"mean": mean[name], "variance": variance[name]}
        return table

    if not (protection.plain and numeric):
        return estimator.statistic("summary", protection, report)

    def with_extremes(moments: Moments, ends: dict[str, Any]) -> dict[str, Any]:
        return {name: row | ends.get(name, {}) for name, row in report(moments).items()}

    def body(cohort: fw.Value) -> fw.Value:
        ends = pooled_extremes(Columns(batch_type, numeric), cohort)
        return fw.federated_map(with_extremes, (estimator.plain(cohort), ends))

    return Statistic("summary", chosen, body, protection)
