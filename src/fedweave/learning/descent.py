"""One step of a client's optax optimizer, with what an algorithm adds to the gradient.

It knows nothing of the model, so the gradient may come from any framework. `given` holds the
round's `params`, and any of `round`, `correction` and `optimizer_state`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedweave.learning import optimizers
from fedweave.learning.weights import wide_zeros


class Position(NamedTuple):
    params: Any
    optimizer: Any = ()
    gradient: Any = ()  # a running total, if anything needs it


class Descent:
    def __init__(self, optimizer: Any, schedule: Any, proximal_strength: float) -> None:
        self._optimizer = optimizers.checked("client_optimizer", optimizer)
        self._scheduled = optimizers.scheduled("client_schedule", schedule)
        self._strength = proximal_strength

    def begin(self, given: Any) -> Position:
        params = given["params"]
        return Position(
            params,
            () if "optimizer_state" in given else self._optimizer.init(params),
            wide_zeros(params) if "correction" in given else (),
        )

    def step(
        self, given: Any, at: Position, grads: Any, loss: Any, loss_at: Callable[[Any], Any]
    ) -> Position:
        """`loss` is the batch's mean, and `loss_at(params)` gives it elsewhere."""
        params, total = at.params, at.gradient
        if "correction" in given:
            total = optax.tree.add(total, grads)
            grads = optax.tree.add(grads, given["correction"])
        if self._strength:
            gaps = optax.tree.sub(params, given["params"])
            grads = jax.tree.map(lambda g, gap: g + self._strength * gap, grads, gaps)
        updates, after = self._optimizer.update(
            grads,
            given.get("optimizer_state", at.optimizer),
            params,
            # What line searches and Polyak steps ask for. Other optimizers ignore it.
            grad=grads,
            value=loss + self._added(given, params),
            value_fn=lambda params: loss_at(params) + self._added(given, params),
        )
        params = optax.apply_updates(params, self._scheduled(updates, given.get("round")))
        return Position(params, () if "optimizer_state" in given else after, total)

    def _added(self, given: Any, params: Any) -> Any:
        """What the algorithm adds to the loss."""
        total: Any = 0.0
        if self._strength:
            gaps = jax.tree.leaves(optax.tree.sub(params, given["params"]))
            total += self._strength / 2 * sum(jnp.sum(jnp.abs(gap) ** 2) for gap in gaps)
        if "correction" in given:
            total += optax.tree.vdot(given["correction"], params)
        return total
