"""DP-FedAvg's estimator: clip, add up, and add Gaussian noise (McMahan et al., 2018)."""

from dataclasses import dataclass

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import Aggregated, Aggregator, Stateless
from fedweave.aggregators.mean import or_mean
from fedweave.aggregators.private import Private
from fedweave.privacy import gaussian_noise


def dp(
    clip: float,
    noise_multiplier: float,
    clients_per_round: float,
    inner: Aggregator | None = None,
    *,
    metrics_clip: float | None = None,
    metrics_share: float = 0.1,
) -> Aggregator:
    """The mean with central differential privacy: values are clipped, and their sum is noised.

    It is `(sum(clip(x)) + N(0, (noise_multiplier * clip)**2)) / clients_per_round`.
    Every client of positive weight counts once, and `clients_per_round` is the expected size of
    the cohort. Statistics are withheld, unless `metrics_clip` bounds the L2 norm of a client's.
    They then take `metrics_share` of the budget, and the noise above grows to pay for it.
    """
    return DP(
        clip, noise_multiplier, clients_per_round, or_mean(inner), metrics_clip, metrics_share
    )


@dataclass(frozen=True)
class DP(Private, Stateless):
    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        type_ = vectors.member(value)
        total, _ = self.clipped_sum(value, weight)
        noise = gaussian_noise(type_, self.clip * self.multiplier(self.free_share))
        return state, self.release(total, noise, type_), {}
