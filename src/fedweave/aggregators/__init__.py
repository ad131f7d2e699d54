"""Ways to combine the clients' values. They nest, and users may write their own."""

from fedweave.aggregators.base import Aggregator, is_private, is_secure, side_sum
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

__all__ = [
    "Aggregator",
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
