"""A JAX model's loops over each client's batches. Algorithms call them through `Model`.

Only what a loop uses is handed to it, so nothing else is broadcast, and a model that wants no key
draws no entropy.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import fedweave as fw
from fedweave.learning.descent import Descent, Position
from fedweave.learning.weights import wide_zeros

if TYPE_CHECKING:
    from fedweave.learning.model import Model


class Start(NamedTuple):
    """What `Server.broadcast` gives the clients to begin from. Each field is a `Value` there."""

    params: Any
    state: Any
    round: Any = None


class Local(NamedTuple):
    """What `Model.train` leaves at the clients. Each field is a `Value` there."""

    params: Any
    state: Any
    delta: Any  # what the server's optimizer takes as its gradient
    tally: Any
    steps: Any = None
    gradient: Any = None  # after a `correction`, the mean over the steps of the gradient without it


class Carry(NamedTuple):
    at: Position
    state: Any
    tally: Any
    steps: Any


def train(
    model: "Model", start: Start, cohort: fw.Value, descent: Descent, extras: dict[str, fw.Value]
) -> Local:
    def step(given: Any, carry: Carry, batch: Any) -> Carry:
        key = _key(given, carry)
        grads, state, tally = model.gradient(model.join(carry.at.params, carry.state), batch, key)

        def loss_at(params: Any) -> Any:
            return _mean_loss(model.tally(model.join(params, carry.state), batch, key, train=True))

        at = descent.step(given, carry.at, grads, _mean_loss(tally), loss_at)
        return _counted(carry, at, state, tally)

    return Local(*_fold(model, start, cohort, descent.begin, step, trained, **extras))


def trained(given: Any, end: Carry) -> Local:
    params, gradient = end.at.params, _divide(end.at.gradient, end.steps)
    delta = optax.tree.sub(given["params"], params)
    return Local(params, end.state, delta, end.tally, end.steps, gradient)


def mean_gradient(model: "Model", start: Start, cohort: fw.Value) -> Local:
    def begin(given: Any) -> Position:
        return Position((), gradient=wide_zeros(given["params"]))

    def step(given: Any, carry: Carry, batch: Any) -> Carry:
        weights = model.join(given["params"], carry.state)
        grads, state, tally = model.gradient(weights, batch, _key(given, carry))
        rows = tally["num_examples"].astype(jnp.float32)
        total = jax.tree.map(lambda total, g: total + g * rows, carry.at.gradient, grads)
        return _counted(carry, Position((), gradient=total), state, tally)

    return Local(*_fold(model, start, cohort, begin, step, averaged))


def averaged(given: Any, end: Carry) -> Local:
    mean = _divide(end.at.gradient, end.tally["num_examples"])
    return Local(given["params"], end.state, mean, end.tally, end.steps, ())


def evaluate(model: "Model", start: Start, cohort: fw.Value) -> fw.Value:
    def step(given: Any, carry: Carry, batch: Any) -> Carry:
        weights = model.join(given["params"], carry.state)
        return _counted(
            carry, carry.at, carry.state, model.tally(weights, batch, _key(given, carry))
        )

    return _fold(model, start, cohort, lambda given: Position(()), step, lambda _, end: end.tally)


def _fold(
    model: "Model",
    start: Start,
    cohort: fw.Value,
    begin: Callable[[Any], Position],
    step: Callable[[Any, Carry, Any], Carry],
    finish: Callable[[Any, Carry], Any],
    **extras: fw.Value,
) -> fw.Value:
    """`begin(given)`, `step(given, carry, batch)` for each batch, and `finish(given, end)`."""

    def first(given: Any) -> Carry:
        return Carry(begin(given), given["state"], model.empty_tally(), jnp.int32(0))

    zero, each, last = map(fw.jax_computation, (first, step, finish))
    given = {"params": start.params, "state": start.state, **extras}
    if model.wants_key:
        given["entropy"] = fw.federated_entropy(fw.CLIENTS)

    def at_client(given: fw.Value, batches: fw.Value) -> fw.Value:
        advance = fw.federated_computation(lambda carry, batch: each(given, carry, batch))
        return last(given, fw.sequence_reduce(batches, zero(given), advance))

    return fw.federated_map(at_client, (given, cohort))


def _counted(carry: Carry, at: Position, state: Any, tally: Any) -> Carry:
    return Carry(at, state, optax.tree.add(carry.tally, tally), carry.steps + 1)


def _mean_loss(tally: Any) -> jax.Array:
    return tally["loss"] / tally["num_examples"]


def _key(given: Any, carry: Carry) -> Any:
    if "entropy" not in given:
        return None
    key = jax.random.wrap_key_data(given["entropy"], impl="threefry2x32")
    return jax.random.fold_in(key, carry.steps)


def _divide(total: Any, count: jax.Array) -> Any:
    return jax.tree.map(lambda x: x / jnp.maximum(count, 1), total)
