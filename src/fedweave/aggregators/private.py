"""What the DP aggregators share: the clipped sum, its noise, and the budget for metrics.

- A client's value is zero if its weight is not positive. Nothing else of the weight is used, and
  the divisor is a public constant.
- The private operator clips, sums and adds the noise. A built-in `inner` only says how the value
  travels. A user's own gets clipped values, and its `bounded_sum` is taken on trust.
- `noise_multiplier` covers everything that a round releases: the update, the clip's count and the
  metrics. Releases with multipliers `z_i` compose to one with `1 / z**2 = sum(1 / z_i**2)`, so each
  takes a share of `1 / noise_multiplier**2`.
"""

import math
import weakref
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from msgspec.structs import replace

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import Aggregator, PrivateAggregator, require_bounded
from fedweave.aggregators.encodings import encoded
from fedweave.aggregators.quantile import require_norm
from fedweave.aggregators.secure import Secure
from fedweave.errors import FedweaveValueError, require_number
from fedweave.ir.private.mechanisms import OverClients
from fedweave.ir.totals import flat
from fedweave.kernels.jax import norms
from fedweave.language.tracer import require_tracing
from fedweave.privacy import operators
from fedweave.privacy.composition import is_secure, layers
from fedweave.types import values

# The traces in progress in which a layer has spent its budget for metrics, by both their ids.
_CHARGED: weakref.WeakValueDictionary[tuple[int, int], Any] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Private(PrivateAggregator):
    clip: float
    noise_multiplier: float
    clients_per_round: float
    inner: Aggregator
    metrics_clip: float | None
    metrics_share: float

    def __post_init__(self) -> None:
        require_norm("clip", self.clip)
        require_number("noise_multiplier", self.noise_multiplier, "[0, inf)")
        require_number("clients_per_round", self.clients_per_round)
        require_number("metrics_share", self.metrics_share, "(0, 1)")
        if self.metrics_clip is not None:
            require_norm("metrics_clip", self.metrics_clip)
        for layer in layers(self.inner):
            self._require_safe(layer)

    def _require_safe(self, layer: Aggregator) -> None:
        require_bounded(layer)
        if isinstance(layer, Secure) and layer.bound < self.clip:
            raise FedweaveValueError(
                f"secure's bound of {layer.bound} is below the clip of {self.clip}, and DP would "
                "hide the saturation. Raise the bound to the clip."
            )
        if isinstance(layer, Secure) and layer.max_clients < self.clients_per_round:
            raise FedweaveValueError(
                f"secure has room for {layer.max_clients} clients, and clients_per_round is "
                f"{self.clients_per_round}. Raise max_clients."
            )

    @property
    def greatest_clip(self) -> float:
        """The clip beyond which a secure sum would saturate."""
        return min([norms.MOST, *(x.bound for x in layers(self.inner) if isinstance(x, Secure))])

    @property
    def free_share(self) -> float:
        """What the metrics leave of the round's budget."""
        return 1.0 if self.metrics_clip is None else 1 - self.metrics_share

    def multiplier(self, share: float) -> float:
        return self.noise_multiplier / math.sqrt(share)

    def noisy_sum(
        self,
        value: fw.Value,
        clip: float | fw.Value,
        mechanism: OverClients,
        tree: fw.Value | None = None,
    ) -> tuple[fw.Value, fw.Value]:
        """The noisy total of the `present` values, and the next tree. `clip` is at the server."""

        def clipped(value: fw.Value) -> fw.Value:
            return fw.federated_map(_clipped, (value, _at_clients(clip)))

        if (sent := encoded(self.inner, value, clipped)) is None:
            total = require_bounded(self.inner).bounded_sum(clipped(value))
            return operators.noised(total, clip, mechanism, tree)
        mechanism = replace(mechanism, grid=sent.grid)
        return operators.private_sum(sent.message, clip, mechanism, sent.decode, tree)

    def side_total(self, value: fw.Value, clip: float, multiplier: float) -> fw.Value:
        """A noisy sum that is as secure as `inner`, and is not compressed."""
        grid = operators.FINE_GRID if is_secure(self.inner) else None
        return operators.private_sum(value, clip, OverClients(multiplier, grid=grid))[0]

    def mean_of(self, total: fw.Value, type_: fw.Type) -> fw.Value:
        def divide(total: Any) -> Any:
            return vectors.narrow([x / self.clients_per_round for x in flat(total, type_)], type_)

        return fw.federated_map(fw.jax_computation(divide, vectors.member(total)), total)

    def private_side_sum(self, value: Any) -> fw.Value | None:
        if self.metrics_clip is None:
            return None
        self._charge()
        value = value if isinstance(value, fw.Value) else fw.federated_zip(value)
        type_ = vectors.member(value)

        def join_metrics(value: Any) -> jax.Array:
            with jax.enable_x64(True):
                return vectors.ravel(value).astype(jnp.float64)

        def split_metrics(total: jax.Array) -> Any:
            parts = jax.tree.leaves(norms.unravel(total, type_))
            return values.unflatten(type_, [*map(_as_dtype_of, parts, type_.leaves)])

        joined = fw.federated_map(fw.jax_computation(join_metrics, type_), value)
        total = self.side_total(joined, self.metrics_clip, self.multiplier(self.metrics_share))
        return fw.federated_map(split_metrics, total)

    def _charge(self) -> None:
        trace = require_tracing()
        if (key := (id(self), id(trace))) in _CHARGED:
            raise FedweaveValueError(
                "The budget for metrics covers one side_sum in a round, and this is a second. "
                "Put all the statistics into one struct."
            )
        _CHARGED[key] = trace


def present(value: fw.Value, weight: fw.Value) -> fw.Value:
    """`value` in floats, or zero where its weight is not positive."""
    return fw.federated_map(_if_weighted, (value, weight))


@fw.jax_computation
def _if_weighted(value: Any, weight: jax.Array) -> Any:
    floats = jax.tree.map(lambda x: x.astype(norms.result_dtype(x.dtype)), value)
    return norms.kept_if(weight > 0, floats)


@fw.jax_computation
def _clipped(value: Any, clip: jax.Array) -> Any:
    return norms.clip(value, clip)[0]


def _at_clients(clip: float | fw.Value) -> fw.Value:
    if isinstance(clip, fw.Value):
        return fw.federated_broadcast(clip)
    fixed = np.float32(clip)  # rounded down, since the noise is scaled to the clip as it was given
    fixed = fixed if float(fixed) <= clip else np.nextafter(fixed, np.float32(0))
    return fw.federated_value(fixed, fw.CLIENTS)


def _as_dtype_of(x: jax.Array, leaf: Any) -> jax.Array:
    return (jnp.round(x) if jnp.issubdtype(leaf.dtype, jnp.integer) else x).astype(leaf.dtype)
