"""The variance of each column."""

from typing import Any

from fedweave.analytics.columns import Columns, Names
from fedweave.analytics.moments import Estimator
from fedweave.analytics.protection import Protection, resolved
from fedweave.analytics.statistic import Statistic


def variance(
    batch_type: Any, columns: Names = None, *, ddof: int = 0, protection: Protection | None = None
) -> Statistic:
    """`{column: variance}` of the `n` values that are present, divided by `n - ddof`, or else NaN.

    With `r` half the width of the column's range, the secure variance is within `3 * r**2 / 2**32`.
    The DP one is never NaN, and its error has a standard deviation of at most
    `2.5 * r**2 * noise_stddev / n`, where `n` is well above the noise. Both errors grow with
    `n / (n - ddof)`.
    """
    chosen = Columns(batch_type, columns)
    return Estimator(chosen, "variance", ddof).statistic(
        "variance", resolved(protection), lambda moments: chosen.split(moments.spread)
    )
