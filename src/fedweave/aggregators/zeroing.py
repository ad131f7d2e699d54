"""Zeroing of values whose norm is far too large, as corrupt data can make it."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators.base import Aggregated, Aggregator, WrappingAggregator, counted, joined
from fedweave.aggregators.clipping import NormLimit
from fedweave.aggregators.mean import or_mean
from fedweave.aggregators.quantile import Quantile, adaptable, require_norm
from fedweave.errors import require_number
from fedweave.kernels.jax import norms


def zeroed(norm: float, inner: Aggregator | None = None) -> WrappingAggregator:
    """Replaces outliers by zero: values that have an L2 norm above `norm`, or are not finite.

    A zeroed value keeps its weight, so it shrinks the mean.

    Args:
        norm: The largest L2 norm that is kept.
        inner: Aggregates the values afterwards. By default, `mean()`.

    Returns:
        An aggregator whose metric `num_zeroed` counts those values. Under DP, that metric is
            withheld.

    References:
        Charles et al., "On Large-Cohort Training for Federated Learning", 2021.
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
) -> WrappingAggregator:
    """Replaces outliers by zero, with a threshold that tracks a quantile of the clients' norms.

    The threshold is `multiplier * q + increment`. The estimate `q` of the quantile is updated as
    `adaptive_clipped` updates its norm.

    Args:
        norm: The initial `q`.
        inner: Aggregates the values afterwards. By default, `mean()`.
        target_quantile: The quantile of the norms that `q` estimates.
        clip_learning_rate: How fast `q` adapts.
        multiplier: Scales `q` in the threshold.
        increment: Is added to the threshold.

    Returns:
        An aggregator with the metrics `num_zeroed` and `next_zeroing_norm`, the next round's
            threshold.

    Raises:
        FedweaveError: If `inner` has DP.

    References:
        Charles et al., "On Large-Cohort Training for Federated Learning", 2021.
    """
    return AdaptiveZeroed(
        require_norm("norm", norm),
        Quantile(target_quantile, clip_learning_rate),
        require_number("multiplier", multiplier),
        require_number("increment", increment, "[0, inf)"),
        adaptable("adaptive_zeroed", inner),
    )


def _zero(value: Any, norm: jax.Array) -> tuple[Any, jax.Array]:
    keep = _within(value, norm)
    return norms.kept_if(keep, value), (~keep).astype(jnp.int32)


class Zeroed(NormLimit):
    limit, metric = staticmethod(_zero), "num_zeroed"


@dataclass(frozen=True)
class AdaptiveZeroed(WrappingAggregator):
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

        at_clients = fw.federated_broadcast(state.estimate)
        value, over, within = fw.federated_map(zero, (value, at_clients))
        memory, result, metrics = self.inner.aggregate(state.inner, value, weight)
        estimate = self.quantile.follow(self.inner, state.estimate, within, weight)
        metrics = joined({"next_zeroing_norm": fw.federated_map(threshold, estimate)}, metrics)
        state = fw.federated_zip({"estimate": estimate, "inner": memory})
        return state, result, counted(self.inner, "num_zeroed", over, metrics)


def _within(value: Any, norm: jax.Array) -> jax.Array:
    with jax.enable_x64(True):
        return norms.l2_norm(value) <= norm
