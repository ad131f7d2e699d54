"""Ways to combine the clients' values. They nest, and users may write their own."""

from fedweave.aggregators.base import Aggregator
from fedweave.aggregators.mean import mean

__all__ = ["Aggregator", "mean"]
