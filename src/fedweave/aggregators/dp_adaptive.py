"""DP with a clip that tracks a quantile, which is itself estimated privately."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import Aggregated, Aggregator, PrivateAggregator
from fedweave.aggregators.mean import or_mean
from fedweave.aggregators.private import Private, present
from fedweave.aggregators.quantile import Quantile
from fedweave.errors import FedweaveValueError, require_number
from fedweave.ir.private.mechanisms import OverClients
from fedweave.kernels.jax import norms


def dp_adaptive(
    clip: float,
    noise_multiplier: float,
    clients_per_round: float,
    inner: Aggregator | None = None,
    *,
    target_quantile: float = 0.5,
    clip_learning_rate: float = 0.2,
    clipped_count_stddev: float | None = None,
    metrics_clip: float | None = None,
    metrics_share: float = 0.1,
) -> PrivateAggregator:
    """`dp` with adaptive clipping: the clip `C` tracks a quantile of the clients' norms.

    Each round also releases a noisy fraction `f` of the clients that were not clipped:

        f = 0.5 + (sum(0.5 if |x| <= C else -0.5) + noise) / clients_per_round,  within [0, 1]
        C = C * exp(-clip_learning_rate * (f - target_quantile))

    `C` never exceeds the bound of a `secure` inner.

    Args:
        clip: The initial `C`.
        noise_multiplier: It covers everything that a round releases: the update, the clip's count
            and the metrics. So the update gets more noise than under `dp`, for the same epsilon.
        clients_per_round: The expected size of a cohort, which divides the sums.
        inner: Sums the clipped values, as for `dp`.
        target_quantile: The fraction of the clients that should be left unclipped.
        clip_learning_rate: How fast `C` adapts.
        clipped_count_stddev: The standard deviation of the noise in `f`'s sum. By default, the
            greater of `clients_per_round / 20` and `noise_multiplier`. With a `metrics_clip`, the
            latter is divided by `sqrt(1 - metrics_share)`.
        metrics_clip: The largest L2 norm of a client's sums for the metrics, as for `dp`.
        metrics_share: The fraction of the budget that is spent on the metrics, as for `dp`.

    Returns:
        An aggregator whose state is `C`, which it also reports as the metric `next_clip`.

    Raises:
        FedweaveError: If `dp` would refuse `inner`, or `clipped_count_stddev` is so small that the
            count would spend the whole budget.

    References:
        Andrew et al., "Differentially Private Learning with Adaptive Clipping", 2021.
    """
    shared = clip, noise_multiplier, clients_per_round, or_mean(inner), metrics_clip, metrics_share
    return AdaptiveDP(*shared, Quantile(target_quantile, clip_learning_rate), clipped_count_stddev)


@dataclass(frozen=True)
class AdaptiveDP(Private):
    quantile: Quantile
    clipped_count_stddev: float | None

    def __post_init__(self) -> None:
        super().__post_init__()
        least = self.multiplier(self.free_share) / 2
        require_number("clipped_count_stddev", self._count_stddev, "[0, inf)")
        if self.noise_multiplier and self._count_stddev <= least:
            raise FedweaveValueError(
                f"A clipped_count_stddev of {self._count_stddev} would spend the whole budget of "
                f"noise_multiplier {self.noise_multiplier:g}. Raise it above {least:g}."
            )

    @property
    def _count_stddev(self) -> float:
        if self.clipped_count_stddev is not None:
            return self.clipped_count_stddev
        noise = self.multiplier(self.free_share)
        return noise and max(self.clients_per_round / 20, noise)

    def initialize(self, value_type: fw.Type) -> fw.Value:
        return fw.federated_value({"clip": float(self.clip)}, fw.SERVER)

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        # One client moves the count by a half, so the count's own multiplier is twice its stddev.
        ratio = self.noise_multiplier and self.noise_multiplier / self._count_stddev / 2
        multiplier = self.multiplier(self.free_share - ratio**2)

        def adapt(clip: jax.Array, votes: jax.Array) -> Any:
            share = 0.5 + votes / 2 / self.clients_per_round
            return {"clip": self.quantile.step(clip, jnp.clip(share, 0, 1), self.greatest_clip)}

        type_, value = vectors.member(value), present(value, weight)
        total, _ = self.noisy_sum(value, state.clip, OverClients(multiplier))
        vote = fw.federated_map(_vote, (value, weight, fw.federated_broadcast(state.clip)))
        votes = self.side_total(vote, 1.0, 2.0 * self._count_stddev)
        state = fw.federated_map(adapt, (state.clip, votes))
        return state, self.mean_of(total, type_), {"next_clip": state.clip}


@fw.jax_computation
def _vote(value: Any, weight: jax.Array, clip: jax.Array) -> jax.Array:
    """1 within the clip, -1 over it, and 0 if absent."""
    within = norms.clip(value, clip)[1]
    return jnp.where(weight > 0, jnp.where(within, 1, -1), 0).astype(jnp.int32)
