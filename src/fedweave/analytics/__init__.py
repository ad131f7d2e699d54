"""Statistics of the clients' pooled rows: unprotected, by secure aggregation, or with DP.

Each function builds a `Statistic`, which is then called on a cohort. NaN is a missing value, and so
is the empty string. A column of vectors gets a result for each element.
"""

from fedweave.analytics.columns import CODES, codes
from fedweave.analytics.count import count, missing
from fedweave.analytics.extremes import extremes
from fedweave.analytics.heavy_hitters import ENCODE, REPORT, encode, heavy_hitters, report
from fedweave.analytics.histogram import histogram
from fedweave.analytics.moments import covariance, mean, variance
from fedweave.analytics.protection import Protection, dp, secure
from fedweave.analytics.quantiles import quantiles
from fedweave.analytics.statistic import Statistic
from fedweave.analytics.summary import summary

__all__ = [
    "HOST_KERNELS",
    "Protection",
    "Statistic",
    "count",
    "covariance",
    "dp",
    "extremes",
    "heavy_hitters",
    "histogram",
    "mean",
    "missing",
    "quantiles",
    "secure",
    "summary",
    "variance",
]

HOST_KERNELS = {CODES: codes, ENCODE: encode, REPORT: report}
"""What a saved statistic of text needs: `fw.load(path, host=fw.analytics.HOST_KERNELS)`."""
