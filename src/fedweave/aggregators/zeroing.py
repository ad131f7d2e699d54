"""Zeroing of values that are far too long, as corrupt data makes them (Charles et al., 2021)."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import Aggregated, Aggregator, counted, joined
from fedweave.aggregators.mean import or_mean
from fedweave.aggregators.quantile import Quantile, adaptable, require_norm
from fedweave.errors import require_number


def zeroed(norm: float, inner: Aggregator | None = None) -> Aggregator:
    """A value that is longer than `norm`, or not finite, becomes zero and keeps its weight.

    The metric `num_zeroed` counts them. Under DP it is withheld.
    """
    return Zeroed(require_norm("norm", norm), or_mean(inner))


def adaptive_zeroed(
    norm: float = 10.0,
    inner: Aggregator | None = None,
    *,
    target_quantile: float = 0.98,
    clip_learning_rate: float = math.log(10),
    multiplier: float = 2.0,
    increment: float = 1.0,
) -> Aggregator:
    """Zeroes above `multiplier * q + increment`, where `q` starts at `norm` and follows a quantile.

    The metrics are `num_zeroed` and `next_zeroing_norm`.
    """
    return AdaptiveZeroed(
        require_norm("norm", norm),
        Quantile(target_quantile, clip_learning_rate),
        require_number("multiplier", multiplier),
        require_number("increment", increment, "[0, inf)"),
        adaptable("adaptive_zeroed", inner),
    )


@dataclass(frozen=True)
class Zeroed:
    norm: float
    inner: Any

    def initialize(self, value_type: fw.Type) -> fw.Value:
        return self.inner.initialize(value_type)

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        value, over = self._zero(value)
        state, result, metrics = self.inner.aggregate(state, value, weight)
        return state, result, counted(self.inner, "num_zeroed", over, metrics)

    def bounded_sum(self, value: fw.Value) -> fw.Value:
        return self.inner.bounded_sum(self._zero(value)[0])

    def _zero(self, value: fw.Value) -> fw.Value:
        return fw.federated_map(_zero, (value, fw.federated_value(self.norm, fw.CLIENTS)))


@dataclass(frozen=True)
class AdaptiveZeroed:
    norm: float
    quantile: Quantile
    multiplier: float
    increment: float
    inner: Aggregator

    def initialize(self, value_type: fw.Type) -> fw.Value:
        norm = fw.federated_value(self.norm, fw.SERVER)
        return fw.federated_zip({"estimate": norm, "inner": self.inner.initialize(value_type)})

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        def threshold(estimate: jax.Array) -> jax.Array:
            return self.multiplier * estimate + self.increment

        def zero(value: Any, estimate: jax.Array) -> Any:
            return *_zero(value, threshold(estimate)), _within(value, estimate)

        value, over, within = fw.federated_map(
            zero, (value, fw.federated_broadcast(state.estimate))
        )
        memory, result, metrics = self.inner.aggregate(state.inner, value, weight)
        estimate = self.quantile.follow(self.inner, state.estimate, within, weight)
        metrics = joined({"next_zeroing_norm": fw.federated_map(threshold, estimate)}, metrics)
        state = fw.federated_zip({"estimate": estimate, "inner": memory})
        return state, result, counted(self.inner, "num_zeroed", over, metrics)


def _zero(value: Any, norm: jax.Array) -> tuple[Any, jax.Array]:
    keep = _within(value, norm)
    return vectors.kept_if(keep, value), (~keep).astype(jnp.int32)


def _within(value: Any, norm: jax.Array) -> jax.Array:
    with jax.enable_x64(True):
        return vectors.length(value) <= norm
