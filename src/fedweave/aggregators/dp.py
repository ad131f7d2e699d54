"""DP-FedAvg's estimator: clip, sum, and add Gaussian noise."""

from dataclasses import dataclass

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import Aggregated, Aggregator, PrivateAggregator, Stateless
from fedweave.aggregators.mean import or_mean
from fedweave.aggregators.private import Private, present
from fedweave.ir.private.mechanisms import OverClients


def dp(
    clip: float,
    noise_multiplier: float,
    clients_per_round: float,
    inner: Aggregator | None = None,
    *,
    metrics_clip: float | None = None,
    metrics_share: float = 0.1,
) -> PrivateAggregator:
    """The mean with central, client-level differential privacy, as in DP-FedAvg.

    Each client clips its value, and the server adds Gaussian noise to the sum:

        (sum(x * min(1, clip / |x|)) + N(0, (noise_multiplier * clip)**2)) / clients_per_round

    Every client of positive weight counts once, whatever its weight. The server is trusted to add
    the noise. `fw.privacy.spent` gives the epsilon, and `fw.privacy.calibrated` the noise for one.

    Args:
        clip: The largest L2 norm of a client's value, which is the sensitivity of the sum.
        noise_multiplier: The noise's standard deviation divided by `clip`. It covers everything
            that a round releases, so with a `metrics_clip` the sum's own noise is larger.
        clients_per_round: The expected size of a cohort. It is public, and divides the sum however
            many clients took part.
        inner: Sums the clipped values: `mean()` by default, `secure`, `quantised`, `top_k`,
            `finite`, `clipped`, `zeroed`, or your own with a `bounded_sum` method.
        metrics_clip: The largest L2 norm of a client's sums for the metrics, such as its loss and
            its number of examples. Without it, no metrics are released.
        metrics_share: With a `metrics_clip`, the fraction of `noise_multiplier**-2` that is spent
            on the metrics. Epsilon does not change.

    Returns:
        An aggregator with no state.

    Raises:
        FedweaveError: If `inner` could let one client move the sum by more than `clip`, or is
            `secure` with a bound below `clip` or room for fewer than `clients_per_round`.

    References:
        McMahan et al., "Learning Differentially Private Recurrent Language Models", 2018.

    Examples:
        >>> private = fw.aggregators.dp(clip=0.5, noise_multiplier=1.0, clients_per_round=100)
        >>> model = fw.learning.Model(0.0, lambda w, x: (w - x) ** 2, "float32[?]")
        >>> process = fw.learning.fed_avg(model, optax.sgd(0.1), aggregator=private)
        >>> spend = fw.privacy.spent(private, delta=1e-5, rounds=10, sampling_rate=0.01)
        >>> round(spend.epsilon, 1)
        0.4
    """
    inner = or_mean(inner)
    return DP(clip, noise_multiplier, clients_per_round, inner, metrics_clip, metrics_share)


@dataclass(frozen=True)
class DP(Private, Stateless):
    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        type_, mechanism = vectors.member(value), OverClients(self.multiplier(self.free_share))
        total, _ = self.noisy_sum(present(value, weight), self.clip, mechanism)
        return state, self.mean_of(total, type_), {}
