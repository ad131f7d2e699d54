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
from fedweave.learning import optimizers

if TYPE_CHECKING:
    from fedweave.learning.model import Model


class Start(NamedTuple):
    """Where the clients begin. Each field is a `Value` at the clients."""

    params: Any
    state: Any
    round: Any = None


class Local(NamedTuple):
    """Where the clients end. Each field is a `Value` at the clients."""

    params: Any
    state: Any
    delta: Any  # what the server's optimizer takes as its gradient
    tally: Any
    steps: Any = None
    gradient: Any = None  # after a `correction`, the mean over the steps of the gradient without it


class _Carry(NamedTuple):
    params: Any
    state: Any
    tally: Any
    steps: Any
    optimizer: Any = ()
    gradient: Any = ()


def train(
    model: "Model",
    start: Start,
    cohort: fw.Value,
    client_optimizer: Any,
    schedule: Callable[[Any], Any] | None,
    strength: float,
    extras: dict[str, fw.Value],
) -> Local:
    optimizer = optimizers.checked("client_optimizer", client_optimizer)
    scheduled = optimizers.scheduled("client_schedule", schedule)

    def begin(given: Any) -> _Carry:
        params = given["params"]
        return _first(model, given)._replace(
            optimizer=() if "optimizer_state" in given else optimizer.init(params),
            gradient=_wide_zeros(params) if "correction" in given else (),
        )

    def step(given: Any, carry: _Carry, batch: Any) -> _Carry:
        params, key = carry.params, _key(given, carry)
        grads, state, tally = model.gradient(model.join(params, carry.state), batch, key)

        def added(params: Any) -> Any:
            """What the algorithm adds to the loss."""
            total: Any = 0.0
            if strength:
                gaps = jax.tree.leaves(jax.tree.map(jnp.subtract, params, given["params"]))
                total += strength / 2 * sum(jnp.sum(jnp.abs(gap) ** 2) for gap in gaps)
            if "correction" in given:
                total += optax.tree.vdot(given["correction"], params)
            return total

        def objective(params: Any) -> Any:
            found = model.tally(model.join(params, carry.state), batch, key, train=True)
            return found["loss"] / found["num_examples"] + added(params)

        if "correction" in given:
            carry = carry._replace(gradient=_add(carry.gradient, grads))
            grads = _add(grads, given["correction"])
        if strength:
            anchor = given["params"]
            grads = jax.tree.map(lambda g, q, p: g + strength * (q - p), grads, params, anchor)
        updates, after = optimizer.update(
            grads,
            given.get("optimizer_state", carry.optimizer),
            params,
            # What line searches and Polyak steps ask for. Other optimizers ignore it.
            grad=grads,
            value=tally["loss"] / tally["num_examples"] + added(params),
            value_fn=objective,
        )
        return _counted(carry, state, tally)._replace(
            params=optax.apply_updates(params, scheduled(updates, given.get("round"))),
            optimizer=() if "optimizer_state" in given else after,
        )

    def finish(given: Any, end: _Carry) -> Local:
        delta = jax.tree.map(jnp.subtract, given["params"], end.params)
        gradient = _divide(end.gradient, end.steps)
        return Local(end.params, end.state, delta, end.tally, end.steps, gradient)

    if schedule is not None:
        extras = extras | {"round": start.round}
    return Local(*_fold(model, start, cohort, begin, step, finish, **extras))


def mean_gradient(model: "Model", start: Start, cohort: fw.Value) -> Local:
    def begin(given: Any) -> _Carry:
        return _first(model, given)._replace(gradient=_wide_zeros(given["params"]))

    def step(given: Any, carry: _Carry, batch: Any) -> _Carry:
        weights = model.join(given["params"], carry.state)
        grads, state, tally = model.gradient(weights, batch, _key(given, carry))
        rows = tally["num_examples"].astype(jnp.float32)
        total = jax.tree.map(lambda total, g: total + g * rows, carry.gradient, grads)
        return _counted(carry, state, tally)._replace(gradient=total)

    def finish(given: Any, end: _Carry) -> Local:
        mean = _divide(end.gradient, end.tally["num_examples"])
        return Local(given["params"], end.state, mean, end.tally, end.steps, ())

    return Local(*_fold(model, start, cohort, begin, step, finish))


def evaluate(model: "Model", start: Start, cohort: fw.Value) -> fw.Value:
    def begin(given: Any) -> _Carry:
        return _first(model, given)._replace(params=(), state=())

    def step(given: Any, carry: _Carry, batch: Any) -> _Carry:
        weights = model.join(given["params"], given["state"])
        return _counted(carry, (), model.tally(weights, batch, _key(given, carry)))

    return _fold(model, start, cohort, begin, step, lambda given, end: end.tally)


def _fold(
    model: "Model", start: Start, cohort: fw.Value, *parts: Callable[..., Any], **extras: fw.Value
) -> fw.Value:
    """`begin(given)`, `step(given, carry, batch)` for each batch, and `finish(given, end)`."""
    begin, step, finish = map(fw.jax_computation, parts)
    given = {"params": start.params, "state": start.state, **extras}
    if model.wants_key:
        given["entropy"] = fw.federated_entropy(fw.CLIENTS)

    def at_client(given: fw.Value, batches: fw.Value) -> fw.Value:
        advance = fw.federated_computation(lambda carry, batch: step(given, carry, batch))
        return finish(given, fw.sequence_reduce(batches, begin(given), advance))

    return fw.federated_map(at_client, (given, cohort))


def _first(model: "Model", given: Any) -> _Carry:
    return _Carry(given["params"], given["state"], model.empty_tally(), jnp.int32(0))


def _counted(carry: _Carry, state: Any, tally: Any) -> _Carry:
    return carry._replace(state=state, tally=_add(carry.tally, tally), steps=carry.steps + 1)


def _key(given: Any, carry: _Carry) -> Any:
    if "entropy" not in given:
        return None
    key = jax.random.wrap_key_data(given["entropy"], impl="threefry2x32")
    return jax.random.fold_in(key, carry.steps)


def _add(left: Any, right: Any) -> Any:
    return jax.tree.map(jnp.add, left, right)


def _divide(total: Any, count: jax.Array) -> Any:
    return jax.tree.map(lambda x: x / jnp.maximum(count, 1), total)


def _wide_zeros(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, widened(tree))


def widened(tree: Any) -> Any:
    """In at least 32 bits, as sums need."""
    return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), tree)
