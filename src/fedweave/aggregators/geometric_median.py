"""The geometric median, by the smoothed Weiszfeld algorithm."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators import base, vectors
from fedweave.aggregators.base import Aggregated, Aggregator, WrappingAggregator
from fedweave.aggregators.mean import or_mean
from fedweave.errors import FedweaveValueError, require_count, require_number
from fedweave.kernels.jax import norms
from fedweave.privacy.composition import is_private


def geometric_median(
    iterations: int = 4, inner: Aggregator | None = None, *, smoothing: float = 1e-3
) -> WrappingAggregator:
    """A robust mean: the point with the least weighted sum of distances to the clients' values.

    It is approximated by the smoothed Weiszfeld algorithm. From `z = 0`, each iteration sets `z` to
    `inner`'s mean of the values, with the weights

        weight * smoothing / max(smoothing, |x - z|)

    So it needs only sums, which may be secure. Each iteration is a round trip to the clients, so
    with more than one it has no MapReduce form.

    Args:
        iterations: The number of Weiszfeld iterations in each round.
        inner: Computes each weighted mean. By default, `mean()`.
        smoothing: Smaller distances count as this one, which avoids a division by zero.

    Returns:
        An aggregator with the state and the metrics of `inner`.

    Raises:
        FedweaveError: If `inner` has DP.

    References:
        Pillutla et al., "Robust Aggregation for Federated Learning", 2022.
    """
    if is_private(inner):
        raise FedweaveValueError(
            "geometric_median reweights the clients and sums many times, but DP accounts for "
            "one unweighted sum in a round. Use dp alone: its clipping bounds a hostile client."
        )
    iterations = require_count("iterations", iterations, 1)
    return GeometricMedian(iterations, require_number("smoothing", smoothing), or_mean(inner))


@dataclass(frozen=True)
class GeometricMedian(base.StatelessWrapper):
    iterations: int
    smoothing: float
    inner: Aggregator

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        @fw.jax_computation
        def reweigh(value: Any, weight: jax.Array, centre: Any) -> jax.Array:
            with jax.enable_x64(True):
                offset = vectors.ravel(value).astype(jnp.float64)
                if jax.tree.leaves(centre):
                    offset -= vectors.ravel(centre)
                nearness = self.smoothing / jnp.maximum(self.smoothing, norms.l2_norm(offset))
                return (weight * nearness).astype(jnp.float32)

        centre = fw.federated_value((), fw.CLIENTS)
        for _ in range(self.iterations):
            nearness = fw.federated_map(reweigh, (value, weight, centre))
            state, result, metrics = self.inner.aggregate(state, value, nearness)
            centre = fw.federated_broadcast(result)
        return state, result, metrics
