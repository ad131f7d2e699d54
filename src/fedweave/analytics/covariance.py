"""The covariance matrix of several columns."""

from typing import Any

from fedweave.analytics.columns import Columns, Names
from fedweave.analytics.moments import Estimator
from fedweave.analytics.protection import Protection, resolved
from fedweave.analytics.statistic import Statistic


def covariance(
    batch_type: Any, columns: Names = None, *, ddof: int = 0, protection: Protection | None = None
) -> Statistic:
    """The covariance matrix of `columns`, in their order, over the `n` rows that have them all.

    It is divided by `n - ddof`, or else NaN. A column of vectors counts as one for each element.
    An entry's error is that of `variance`, with the product of the two columns' `r` for `r**2`.
    Under DP the matrix is symmetric, but need not be positive semidefinite.
    """
    return Estimator(Columns(batch_type, columns), "covariance", ddof).statistic(
        "covariance", resolved(protection), lambda moments: moments.spread
    )
