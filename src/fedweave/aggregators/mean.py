"""The weighted mean."""

from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators.base import Aggregator, require_aggregator


def mean() -> Aggregator:
    """The weighted mean. Unlike `federated_mean`, it gives zero if there is no weight at all."""
    return _Mean()


def or_mean(inner: Aggregator | None) -> Aggregator:
    return _Mean() if inner is None else require_aggregator("inner", inner)


class _Mean:
    def initialize(self, value_type: fw.Type) -> fw.Value:
        return fw.federated_value((), fw.SERVER)

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> tuple[Any, Any, Any]:
        totals = fw.federated_sum(fw.federated_map(_weigh, (value, weight)))
        return state, fw.federated_map(_divide, totals), {}


@fw.jax_computation
def _weigh(value: Any, weight: jax.Array) -> Any:
    # Floats of 16 bits widen here, so that they cannot overflow.
    weight = weight.astype(jnp.float32)
    return jax.tree.map(lambda x: x * weight, value), weight


@fw.jax_computation
def _divide(total: Any, weight: jax.Array) -> Any:
    return jax.tree.map(lambda x: x / jnp.where(weight == 0, 1, weight), total)
