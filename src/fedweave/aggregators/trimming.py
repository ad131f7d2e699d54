"""The coordinate-wise median and trimmed mean.

Both collect the values: the server sees, and holds at once, every client's raw value.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import Aggregated, Aggregator, Stateless
from fedweave.errors import require_number


def median() -> Aggregator:
    """The coordinate-wise median, which is robust to a minority of hostile clients.

    Every client of positive weight counts once. The server collects every client's raw value, so
    it cannot be secure or private, and has no MapReduce form.

    Returns:
        An aggregator with no state and no metrics.

    References:
        Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates",
        2018.
    """
    return Trimmed(0.5)


def trimmed_mean(fraction: float = 0.1) -> Aggregator:
    """The coordinate-wise trimmed mean, which leaves out the smallest and the largest numbers.

    Every client of positive weight counts once. The server collects every client's raw value, so
    it cannot be secure or private, and has no MapReduce form.

    Args:
        fraction: Of `n` clients' numbers, `floor(fraction * n)` are left out at each end. It must
            be less than 0.5.

    Returns:
        An aggregator with no state and no metrics.

    References:
        Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates",
        2018.
    """
    return Trimmed(require_number("fraction", fraction, "[0, 0.5)"))


@dataclass(frozen=True)
class Trimmed(Stateless):
    fraction: float

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        type_ = vectors.member(value)

        def trim(value: Any, present: jax.Array) -> Any:
            with jax.enable_x64(True):
                count = present.sum()
                # The 1e-9 makes 0.29 of 100 come to 29. One or two numbers always remain.
                cut = jnp.floor(self.fraction * count + 1e-9).astype(count.dtype)
                cut = jnp.minimum(cut, jnp.maximum(count - 1, 0) // 2)
                ranks = jnp.arange(present.shape[0])
                kept = (cut <= ranks) & (ranks < count - cut)

                def total(rows: jax.Array) -> jax.Array:
                    # NaN sorts last, which puts absent clients beyond every rank that is kept.
                    columns = jnp.where(present, jnp.moveaxis(rows, 0, -1), jnp.nan)
                    return jnp.where(kept, jnp.sort(columns), 0).sum(-1, dtype=jnp.float64)

                return vectors.narrow(vectors.divide(jax.tree.map(total, value), kept.sum()), type_)

        present = fw.federated_map(lambda weight: weight > 0, weight)
        rows = fw.sequence_stack(fw.federated_collect((value, present)))
        return state, fw.federated_map(trim, rows), {}
