"""Federated averaging (McMahan et al., 2017), with a server optimizer (Reddi et al., 2021)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import fedweave as fw
from fedweave.aggregators import Aggregator, mean
from fedweave.errors import FedweaveValueError
from fedweave.learning.model import Model, Tally
from fedweave.learning.process import LearningProcess


class State(NamedTuple):
    params: Any
    optimizer: Any
    aggregator: Any


def fed_avg(
    model: Model,
    client_optimizer: optax.GradientTransformation,
    server_optimizer: optax.GradientTransformation | None = None,
    weighting: str | None = None,
    aggregator: Aggregator | None = None,
) -> LearningProcess:
    """Each client takes a step for each batch, from the server's parameters `p` to its own `q`.

    The server's optimizer, by default SGD at rate 1, takes the mean of `p - q` as its gradient.
    `weighting` is `"examples"`, the default, or `"uniform"`.
    A round with no examples changes nothing.
    """
    if weighting not in (None, "examples", "uniform"):
        raise FedweaveValueError(f"weighting is 'examples' or 'uniform', found {weighting!r}.")
    server_optimizer, aggregator = server_optimizer or optax.sgd(1.0), aggregator or mean()

    @fw.jax_computation
    def start(params: Any) -> Any:
        return params, client_optimizer.init(params), model.empty_tally()

    def step(carry: Any, batch: Any) -> Any:
        params, optimizer, tally = carry
        grads, more = model.gradient(params, batch)
        updates, optimizer = client_optimizer.update(grads, optimizer, params)
        return optax.apply_updates(params, updates), optimizer, jax.tree.map(jnp.add, tally, more)

    @fw.jax_computation
    def finish(params: Any, trained: Any, tally: Tally) -> Any:
        weight = (
            jnp.minimum(tally["num_examples"], 1)
            if weighting == "uniform"
            else tally["num_examples"]
        )
        return jax.tree.map(jnp.subtract, params, trained), weight.astype(jnp.float32), tally

    def train(params: fw.Value, batches: fw.Value) -> Any:
        trained, _, tally = fw.sequence_reduce(batches, start(params), step)
        return finish(params, trained, tally)

    def update(state: State, delta: Any, aggregator: Any, tally: Tally) -> State:
        updates, optimizer = server_optimizer.update(delta, state.optimizer, state.params)
        moved = optax.apply_updates(state.params, updates), optimizer
        empty = tally["num_examples"] == 0
        params, optimizer = jax.tree.map(lambda a, b: jnp.where(empty, a, b), state[:2], moved)
        return State(params, optimizer, aggregator)

    @fw.federated_computation
    def initialize() -> fw.Value:
        params = fw.federated_value(model.params, fw.SERVER)
        optimizer = fw.federated_map(lambda params: server_optimizer.init(params), params)
        return fw.federated_zip(State(params, optimizer, aggregator.initialize(model.params_type)))

    state_type = initialize.type_signature.result

    @fw.federated_computation(state_type, fw.at_clients(fw.SequenceType(model.batch_type)))
    def next_round(state: fw.Value, cohort: fw.Value) -> Any:
        params = fw.federated_broadcast(state.params)
        delta, weight, tally = fw.federated_map(train, (params, cohort))
        memory, delta, measured = aggregator.aggregate(state.aggregator, delta, weight)
        tally = fw.federated_sum(tally)
        state = fw.federated_map(update, (state, delta, memory, tally))
        metrics = fw.federated_map(model.report, tally)
        return state, fw.federated_zip({name: metrics[name] for name in dir(metrics)} | measured)

    return LearningProcess(
        initialize,
        next_round,
        fw.federated_computation(lambda state: state.params, state_type.member),
        fw.federated_computation(
            lambda state, params: State(params, *state[1:]), state_type.member, model.params_type
        ),
    )
