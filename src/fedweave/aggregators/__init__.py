"""Ways to combine the clients' values. They compose, and users may write their own.

The outer aggregator acts on a client's value first, so `clipped(1.0, secure(8.0))` clips each
value and then sums the values securely. `|x|` is the L2 norm over all of a value's arrays.
"""

from fedweave.aggregators.base import Aggregator, BoundedAggregator, WrappingAggregator, side_sum
from fedweave.aggregators.clipping import adaptive_clipped, clipped
from fedweave.aggregators.dp import dp
from fedweave.aggregators.dp_adaptive import dp_adaptive
from fedweave.aggregators.dp_ftrl import dp_ftrl
from fedweave.aggregators.finite import finite
from fedweave.aggregators.geometric_median import geometric_median
from fedweave.aggregators.mean import mean
from fedweave.aggregators.quantisation import quantised
from fedweave.aggregators.secure import secure
from fedweave.aggregators.top_k import top_k
from fedweave.aggregators.trimming import median, trimmed_mean
from fedweave.aggregators.zeroing import adaptive_zeroed, zeroed
from fedweave.privacy.composition import is_private, is_secure

__all__ = [
    "Aggregator",
    "BoundedAggregator",
    "WrappingAggregator",
    "adaptive_clipped",
    "adaptive_zeroed",
    "clipped",
    "dp",
    "dp_adaptive",
    "dp_ftrl",
    "finite",
    "geometric_median",
    "is_private",
    "is_secure",
    "mean",
    "median",
    "quantised",
    "secure",
    "side_sum",
    "top_k",
    "trimmed_mean",
    "zeroed",
]
