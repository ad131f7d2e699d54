"""DP-FTRL: noise that is correlated over rounds by a binary tree.

The running total after `t` rounds carries one node's noise for each 1 in the binary digits of
`t`. A round adds the node that it completes, and subtracts the lower ones that this replaces.
Whoever has the nodes can subtract the noise: they are never broadcast, nor put into a metric.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import Aggregated, Aggregator, TreeAggregator
from fedweave.aggregators.mean import or_mean
from fedweave.aggregators.private import Private
from fedweave.errors import require_count, require_number
from fedweave.privacy import gaussian_noise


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
        # Each float64 is kept as two words. A 64-bit type in the state would change the default
        # dtype of every kernel that takes the state, such as the server's optimizer.
        shape = self.restart_every.bit_length(), vectors.size(fw.to_type(value_type)), 2

        def plant() -> Any:
            return {"round": jnp.int32(0), "secret_nodes": jnp.zeros(shape, jnp.uint32)}

        return fw.federated_eval(plant, fw.SERVER)

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        type_ = vectors.member(value)

        def grow(state: Any, fresh: jax.Array) -> Any:
            number, words = state["round"] + 1, state["secret_nodes"]
            level = jax.lax.population_count((number & -number) - 1)
            nodes = jax.lax.bitcast_convert_type(words, jnp.float64)
            noise = jax.lax.fori_loop(0, level, lambda lower, noise: noise - nodes[lower], fresh)
            words = words.at[level].set(jax.lax.bitcast_convert_type(fresh, jnp.uint32))
            state = {"round": number % self.restart_every, "secret_nodes": words}
            return state, vectors.unravel(noise, type_)

        total, _ = self.clipped_sum(value, weight)
        stddev = self.clip * self.multiplier(self.free_share)
        fresh = gaussian_noise(fw.TensorType("float64", [vectors.size(type_)]), stddev)
        state, noise = fw.federated_map(grow, (state, fresh))
        return state, self.release(total, noise, type_), {}
