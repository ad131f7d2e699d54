"""Federated averaging (McMahan et al., 2017), with a server optimizer (Reddi et al., 2021)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import fedweave as fw
from fedweave.aggregators import Aggregator, mean
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.language.learning_process import LearningProcess
from fedweave.learning import optimizers
from fedweave.learning.model import Model, Tally, require_model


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
    require_model(model)
    if weighting not in (None, "examples", "uniform"):
        raise FedweaveValueError(f"weighting is 'examples' or 'uniform', found {weighting!r}.")
    client = optimizers.checked("client_optimizer", client_optimizer)
    server_optimizer = optax.sgd(1.0) if server_optimizer is None else server_optimizer
    server = optimizers.checked("server_optimizer", server_optimizer)
    aggregator = mean() if aggregator is None else aggregator
    if not isinstance(aggregator, Aggregator):
        raise FedweaveTypeError(
            f"aggregator must have initialize and aggregate, found {aggregator!r}."
        )
    params_type = fw.infer_type(model.params)

    @fw.jax_computation
    def start(params: Any) -> Any:
        return params, client.init(params), model.empty_tally()

    def step(carry: Any, batch: Any) -> Any:
        params, optimizer, tally = carry
        grads, more = model.gradient(params, batch)
        updates, optimizer = client.update(
            grads,
            optimizer,
            params,
            # What line searches and Polyak steps ask for. Other optimizers ignore it.
            grad=grads,
            value=model.report(more)["loss"],
            value_fn=lambda params: model.report(model.tally(params, batch))["loss"],
        )
        return optax.apply_updates(params, updates), optimizer, jax.tree.map(jnp.add, tally, more)

    @fw.jax_computation
    def finish(params: Any, trained: Any, tally: Tally) -> Any:
        count = tally["num_examples"]
        weight = jnp.minimum(count, 1) if weighting == "uniform" else count
        return jax.tree.map(jnp.subtract, params, trained), weight.astype(jnp.float32), tally

    def train(params: fw.Value, batches: fw.Value) -> Any:
        trained, _, tally = fw.sequence_reduce(batches, start(params), step)
        return finish(params, trained, tally)

    def update(state: State, delta: Any, aggregator: Any, tally: Tally) -> State:
        updates, optimizer = server.update(delta, state.optimizer, state.params)
        moved = optax.apply_updates(state.params, updates), optimizer
        empty = tally["num_examples"] == 0
        params, optimizer = jax.tree.map(lambda a, b: jnp.where(empty, a, b), state[:2], moved)
        return State(params, optimizer, aggregator)

    @fw.federated_computation
    def initialize() -> fw.Value:
        params = fw.federated_value(model.params, fw.SERVER)
        optimizer = fw.federated_map(lambda params: server.init(params), params)
        return fw.federated_zip(State(params, optimizer, aggregator.initialize(params_type)))

    state_type = initialize.type_signature.result

    @fw.federated_computation(state_type, fw.at_clients(fw.SequenceType(model.batch_type)))
    def next_round(state: fw.Value, cohort: fw.Value) -> Any:
        params = fw.federated_broadcast(state.params)
        delta, weight, tally = fw.federated_map(train, (params, cohort))
        memory, delta, measured = aggregator.aggregate(state.aggregator, delta, weight)
        tally = fw.federated_sum(tally)
        state = fw.federated_map(update, (state, delta, memory, tally))
        metrics = fw.federated_map(model.report, tally)
        if both := measured.keys() & model.empty_tally():
            raise FedweaveValueError(f"The model and the aggregator both report {sorted(both)}.")
        named = {name: metrics[name] for name in model.empty_tally()}
        return state, fw.federated_zip(named | measured)

    # Each changes only the containers: to the user's own, and to those of the state.
    outward = fw.federated_computation(lambda params: params, model.params_type)
    inward = fw.federated_computation(lambda params: params, params_type)

    @fw.federated_computation(state_type.member)
    def get_params(state: fw.Value) -> fw.Value:
        return outward(state.params)

    @fw.federated_computation(state_type.member, model.params_type)
    def set_params(state: fw.Value, params: fw.Value) -> State:
        return State(inward(params), state.optimizer, state.aggregator)

    return LearningProcess(initialize, next_round, get_params, set_params)
