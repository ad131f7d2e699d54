"""Federated SGD: one step in each round, at the server.

McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", 2017.

    client:  g = the mean gradient at p, over all its examples
    server:  p = ServerOpt(p, mean(g))
"""

from typing import Any

import optax

import fedweave as fw
from fedweave.aggregators import Aggregator
from fedweave.language.learning_process import LearningProcess
from fedweave.learning.model import Model
from fedweave.learning.server import Server


def fed_sgd(
    model: Model,
    server_optimizer: optax.GradientTransformation | None = None,
    weighting: str | None = None,
    aggregator: Aggregator | None = None,
    *,
    server_schedule: optax.Schedule | None = None,
) -> LearningProcess:
    """FedSGD: each client sends its mean gradient, and takes no step itself.

    Weighted by examples, a round is one step of `server_optimizer` on the pooled data.
    """
    server = Server(model, server_optimizer, weighting, aggregator, server_schedule)

    def next_round(state: fw.Value, cohort: fw.Value) -> Any:
        local = model.mean_gradient(server.broadcast(state), cohort)
        pooled = server.aggregate(state, local)
        return server.update(state, pooled), pooled.metrics

    return server.process(next_round)
