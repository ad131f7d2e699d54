"""What the DP aggregators share: the clipped sum, its noise, and the budget for metrics.

- A client's value is zero if its weight is not positive or it is not finite, and is then clipped.
  Nothing else of the weight is used, and the divisor is a public constant.
- `inner.bounded_sum(value)` is a sum to which no client adds a larger norm than its value has,
  with nothing else sent. So the sensitivity is the clip itself, however `inner` rounds.
- Sums stay in float64 until they have their noise.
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

import fedweave as fw
from fedweave.aggregators import fixed_point, vectors
from fedweave.aggregators.base import Aggregator, PrivateAggregator, require_bounded
from fedweave.aggregators.quantile import MOST, require_norm
from fedweave.aggregators.secure import Secure
from fedweave.errors import FedweaveValueError, require_number
from fedweave.language.tracer import require_tracing
from fedweave.privacy import gaussian_noise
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
        return min([MOST, *(x.bound for x in layers(self.inner) if isinstance(x, Secure))])

    @property
    def free_share(self) -> float:
        """What the metrics leave of the round's budget."""
        return 1.0 if self.metrics_clip is None else 1 - self.metrics_share

    def multiplier(self, share: float) -> float:
        return self.noise_multiplier / math.sqrt(share)

    def clipped_sum(self, value: fw.Value, weight: fw.Value, clip: fw.Value | None = None) -> Any:
        """The total before noise, and each client's vote: 1 within the clip, -1 over, 0 absent."""
        if clip is None:  # rounded down, since the noise is scaled to the clip as it was given
            fixed = np.float32(self.clip)
            fixed = fixed if float(fixed) <= self.clip else np.nextafter(fixed, np.float32(0))
            clip = fw.federated_value(fixed, fw.CLIENTS)
        value, vote = fw.federated_map(_clip_for_privacy, (value, weight, clip))
        return require_bounded(self.inner).bounded_sum(value), vote

    def release(self, total: fw.Value, noise: fw.Value, type_: fw.Type) -> fw.Value:
        def add_noise(total: Any, noise: Any) -> Any:
            pairs = zip(jax.tree.leaves(total), jax.tree.leaves(noise), strict=True)
            return vectors.narrow([(x + z) / self.clients_per_round for x, z in pairs], type_)

        return fw.federated_map(add_noise, (total, noise))

    def private_side_sum(self, value: Any) -> fw.Value | None:
        if (limit := self.metrics_clip) is None:
            return None
        self._charge()
        value = value if isinstance(value, fw.Value) else fw.federated_zip(value)
        type_ = vectors.member(value)

        def clip_metrics(value: Any) -> Any:
            with jax.enable_x64(True):
                clipped = vectors.clip(vectors.ravel(value).astype(jnp.float64), limit)[0]
                # On the secure sum's grid already, so that its rounding cannot raise the norm.
                return jnp.trunc(clipped / fixed_point.STEP) * fixed_point.STEP

        def add_noise(total: jax.Array, noise: jax.Array) -> Any:
            noised = jax.tree.leaves(vectors.unravel(total + noise, type_))
            return values.unflatten(type_, [*map(_as_dtype_of, noised, type_.leaves)])

        sent = fw.federated_map(fw.jax_computation(clip_metrics, type_), value)
        total = fixed_point.secure_sum(sent) if is_secure(self.inner) else fw.federated_sum(sent)
        noise = gaussian_noise(vectors.member(total), limit * self.multiplier(self.metrics_share))
        return fw.federated_map(add_noise, (total, noise))

    def _charge(self) -> None:
        trace = require_tracing()
        if (key := (id(self), id(trace))) in _CHARGED:
            raise FedweaveValueError(
                "The budget for metrics covers one side_sum in a round, and this is a second. "
                "Put all the statistics into one struct."
            )
        _CHARGED[key] = trace


@fw.jax_computation
def _clip_for_privacy(value: Any, weight: jax.Array, clip: jax.Array) -> Any:
    value, within = vectors.clip(value, clip)
    value = vectors.kept_if(weight > 0, value)
    return value, jnp.where(weight > 0, jnp.where(within, 1, -1), 0).astype(jnp.int32)


def _as_dtype_of(x: jax.Array, leaf: Any) -> jax.Array:
    return (jnp.round(x) if jnp.issubdtype(leaf.dtype, jnp.integer) else x).astype(leaf.dtype)
