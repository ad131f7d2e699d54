"""Leaves out the clients whose values hold a NaN or an infinity."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import Aggregated, Aggregator, counted
from fedweave.aggregators.mean import or_mean
from fedweave.privacy.composition import require_accounted


def finite(inner: Aggregator | None = None) -> Aggregator:
    """A value or weight that is not finite becomes zero with weight zero, at the client.

    The metric `num_non_finite` counts those clients. Under DP it is withheld.
    """
    return inner if isinstance(inner, Finite) else Finite(or_mean(inner))


@dataclass(frozen=True)
class Finite:
    inner: Any

    def initialize(self, value_type: fw.Type) -> fw.Value:
        require_accounted(self.inner, value_type)  # every learning algorithm passes through here
        return self.inner.initialize(value_type)

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        value, weight, left_out = fw.federated_map(_keep_finite, (value, weight))
        state, result, metrics = self.inner.aggregate(state, value, weight)
        return state, result, counted(self.inner, "num_non_finite", left_out, metrics)

    def bounded_sum(self, value: fw.Value) -> fw.Value:
        return self.inner.bounded_sum(value)  # what DP has clipped is finite already


@fw.jax_computation
def _keep_finite(value: Any, weight: jax.Array) -> Any:
    good = vectors.is_finite(value) & jnp.isfinite(weight)
    return vectors.kept_if(good, value), vectors.kept_if(good, weight), (~good).astype(jnp.int32)
