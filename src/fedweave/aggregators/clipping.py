"""Clipping to an L2 norm: fixed (McMahan et al., 2018) or adaptive (Andrew et al., 2021)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import Aggregated, Aggregator, counted, joined
from fedweave.aggregators.mean import or_mean
from fedweave.aggregators.quantile import Quantile, adaptable, require_norm


def clipped(norm: float, inner: Aggregator | None = None) -> Aggregator:
    """Each client sends `x * min(1, norm / |x|)`, or zero if `x` is not finite.

    The metric `num_clipped` counts the values that were changed. Under DP it is withheld.
    """
    return Clipped(require_norm("norm", norm), or_mean(inner))


def adaptive_clipped(
    norm: float = 1.0,
    inner: Aggregator | None = None,
    *,
    target_quantile: float = 0.8,
    clip_learning_rate: float = 0.2,
) -> Aggregator:
    """Clips to a norm that starts at `norm`, and moves towards a quantile of the clients' norms.

    The metrics are `num_clipped` and `next_clip`.
    """
    quantile = Quantile(target_quantile, clip_learning_rate)
    inner = adaptable("adaptive_clipped", inner)
    return AdaptiveClipped(require_norm("norm", norm), quantile, inner)


@dataclass(frozen=True)
class Clipped:
    norm: float
    inner: Any

    def initialize(self, value_type: fw.Type) -> fw.Value:
        return self.inner.initialize(value_type)

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        value, over = self._clip(value)
        state, result, metrics = self.inner.aggregate(state, value, weight)
        return state, result, counted(self.inner, "num_clipped", over, metrics)

    def bounded_sum(self, value: fw.Value) -> fw.Value:
        return self.inner.bounded_sum(self._clip(value)[0])

    def _clip(self, value: fw.Value) -> fw.Value:
        return fw.federated_map(clip, (value, fw.federated_value(self.norm, fw.CLIENTS)))


@dataclass(frozen=True)
class AdaptiveClipped:
    norm: float
    quantile: Quantile
    inner: Aggregator

    def initialize(self, value_type: fw.Type) -> fw.Value:
        norm = fw.federated_value(self.norm, fw.SERVER)
        return fw.federated_zip({"clip": norm, "inner": self.inner.initialize(value_type)})

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        value, over = fw.federated_map(clip, (value, fw.federated_broadcast(state.clip)))
        memory, result, metrics = self.inner.aggregate(state.inner, value, weight)
        within = fw.federated_map(lambda over: 1 - over, over)
        norm = self.quantile.follow(self.inner, state.clip, within, weight)
        metrics = counted(self.inner, "num_clipped", over, joined({"next_clip": norm}, metrics))
        return fw.federated_zip({"clip": norm, "inner": memory}), result, metrics


@fw.jax_computation
def clip(value: Any, norm: jax.Array) -> Any:
    value, within = vectors.clip(value, norm)
    return value, (~within).astype(jnp.int32)
