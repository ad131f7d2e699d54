"""FedProx: a proximal term holds each client near the server's parameters.

Li et al., "Federated Optimization in Heterogeneous Networks", 2020.

    client:  q = p,  then for each batch  q = ClientOpt(q, g(q) + strength * (q - p))
    server:  p = ServerOpt(p, mean(p - q))
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import fedweave as fw
from fedweave.aggregators import Aggregator
from fedweave.errors import require_number
from fedweave.language.learning_process import LearningProcess
from fedweave.learning.adjustments import Adjustment
from fedweave.learning.model import Model
from fedweave.learning.server import Server
from fedweave.learning.train_keywords import KeywordAdjustment


def fed_prox(
    model: Model,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    weighting: str | None = None,
    aggregator: Aggregator | None = None,
    *,
    proximal_strength: float,
    client_schedule: optax.Schedule | None = None,
    server_schedule: optax.Schedule | None = None,
) -> LearningProcess:
    """`fed_avg` on the loss plus `proximal_strength / 2 * |q - p|^2`, which is not reported."""
    strength = require_number("proximal_strength", proximal_strength, "(-inf, inf)")
    server = Server(model, server_optimizer, weighting, aggregator, server_schedule)

    def next_round(state: fw.Value, cohort: fw.Value) -> Any:
        start = server.broadcast(state)
        pull = proximal(start.params, strength)
        local = model.train(start, cohort, client_optimizer, schedule=client_schedule, adjust=pull)
        pooled = server.aggregate(state, local)
        return server.update(state, pooled), pooled.metrics

    return server.process(next_round)


def proximal(anchor: fw.Value, strength: float) -> list[Adjustment]:
    """The proximal term, or nothing if it has no strength."""

    def penalty(params: Any, anchor: Any) -> Any:
        gaps = jax.tree.leaves(optax.tree.sub(params, anchor))
        return strength / 2 * sum(jnp.sum(jnp.real(gap * jnp.conj(gap))) for gap in gaps)

    term = KeywordAdjustment(anchor, penalty, keywords={"proximal_strength": strength})
    return [term] if strength else []
