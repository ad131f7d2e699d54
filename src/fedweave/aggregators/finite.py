"""Leaves out the clients whose values hold a NaN or an infinity."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators import base, vectors
from fedweave.aggregators.base import Aggregated, Aggregator, WrappingAggregator, counted
from fedweave.aggregators.encodings import Clip, Encoded, Encoder, encoded
from fedweave.aggregators.mean import or_mean
from fedweave.kernels.jax import norms


def finite(inner: Aggregator | None = None) -> WrappingAggregator:
    """Leaves out each client whose value or weight holds a NaN or an infinity.

    At the client, such a value becomes zero with weight zero. The learning algorithms put this
    around their aggregator themselves.

    Args:
        inner: Aggregates the other values. By default, `mean()`.

    Returns:
        An aggregator whose metric `num_non_finite` counts the clients left out. Under DP, that
            metric is withheld.
    """
    return inner if isinstance(inner, Finite) else Finite(or_mean(inner))


@dataclass(frozen=True)
class Finite(base.StatelessWrapper, base.BoundedAggregator, Encoder):
    inner: Aggregator

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        value, weight, left_out = fw.federated_map(_keep_finite, (value, weight))
        state, result, metrics = self.inner.aggregate(state, value, weight)
        return state, result, counted(self.inner, "num_non_finite", left_out, metrics)

    def bounded_sum(self, value: fw.Value) -> fw.Value:
        # What DP has clipped is finite already.
        return base.require_bounded(self.inner).bounded_sum(value)

    def encoded(self, value: fw.Value, clip: Clip) -> Encoded | None:
        return encoded(self.inner, value, clip)


@fw.jax_computation
def _keep_finite(value: Any, weight: jax.Array) -> Any:
    good = vectors.is_finite(value) & jnp.isfinite(weight)
    return norms.kept_if(good, value), norms.kept_if(good, weight), (~good).astype(jnp.int32)
