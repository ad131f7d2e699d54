"""Recurrent layers, each as one `scan` over time. Its inputs are projected beforehand, at once."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fedweave.kernels.torch.rules.draws import dropped
from fedweave.kernels.torch.rules.products import affine
from fedweave.kernels.torch.table import RuleContext, rule

State = tuple[Array, ...]
Cell = Callable[[Array, Array, State], State]  # from the projected input and hidden state


def _lstm(given: Array, recalled: Array, state: State) -> State:
    enter, forget, new, leave = jnp.split(given + recalled, 4, -1)
    memory = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
    return jax.nn.sigmoid(leave) * jnp.tanh(memory), memory


def _gru(given: Array, recalled: Array, state: State) -> State:
    (r1, z1, n1), (r2, z2, n2) = jnp.split(given, 3, -1), jnp.split(recalled, 3, -1)
    new = jnp.tanh(n1 + jax.nn.sigmoid(r1 + r2) * n2)
    return (new + jax.nn.sigmoid(z1 + z2) * (state[0] - new),)


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, recalled, _: (jnp.tanh(given + recalled),),
    "rnn_relu": lambda given, recalled, _: (jax.nn.relu(given + recalled),),
}


def _direction(
    cell: Cell, x: Array, state: State, weights: Sequence[Array], biased: bool, reverse: bool
) -> tuple[State, Array]:
    inward, across, *others = weights
    biases, projection = (others[:2], others[2:]) if biased else ([None, None], others)

    def advance(state: State, given: Array) -> tuple[State, Array]:
        hidden, *rest = cell(given, affine(state[0], across, biases[1]), state)
        hidden = functools.reduce(affine, projection, hidden)
        return (hidden, *rest), hidden

    return lax.scan(advance, state, affine(x, inward, biases[0]), reverse=reverse)


@rule("recurrent")
def _recurrent(
    kind: str,
    x: Array,
    first: Sequence[Array],
    weights: Sequence[Array],
    biased: bool,
    layers: int,
    dropout: float,
    train: bool,
    both_ways: bool,
    batch_first: bool,
    *,
    step: RuleContext,
) -> list[Any]:
    x, ways, last = x.swapaxes(0, 1) if batch_first else x, 1 + both_ways, []
    each = len(weights) // (layers * ways)
    for layer in range(layers):
        x, outputs = dropped(x, dropout, replace(step, rows=(1,))) if layer and train else x, []
        for at in range(layer * ways, (layer + 1) * ways):
            state, own = tuple(part[at] for part in first), weights[at * each :][:each]
            state, output = _direction(_CELLS[kind], x, state, own, biased, at % ways == 1)
            last.append(state)
            outputs.append(output)
        x = jnp.concatenate(outputs, -1)
    return [x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*last, strict=True))]
