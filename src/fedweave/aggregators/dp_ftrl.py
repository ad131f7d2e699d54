"""DP-FTRL: noise that is correlated over rounds by a binary tree, which is the secret state."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import Aggregated, Aggregator, TreeAggregator
from fedweave.aggregators.mean import or_mean
from fedweave.aggregators.private import Private, present
from fedweave.errors import require_count, require_number
from fedweave.ir.private.mechanisms import OverClients
from fedweave.ir.private.tree import tree_type
from fedweave.kernels.jax import norms


def dp_ftrl(
    clip: float,
    noise_multiplier: float,
    clients_per_round: float,
    inner: Aggregator | None = None,
    *,
    restart_every: int = 1024,
    metrics_clip: float | None = None,
    metrics_share: float = 0.1,
) -> TreeAggregator:
    """DP-FTRL: `dp` with tree aggregation, whose guarantee does not rest on secret sampling.

    The noise is correlated across rounds, so that its variance in the sum of the first `t` results
    grows with `log(t)`, and not with `t`. Use it with SGD at the server, with or without momentum.

    **The state is secret**, since whoever has it can subtract the noise. It takes 8 bytes for each
    number in a value and each binary digit of `restart_every`.

    Args:
        clip: The largest L2 norm of a client's value.
        noise_multiplier: The standard deviation of the noise in one node of the tree, divided by
            `clip`. It covers the metrics too, as for `dp`.
        clients_per_round: The expected size of a cohort, which divides the sum.
        inner: Sums the clipped values, as for `dp`.
        restart_every: The number of rounds after which a new tree starts.
        metrics_clip: The largest L2 norm of a client's sums for the metrics, as for `dp`.
        metrics_share: The fraction of the budget that is spent on the metrics, as for `dp`.

    Returns:
        An aggregator whose state is the tree's noise.

    Raises:
        FedweaveError: If `dp` would refuse `inner`.

    References:
        Kairouz et al., "Practical and Private (Deep) Learning without Sampling or Shuffling", 2021.
    """
    require_number("restart_every", require_count("restart_every", restart_every), f"[1, {2**30}]")
    shared = clip, noise_multiplier, clients_per_round, or_mean(inner), metrics_clip, metrics_share
    return TreeDP(*shared, int(restart_every))


@dataclass(frozen=True)
class TreeDP(Private, TreeAggregator):
    restart_every: int

    def initialize(self, value_type: fw.Type) -> fw.Value:
        nodes: Any = tree_type(self.restart_every, norms.size(fw.to_type(value_type)))[1]

        def plant() -> Any:
            return jnp.zeros(nodes.shape, nodes.dtype)

        first = fw.federated_value(0, fw.SERVER)
        return fw.federated_zip(
            {"round": first, "secret_nodes": fw.federated_eval(plant, fw.SERVER)}
        )

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        type_ = vectors.member(value)
        mechanism = OverClients(self.multiplier(self.free_share), self.restart_every)
        total, tree = self.noisy_sum(present(value, weight), self.clip, mechanism, state)
        return tree, self.mean_of(total, type_), {}
