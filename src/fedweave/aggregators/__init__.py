"""Ways to combine the clients' values. They nest, and users may write their own."""

from fedweave.aggregators.base import Aggregator, is_private, is_secure, side_sum
from fedweave.aggregators.finite import finite
from fedweave.aggregators.mean import mean

__all__ = ["Aggregator", "finite", "is_private", "is_secure", "mean", "side_sum"]
