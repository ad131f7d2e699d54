"""Clipping to an L2 norm that is fixed or adaptive."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators import base
from fedweave.aggregators.base import Aggregated, Aggregator, WrappingAggregator, counted, joined
from fedweave.aggregators.encodings import Clip, Encoded, Encoder, encoded
from fedweave.aggregators.mean import or_mean
from fedweave.aggregators.quantile import Quantile, adaptable, require_norm
from fedweave.kernels.jax import norms


def clipped(norm: float, inner: Aggregator | None = None) -> WrappingAggregator:
    """Clips each client's value to an L2 norm, which bounds the influence of any one value.

    A client passes `x * min(1, norm / |x|)` to `inner`, or zero if `x` is not finite. Its weight is
    unchanged. Clipping alone gives no privacy guarantee: see `dp`.

    Args:
        norm: The largest L2 norm, over all of a value's arrays together.
        inner: Aggregates the clipped values. By default, `mean()`.

    Returns:
        An aggregator whose metric `num_clipped` counts the values that it changed. Under DP, that
            metric is withheld.

    References:
        McMahan et al., "Learning Differentially Private Recurrent Language Models", 2018.

    Examples:
        >>> aggregator = fw.aggregators.clipped(5.0)
        >>> @fw.federated_computation("{float32[2]}@CLIENTS", "{float32}@CLIENTS")
        ... def average(values, weights):
        ...     state = aggregator.initialize(values.type_signature.member)
        ...     return aggregator.aggregate(state, values, weights)[1:]
        >>> result, metrics = average([[1, 0], [30, 40]], [1, 1])  # [30, 40] becomes [3, 4]
        >>> print(result.round(3), metrics["num_clipped"])
        [2. 2.] 1
    """
    return Clipped(require_norm("norm", norm), or_mean(inner))


def adaptive_clipped(
    norm: float = 1.0,
    inner: Aggregator | None = None,
    *,
    target_quantile: float = 0.8,
    clip_learning_rate: float = 0.2,
) -> WrappingAggregator:
    """Clips to an L2 norm `C` that tracks a quantile of the clients' norms.

    With `f` the fraction of the clients of positive weight whose norm is at most `C`, a round ends
    with

        C = C * exp(-clip_learning_rate * (f - target_quantile))

    `f` has no noise, so this cannot be composed with DP. Use `dp_adaptive` for that.

    Args:
        norm: The initial `C`.
        inner: Aggregates the clipped values. By default, `mean()`.
        target_quantile: The fraction of the clients that should be left unclipped.
        clip_learning_rate: How fast `C` adapts.

    Returns:
        An aggregator with the metrics `num_clipped` and `next_clip`, the next round's `C`.

    Raises:
        FedweaveError: If `inner` has DP.

    References:
        Andrew et al., "Differentially Private Learning with Adaptive Clipping", 2021.
    """
    quantile = Quantile(target_quantile, clip_learning_rate)
    inner = adaptable("adaptive_clipped", inner)
    return AdaptiveClipped(require_norm("norm", norm), quantile, inner)


@fw.jax_computation
def clip(value: Any, norm: jax.Array) -> Any:
    value, within = norms.clip(value, norm)
    return value, (~within).astype(jnp.int32)


@dataclass(frozen=True)
class NormLimit(base.StatelessWrapper, base.BoundedAggregator, Encoder):
    """Each client applies `limit(value, norm)`, which gives its new value and 1 if that changed."""

    norm: float
    inner: Aggregator
    limit: ClassVar[Callable[..., Any]]
    metric: ClassVar[str]

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        value, over = self._limited(value)
        state, result, metrics = self.inner.aggregate(state, value, weight)
        return state, result, counted(self.inner, self.metric, over, metrics)

    def bounded_sum(self, value: fw.Value) -> fw.Value:
        return base.require_bounded(self.inner).bounded_sum(self._limited(value)[0])

    def encoded(self, value: fw.Value, clip: Clip) -> Encoded | None:
        return encoded(self.inner, self._limited(clip(value))[0])

    def _limited(self, value: fw.Value) -> fw.Value:
        return fw.federated_map(self.limit, (value, fw.federated_value(self.norm, fw.CLIENTS)))


class Clipped(NormLimit):
    limit, metric = staticmethod(clip), "num_clipped"


@dataclass(frozen=True)
class AdaptiveClipped(WrappingAggregator):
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
