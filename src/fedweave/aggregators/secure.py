"""The weighted mean, quantised to integers for the secure sum.

A secure sum's errors name the field at fault, so the weight's field is named for its check.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import SecureAggregator, counted
from fedweave.aggregators.encodings import Clip, Encoded, Encoder
from fedweave.aggregators.lossy import Lossy
from fedweave.aggregators.quantile import require_norm
from fedweave.errors import require_count, require_number
from fedweave.ir.private.grid import GridCode
from fedweave.ir.private.mechanisms import Grid
from fedweave.ir.totals import flat
from fedweave.kernels.jax import norms
from fedweave.kernels.jax.bundles import bundled
from fedweave.types import values

_WEIGHT_LEVELS = 2**40
_WEIGHT = "weight_from_0_to_max_weight"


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
    bound, max_weight = require_norm("bound", bound), require_norm("max_weight", max_weight)
    Grid(bits, int(max_clients))  # which raises if the total does not fit
    return Secure(bound, bits, max_weight, int(max_clients))


@dataclass(frozen=True)
class Secure(Lossy, SecureAggregator, Encoder):
    bound: float
    bits: int
    max_weight: float
    max_clients: int
    secure: ClassVar[bool] = True

    @property
    def grid(self) -> Grid:
        return Grid(self.bits, self.max_clients, self.bound)

    def compressed_mean(self, value: fw.Value, weight: fw.Value) -> tuple[Any, dict[str, Any]]:
        type_ = vectors.member(value)
        code = GridCode(self.grid, type_.leaves)

        def quantise(value: Any, weight: jax.Array) -> Any:
            with jax.enable_x64(True):
                limit = np.asarray(self.max_weight, norms.result_dtype(weight.dtype))
                allowed = (weight >= 0) & (weight <= limit)
                share = jnp.where(allowed, weight.astype(jnp.float64) / self.max_weight, 0)
                level = jnp.round(jnp.minimum(share, 1) * _WEIGHT_LEVELS)
                scale = level / _WEIGHT_LEVELS
                sent = code.encode(flat(value, type_), self.bound, lambda x: jnp.round(x * scale))
                sent[_WEIGHT] = jnp.where(allowed, level, _WEIGHT_LEVELS + 1).astype(jnp.uint64)
                wide = (x.astype(norms.result_dtype(x.dtype)) for x in bundled(value))
                within = jnp.array([jnp.all(jnp.abs(x) <= self.bound) for x in wide], bool).all()
            return sent, (~within & (weight > 0)).astype(jnp.int32)

        def dequantise(totals: Any) -> Any:
            share = totals[_WEIGHT].astype(jnp.float64) / _WEIGHT_LEVELS
            return vectors.narrow(vectors.divide(code.decode(totals, self.bound), share), type_)

        sent, saturated = fw.federated_map(quantise, (value, weight))
        totals = fw.federated_secure_sum(sent, code.limits | {_WEIGHT: _WEIGHT_LEVELS})
        result = fw.federated_map(fw.jax_computation(dequantise, vectors.member(totals)), totals)
        return result, counted(self, "num_saturated", saturated, {})

    def bounded_sum(self, value: fw.Value) -> fw.Value:
        type_ = vectors.member(value)
        code = GridCode(self.grid, type_.leaves)

        def dequantise(totals: Any) -> Any:
            return values.unflatten(type_, code.decode(totals, self.bound))

        def quantise(value: Any) -> Any:
            with jax.enable_x64(True):
                return code.encode(flat(value, type_), self.bound)

        sent = fw.federated_map(fw.jax_computation(quantise, type_), value)
        totals = fw.federated_secure_sum(sent, code.limits)
        return fw.federated_map(fw.jax_computation(dequantise, vectors.member(totals)), totals)

    def encoded(self, value: fw.Value, clip: Clip) -> Encoded:
        return Encoded(value, grid=self.grid)
