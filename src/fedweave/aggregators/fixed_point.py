"""A secure sum of statistics whose range nobody has declared.

A float is sent in fixed point, as words of 40 bits: the nearest multiple of the first word's unit,
then the nearest multiple of the next one's in what is left, and so on. Two words cover magnitudes
below 2**48 in steps of 2**-32, and each further word adds 20 bits at both ends. Words are offset,
so that no total tells the negative numbers from the others. A float outside the range makes its
total NaN. An integer is sent as its positive and its negative part, so that a total which does not
fit raises, as does one integer above 2**41.
"""

from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators.vectors import member
from fedweave.types import values

_WORD = 2**40


def secure_sum(value: Any, words: int = 2) -> fw.Value:
    """What `federated_sum` gives, with no client's numbers shown to the server."""
    value = value if isinstance(value, fw.Value) else fw.federated_zip(value)
    type_ = member(value)

    def to_fixed_point(value: Any) -> Any:
        with jax.enable_x64(True):
            leaves = values.flatten(value, type_, "value", lambda x, *_: x)
            return [_encode(x, words) for x in leaves]

    def from_fixed_point(totals: Any) -> Any:
        with jax.enable_x64(True):
            return values.unflatten(type_, [*map(_decode, totals, type_.leaves)])

    encoded = fw.federated_map(fw.jax_computation(to_fixed_point, type_), value)
    sent: Any = member(encoded)
    bounds = [min(2 * _WORD, jnp.iinfo(t.dtype).max) for t in sent]
    totals = fw.federated_secure_sum(encoded, bounds)
    return fw.federated_map(fw.jax_computation(from_fixed_point, sent), totals)


def _first_unit(words: int) -> float:
    return 2.0 ** (20 * words - 32)


def _encode(x: jax.Array, words: int) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        return jnp.stack([jnp.maximum(x, 0), -jnp.minimum(x, 0)])
    x = x.astype(jnp.float64) / _first_unit(words)
    fits = jnp.abs(x) < _WORD
    rest, digits = jnp.where(fits, x, 0), []
    for _ in range(words):  # Each step is exact.
        digits.append(jnp.round(rest))
        rest = (rest - digits[-1]) * _WORD
    return jnp.stack([*(digit + _WORD for digit in digits), fits, ~fits]).astype(jnp.uint64)


def _decode(total: jax.Array, leaf: Any) -> jax.Array:
    if jnp.issubdtype(leaf.dtype, jnp.integer):
        return total[0] - total[1]
    number, *digits = (total[:-2] - total[-2] * _WORD).astype(jnp.int64)
    for place, digit in enumerate(digits, 1):  # from the top, so that what cancels does so exactly
        number = number + digit / float(_WORD**place)
    number = number * _first_unit(len(digits) + 1)
    return jnp.where(total[-1] > 0, jnp.nan, number).astype(leaf.dtype)
