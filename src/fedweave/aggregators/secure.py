"""The weighted mean, quantised to integers for the secure sum.

A number is sent as `half + round(weight * x / step)`, in `[0, 2 * half]`, so zero is exact.
A secure sum's errors name the field at fault, so the fields that carry checks are named for them.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import SecureAggregator, counted
from fedweave.aggregators.lossy import Lossy
from fedweave.aggregators.quantile import require_norm
from fedweave.errors import FedweaveValueError, require_count, require_number
from fedweave.ir.totals import flat
from fedweave.kernels.jax.bundles import Bundles, bundled
from fedweave.types import values

_WEIGHT_LEVELS = 2**40
_CLIENTS, _WEIGHT = "clients_up_to_max_clients", "weight_from_0_to_max_weight"


def secure(
    bound: float, bits: int = 44, max_weight: float = 2.0**20, max_clients: int | None = None
) -> SecureAggregator:
    """The weighted mean by secure aggregation: the server sees no one client's value or weight.

    Each client rounds its weighted numbers to integers, with a step of

        bound * max_weight / (2**(bits - 1) - 1)

    The integers are sent as `uint32` if the sum over `max_clients` fits that, and otherwise as
    `uint64`. Weights, counts and metrics go through secure sums too. A simulation applies the same
    bounds and rounding, and the cryptography runs only at real sites.

    Args:
        bound: The largest magnitude of a number, before weighting. A larger one saturates at the
            bound, and a NaN becomes zero.
        bits: The precision of a weighted number, from 2 to 52.
        max_weight: The largest weight. A round with a larger or a negative one raises.
        max_clients: The largest cohort. A round with more clients raises. By default, as many as
            fit in `uint32` for up to 24 bits, or else in `uint64`, and at most `2**23`.

    Returns:
        An aggregator whose metric `num_saturated` counts the clients that had a NaN, or a number
            beyond `bound`.

    Raises:
        FedweaveError: If the sum over `max_clients` would need more than 64 bits.

    References:
        Bonawitz et al., "Practical Secure Aggregation for Privacy-Preserving Machine Learning",
        2017.

    Examples:
        >>> aggregator = fw.aggregators.secure(bound=4.0)
        >>> @fw.federated_computation("{float32[2]}@CLIENTS", "{float32}@CLIENTS")
        ... def average(values, weights):
        ...     state = aggregator.initialize(values.type_signature.member)
        ...     return aggregator.aggregate(state, values, weights)[1:]
        >>> result, metrics = average([[1, 0], [3, 40]], [1, 1])  # 40 saturates at 4
        >>> print(result.round(3), metrics["num_saturated"])
        [2. 2.] 1
    """
    require_number("bits", bits := require_count("bits", bits), "[2, 52]")
    if max_clients is None:
        max_clients = min(2 ** ((32 if bits <= 24 else 64) - bits), 2**23)
    require_number("max_clients", require_count("max_clients", max_clients), f"[1, {2**23}]")
    if (needed := bits + (int(max_clients) - 1).bit_length()) > 64:
        raise FedweaveValueError(
            f"A total of {max_clients} clients at {bits} bits needs {needed} bits, and a secure "
            "sum has 64. Lower bits or max_clients."
        )
    bound, max_weight = require_norm("bound", bound), require_norm("max_weight", max_weight)
    return Secure(bound, bits, max_weight, int(max_clients), "uint32" if needed <= 32 else "uint64")


@dataclass(frozen=True)
class Secure(Lossy, SecureAggregator):
    bound: float
    bits: int
    max_weight: float
    max_clients: int
    dtype: str
    secure: ClassVar[bool] = True

    def compressed_mean(self, value: fw.Value, weight: fw.Value) -> tuple[Any, dict[str, Any]]:
        type_ = vectors.member(value)

        def quantise(value: Any, weight: jax.Array) -> Any:
            with jax.enable_x64(True):
                limit = np.asarray(self.max_weight, vectors.result_dtype(weight.dtype))
                allowed = (weight >= 0) & (weight <= limit)
                share = jnp.where(allowed, weight.astype(jnp.float64) / self.max_weight, 0)
                level = jnp.round(jnp.minimum(share, 1) * _WEIGHT_LEVELS)
                sent = self._encode(value, type_, lambda x: jnp.round(x * (level / _WEIGHT_LEVELS)))
                sent[_WEIGHT] = jnp.where(allowed, level, _WEIGHT_LEVELS + 1).astype(jnp.uint64)
                wide = (x.astype(vectors.result_dtype(x.dtype)) for x in bundled(value))
                within = jnp.array([jnp.all(jnp.abs(x) <= self.bound) for x in wide], bool).all()
            return sent, (~within & (weight > 0)).astype(jnp.int32)

        def dequantise(totals: Any) -> Any:
            share = totals[_WEIGHT].astype(jnp.float64) / _WEIGHT_LEVELS
            return vectors.narrow(vectors.divide(self._decode(totals, type_), share), type_)

        sent, saturated = fw.federated_map(quantise, (value, weight))
        totals = fw.federated_secure_sum(sent, self._limits() | {_WEIGHT: _WEIGHT_LEVELS})
        result = fw.federated_map(fw.jax_computation(dequantise, vectors.member(totals)), totals)
        return result, counted(self, "num_saturated", saturated, {})

    def bounded_sum(self, value: fw.Value) -> fw.Value:
        type_ = vectors.member(value)

        def dequantise(totals: Any) -> Any:
            return self._decode(totals, type_)

        def quantise(value: Any) -> Any:
            with jax.enable_x64(True):  # Rounding is towards zero, so that the norm cannot grow.
                return self._encode(value, type_, jnp.trunc)

        sent = fw.federated_map(fw.jax_computation(quantise, type_), value)
        totals = fw.federated_secure_sum(sent, self._limits())
        return fw.federated_map(fw.jax_computation(dequantise, vectors.member(totals)), totals)

    @property
    def _half(self) -> int:
        return 2 ** (self.bits - 1) - 1

    @property
    def _ticket(self) -> int:
        """What each client adds to a count that overflows beyond `max_clients`."""
        return (2**64 - 1) // self.max_clients

    def _limits(self) -> dict[str, int]:
        return {_CLIENTS: self._ticket, "value": 2 * self._half}

    def _encode(self, value: Any, type_: fw.Type, rounded: Any) -> dict[str, Any]:
        def levels(x: jax.Array) -> jax.Array:
            unit = jnp.clip(jnp.nan_to_num(x.astype(jnp.float64)) / self.bound, -1, 1)
            return (rounded(unit * self._half) + self._half).astype(self.dtype)

        return {
            _CLIENTS: jnp.asarray(np.uint64(self._ticket)),
            "value": [*map(levels, Bundles(type_.leaves).join(flat(value, type_)))],
        }

    def _decode(self, totals: Any, type_: fw.Type) -> Any:
        offset = totals[_CLIENTS] // np.uint64(self._ticket) * np.uint64(self._half)

        def number(total: jax.Array) -> jax.Array:
            signed = (total.astype(jnp.uint64) - offset).astype(jnp.int64)
            return signed.astype(jnp.float64) * (self.bound / self._half)

        return values.unflatten(type_, Bundles(type_.leaves).split([*map(number, totals["value"])]))
