"""Federated SGD: one step in each round, at the server."""

import optax

import fedweave as fw
from fedweave.aggregators import Aggregator
from fedweave.language.learning_process import LearningProcess
from fedweave.learning.model import Model
from fedweave.learning.server import Server, Weighting


def fed_sgd(
    model: Model,
    server_optimizer: optax.GradientTransformation | None = None,
    weighting: Weighting | None = None,
    aggregator: Aggregator | None = None,
    *,
    server_schedule: optax.Schedule | None = None,
) -> LearningProcess:
    """Federated SGD (FedSGD): each client sends its gradient, and only the server takes a step.

    The update rule is

        client:  G = the mean gradient at p, over all its examples
        server:  p = ServerOpt(p, mean(G))

    Weighted by examples, a round is one full-batch step on the cohort's pooled data.

    Args:
        model: The model to train.
        server_optimizer: The optax optimizer of the server. By default, SGD with learning rate 1.
        weighting: `"examples"` or `"uniform"`. By default, by examples, but uniform under DP.
        aggregator: Combines the clients' gradients. By default, `fw.aggregators.mean()`.
        server_schedule: A JAX function of the round's number, from 0, that multiplies the server's
            learning rate.

    Returns:
        A process whose round is `state, metrics = process.next(state, cohort)`.

    References:
        McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized
        Data", 2017.
    """
    server = Server(model, server_optimizer, weighting, aggregator, server_schedule)

    def next_round(state: fw.Value, cohort: fw.Value) -> tuple[fw.Value, fw.Value]:
        local = model.mean_gradient(server.broadcast(state), cohort)
        pooled = server.aggregate(state, local)
        return server.update(state, pooled), pooled.metrics

    return server.process(next_round)
