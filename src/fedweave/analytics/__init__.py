"""Statistics of the clients' pooled rows: in plain, by secure sums, or with DP."""

from fedweave.analytics.columns import CODES, codes
from fedweave.analytics.count import count, missing
from fedweave.analytics.covariance import covariance
from fedweave.analytics.extremes import extremes
from fedweave.analytics.heavy_hitters import ENCODE, REPORT, encode, heavy_hitters, report
from fedweave.analytics.histogram import histogram
from fedweave.analytics.mean import mean
from fedweave.analytics.protection import Protection, dp, secure
from fedweave.analytics.quantiles import quantiles
from fedweave.analytics.statistic import Statistic
from fedweave.analytics.summary import summary
from fedweave.analytics.variance import variance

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
