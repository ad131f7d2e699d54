"""Federated averaging, with a server optimizer.

McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", 2017.
Reddi et al., "Adaptive Federated Optimization", 2021.

    client:  q = p,  then for each batch  q = ClientOpt(q, g(q))
    server:  p = ServerOpt(p, mean(p - q))
"""

from typing import Any

import optax

import fedweave as fw
from fedweave.aggregators import Aggregator
from fedweave.language.learning_process import LearningProcess
from fedweave.learning.model import Model
from fedweave.learning.server import Server


def fed_avg(
    model: Model,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    weighting: str | None = None,
    aggregator: Aggregator | None = None,
    *,
    client_schedule: optax.Schedule | None = None,
    server_schedule: optax.Schedule | None = None,
) -> LearningProcess:
    """FedAvg: clients train from the same parameters, and the server applies their mean change.

    Each client takes a step for each batch, from the server's parameters `p` to its own `q`.

    The server's optimizer, by default SGD at rate 1, takes the mean of `p - q` as its gradient.
    `weighting` is `"examples"` or `"uniform"`. The default is by examples, but uniform under DP.
    A schedule is a function of the round's number, from 0, that multiplies the optimizer's rate.
    """
    server = Server(model, server_optimizer, weighting, aggregator, server_schedule)

    def next_round(state: fw.Value, cohort: fw.Value) -> Any:
        start = server.broadcast(state)
        local = model.train(start, cohort, client_optimizer, schedule=client_schedule)
        pooled = server.aggregate(state, local)
        return server.update(state, pooled), pooled.metrics

    return server.process(next_round)
