"""An estimate that tracks a quantile of the clients' norms (Andrew et al., 2021)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators.base import Aggregator, side_sum
from fedweave.aggregators.mean import or_mean
from fedweave.errors import FedweaveValueError, require_number
from fedweave.kernels.jax.norms import LEAST, MOST
from fedweave.privacy.composition import is_private


def require_norm(name: str, norm: float) -> float:
    return require_number(name, norm, f"[{LEAST}, {MOST}]")


def adaptable(name: str, inner: Aggregator | None) -> Aggregator:
    """`inner`, checked for a wrapper that adapts to statistics that have no noise."""
    if is_private(inner):
        raise FedweaveValueError(
            f"{name} adapts to statistics that have no noise, which would undo the DP inside it. "
            "Use dp_adaptive, or a fixed norm."
        )
    return or_mean(inner)


@dataclass(frozen=True)
class Quantile:
    target: float
    learning_rate: float

    def __post_init__(self) -> None:
        require_number("target_quantile", self.target, "[0, 1]")
        require_number("clip_learning_rate", self.learning_rate, "[0, inf)")

    def step(self, estimate: jax.Array, share_within: jax.Array, most: float = MOST) -> jax.Array:
        """The geometric update: `C * exp(-learning_rate * (share_within - target))`."""
        moved = estimate * jnp.exp(-self.learning_rate * (share_within - self.target))
        return jnp.clip(moved, LEAST, most).astype(jnp.float32)

    def follow(
        self, inner: Aggregator, estimate: fw.Value, within: fw.Value, weight: fw.Value
    ) -> fw.Value:
        """The next estimate. Each client of positive weight has one vote."""

        def vote(within: jax.Array, weight: jax.Array) -> Any:
            voter = (weight > 0).astype(jnp.int32)
            return {"voters": voter, "within": voter * within}

        def adapt(estimate: jax.Array, votes: Any) -> jax.Array:
            share = votes["within"] / jnp.maximum(votes["voters"], 1)
            return jnp.where(votes["voters"] > 0, self.step(estimate, share), estimate)

        votes = side_sum(inner, fw.federated_map(vote, (within, weight)))
        return fw.federated_map(adapt, (estimate, votes))
