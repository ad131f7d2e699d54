"""Fits any optax optimizer to the language's types."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fedweave.errors import FedweaveTypeError


def checked(name: str, given: Any) -> optax.GradientTransformationExtraArgs:
    """The optimizer that a user gave for `name`. Its state holds random keys as plain bits."""
    if not (hasattr(given, "init") and hasattr(given, "update")):
        raise FedweaveTypeError(
            f"{name} must be an optax optimizer, such as optax.sgd(0.1), found {given!r}."
        )
    optimizer = optax.with_extra_args_support(given)

    def init(params: Any) -> Any:
        return jax.tree.map(_bits, optimizer.init(params))

    def update(grads: Any, state: Any, params: Any, **extra: Any) -> Any:
        # Wider gradients would change the dtype of the state.
        grads = jax.tree.map(lambda g, p: g.astype(p.dtype), grads, params)
        state = jax.tree.map(_like, state, jax.eval_shape(optimizer.init, params))
        updates, state = optimizer.update(grads, state, params, **extra)
        return updates, jax.tree.map(_bits, state)

    return optax.GradientTransformationExtraArgs(init, update)


def scheduled(name: str, schedule: Any) -> Callable[[Any, Any], Any]:
    """The function that multiplies a round's updates by `schedule(round)`."""
    if schedule is None:
        return lambda updates, number: updates
    if not callable(schedule):
        raise FedweaveTypeError(
            f"{name} must be a function of the round's number, such as "
            f"optax.linear_schedule(1.0, 0.1, 100), found {schedule!r}."
        )

    def scale(updates: Any, number: Any) -> Any:
        factor = schedule(number)
        if jnp.ndim(factor):
            raise FedweaveTypeError(f"{name} must give one number, found {jnp.shape(factor)}.")
        return jax.tree.map(lambda update: update * factor, updates)

    return scale


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _bits(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _like(leaf: Any, original: Any) -> Any:
    if not _is_key(original):
        return leaf
    return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(jnp.zeros((), original.dtype)))
