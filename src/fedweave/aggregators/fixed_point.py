"""A secure sum of statistics whose range nobody has declared.

A float is sent as two limbs, the nearest multiple of 256 and the rest, which cover magnitudes below
2**48 in steps of 2**-32. Each is offset, so that no total tells the negative numbers from the
others. A float outside that range makes its total NaN. An integer is sent as its positive and its
negative part, so that a total which does not fit raises, as does one integer above 2**41.
"""

from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators.vectors import member
from fedweave.types import values

_LIMB, _UNIT = 2**40, 2.0**8
STEP = _UNIT / _LIMB


def secure_sum(value: Any) -> fw.Value:
    """What `federated_sum` gives, with no client's numbers shown to the server."""
    value = value if isinstance(value, fw.Value) else fw.federated_zip(value)
    type_ = member(value)

    def to_fixed_point(value: Any) -> Any:
        with jax.enable_x64(True):
            return [_encode(x) for x in values.flatten(value, type_, "value", lambda x, *_: x)]

    def from_fixed_point(totals: Any) -> Any:
        with jax.enable_x64(True):
            return values.unflatten(type_, [*map(_decode, totals, type_.leaves)])

    encoded = fw.federated_map(fw.jax_computation(to_fixed_point, type_), value)
    sent: Any = member(encoded)
    bounds = [min(2 * _LIMB, jnp.iinfo(t.dtype).max) for t in sent]
    totals = fw.federated_secure_sum(encoded, bounds)
    return fw.federated_map(fw.jax_computation(from_fixed_point, sent), totals)


def _encode(x: jax.Array) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        return jnp.stack([jnp.maximum(x, 0), -jnp.minimum(x, 0)])
    x = x.astype(jnp.float64) / _UNIT
    fits = jnp.abs(x) < _LIMB
    x = jnp.where(fits, x, 0)
    high, low = jnp.round(x), jnp.round((x - jnp.round(x)) * _LIMB)
    return jnp.stack([high + _LIMB, low + _LIMB, fits, ~fits]).astype(jnp.uint64)


def _decode(total: jax.Array, leaf: Any) -> jax.Array:
    if jnp.issubdtype(leaf.dtype, jnp.integer):
        return total[0] - total[1]
    high, low = (total[:2] - total[2] * _LIMB).astype(jnp.int64)
    return jnp.where(total[3] > 0, jnp.nan, (high + low / _LIMB) * _UNIT).astype(leaf.dtype)
