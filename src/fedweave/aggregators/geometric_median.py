"""The geometric median, by the smoothed Weiszfeld algorithm (Pillutla et al., 2022)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import Aggregated, Aggregator, is_private
from fedweave.aggregators.mean import or_mean
from fedweave.errors import FedweaveValueError, require_count, require_number


def geometric_median(
    iterations: int = 4, inner: Aggregator | None = None, *, smoothing: float = 1e-3
) -> Aggregator:
    """A mean that resists outliers: the point of least total distance to the clients' values.

    Distances are weighted, and the point is approached by Weiszfeld's method.
    From `z = 0`, each iteration takes `inner`'s mean with the weights
    `weight * smoothing / max(smoothing, |x - z|)`, so it needs only sums, which may be secure.
    With more than one iteration it has no MapReduce form, as each is a phase of its own.
    """
    if is_private(inner):
        raise FedweaveValueError(
            "geometric_median weighs the clients and aggregates many times, and DP accounts for "
            "one unweighted sum in a round. Use dp alone: its clipping bounds a hostile client."
        )
    iterations = require_count("iterations", iterations, 1)
    return GeometricMedian(iterations, require_number("smoothing", smoothing), or_mean(inner))


@dataclass(frozen=True)
class GeometricMedian:
    iterations: int
    smoothing: float
    inner: Aggregator

    def initialize(self, value_type: fw.Type) -> fw.Value:
        return self.inner.initialize(value_type)

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        @fw.jax_computation
        def reweigh(value: Any, weight: jax.Array, centre: Any) -> jax.Array:
            with jax.enable_x64(True):
                offset = vectors.ravel(value).astype(jnp.float64)
                if jax.tree.leaves(centre):
                    offset -= vectors.ravel(centre)
                nearness = self.smoothing / jnp.maximum(self.smoothing, vectors.length(offset))
                return (weight * nearness).astype(jnp.float32)

        centre = fw.federated_value((), fw.CLIENTS)
        for _ in range(self.iterations):
            nearness = fw.federated_map(reweigh, (value, weight, centre))
            state, result, metrics = self.inner.aggregate(state, value, nearness)
            centre = fw.federated_broadcast(result)
        return state, result, metrics
