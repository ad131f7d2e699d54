"""The mean of each column."""

from typing import Any

from fedweave.analytics.columns import Columns, Names
from fedweave.analytics.moments import Estimator
from fedweave.analytics.protection import Protection, resolved
from fedweave.analytics.statistic import Statistic


def mean(
    batch_type: Any, columns: Names = None, *, protection: Protection | None = None
) -> Statistic:
    """`{column: mean}` of the values that are present, or NaN if there are none.

    With `r` half the width of the column's range, the secure mean is within `r / 2**32`. The DP
    mean of `n` values is never NaN, and its error has a standard deviation of at most
    `1.5 * r * noise_stddev / n`, where `n` is well above the noise.
    """
    chosen = Columns(batch_type, columns)
    return Estimator(chosen, None).statistic(
        "mean", resolved(protection), lambda moments: chosen.split(moments.mean)
    )
