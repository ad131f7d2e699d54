"""The mean, the variance and the covariance."""

from typing import Any

from fedweave.analytics.columns import Columns, Names
from fedweave.analytics.estimator import Estimator
from fedweave.analytics.protection import Protection, resolved
from fedweave.analytics.statistic import Statistic


def mean(
    batch_type: Any, columns: Names = None, *, protection: Protection | None = None
) -> Statistic:
    """Builds the mean of each column, over the values that are not missing.

    With `r` half the width of the column's range, the secure mean is within `r / 2**32`. The DP
    mean of `n` values is never NaN. Its error has a standard deviation of at most
    `1.5 * r * noise_stddev / n`, where `n` is well above the noise.

    Args:
        batch_type: The type of one batch, usually `data.batch_type`.
        columns: A column's name, or a list of names. By default, every numeric column.
        protection: `secure(...)` or `dp(...)`, with a range for each column. By default, none.

    Returns:
        A statistic that gives `{column: mean}`. With no values, a mean is NaN.

    Examples:
        >>> ages = {"age": [20.0, 30.0, np.nan, 70.0]}
        >>> data = fw.data.ClientData.from_arrays(ages, clients=["a", "a", "b", "b"])
        >>> mean_age = fw.analytics.mean(data.batch_type, "age")
        >>> print(mean_age(data.batches(100))["age"])
        40.0
    """
    protection = resolved(protection)
    chosen = Columns(batch_type, columns, ids=protection.ids)
    estimator = Estimator(chosen, protection, spread=None, ddof=0)
    return estimator.statistic("mean", lambda moments: chosen.split(moments.mean))


def variance(
    batch_type: Any, columns: Names = None, *, ddof: int = 0, protection: Protection | None = None
) -> Statistic:
    """Builds the variance of each column, over the `n` values that are not missing.

    With `r` half the width of the column's range, the secure variance is within `3 * r**2 / 2**32`.
    The DP one is never NaN. Its error has a standard deviation of at most
    `2.5 * r**2 * noise_stddev / n`, where `n` is well above the noise. Both errors grow with
    `n / (n - ddof)`.

    Args:
        batch_type: The type of one batch, usually `data.batch_type`.
        columns: A column's name, or a list of names. By default, every numeric column.
        ddof: The divisor is `n - ddof`, as in NumPy.
        protection: `secure(...)` or `dp(...)`, with a range for each column. By default, none.

    Returns:
        A statistic that gives `{column: variance}`. With at most `ddof` values, a variance is NaN.
    """
    protection = resolved(protection)
    chosen = Columns(batch_type, columns, ids=protection.ids)
    estimator = Estimator(chosen, protection, "variance", ddof)
    return estimator.statistic("variance", lambda moments: chosen.split(moments.spread))


def covariance(
    batch_type: Any, columns: Names = None, *, ddof: int = 0, protection: Protection | None = None
) -> Statistic:
    """Builds the covariance matrix of columns, over the `n` rows in which none of them is missing.

    An entry's error is that of `variance`, with the product of the two columns' `r` for `r**2`.
    Under DP the matrix is symmetric, but need not be positive semidefinite.

    Args:
        batch_type: The type of one batch, usually `data.batch_type`.
        columns: A column's name, or a list of names. By default, every numeric column.
        ddof: The divisor is `n - ddof`, as in NumPy.
        protection: `secure(...)` or `dp(...)`, with a range for each column. By default, none.

    Returns:
        A statistic that gives one matrix, in the order of `columns`. A column of vectors counts as
            one for each element. With at most `ddof` rows and no DP, the entries are NaN.
    """
    protection = resolved(protection)
    chosen = Columns(batch_type, columns, ids=protection.ids)
    estimator = Estimator(chosen, protection, "covariance", ddof)
    return estimator.statistic("covariance", lambda moments: moments.spread)
