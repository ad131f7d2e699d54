"""The weighted mean."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import Aggregated, Aggregator, Stateless, require_aggregator
from fedweave.aggregators.encodings import Clip, Encoded, Encoder


def mean() -> Aggregator:
    """The weighted mean, `sum(weight * x) / sum(weight)`.

    It is the default of every learning algorithm, and the default `inner` of every wrapper. Unlike
    `federated_mean`, it gives zero if the total weight is zero.

    Returns:
        An aggregator with no state and no metrics.

    Examples:
        >>> aggregator = fw.aggregators.mean()
        >>> @fw.federated_computation("{float32}@CLIENTS", "{float32}@CLIENTS")
        ... def average(values, weights):
        ...     state = aggregator.initialize(values.type_signature.member)
        ...     state, result, metrics = aggregator.aggregate(state, values, weights)
        ...     return result
        >>> print(average([1.0, 5.0], [3.0, 1.0]))
        2.0
    """
    return Mean()


def or_mean(given: Aggregator | None, name: str = "inner") -> Aggregator:
    return Mean() if given is None else require_aggregator(name, given)


@dataclass(frozen=True)
class Mean(Stateless, Encoder):
    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        totals = fw.federated_sum(fw.federated_map(_weigh, (value, weight)))
        return state, fw.federated_map(vectors.divide, totals), {}

    def bounded_sum(self, value: fw.Value) -> fw.Value:
        return vectors.decoded_sum(value)

    def encoded(self, value: fw.Value, clip: Clip) -> Encoded:
        return Encoded(value)


@fw.jax_computation
def _weigh(value: Any, weight: jax.Array) -> Any:
    # Floats of 16 bits widen here, so that they cannot overflow.
    weight = weight.astype(jnp.float32)
    return jax.tree.map(lambda x: x * weight, value), weight
