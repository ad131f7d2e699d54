"""Top-k sparsification."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import BoundedAggregator
from fedweave.aggregators.encodings import Clip, Encoded, Encoder
from fedweave.aggregators.lossy import Lossy
from fedweave.errors import require_number
from fedweave.kernels.jax import norms


def top_k(fraction: float) -> BoundedAggregator:
    """The weighted mean of sparsified values: a client sends only its largest numbers.

    They are chosen by magnitude over all of a value's arrays, and sent with their positions. There
    is no error feedback, so what is dropped is lost. A model's state is sent whole.

    Args:
        fraction: The fraction of the numbers to keep, in (0, 1]. At least one is kept.

    Returns:
        An aggregator with no state and no metrics.

    References:
        Aji and Heafield, "Sparse Communication for Distributed Gradient Descent", 2017.
    """
    return TopK(require_number("fraction", fraction, "(0, 1]"))


@dataclass(frozen=True)
class TopK(Lossy, Encoder):
    fraction: float

    def compressed_mean(self, value: fw.Value, weight: fw.Value) -> tuple[Any, dict[str, Any]]:
        message, decode = self._send(value)
        return vectors.decoded_mean(message, weight, decode, vectors.member(value)), {}

    def bounded_sum(self, value: fw.Value) -> fw.Value:
        return vectors.decoded_sum(*self._send(value))

    def encoded(self, value: fw.Value, clip: Clip) -> Encoded:
        return Encoded(*self._send(clip(value)))

    def _send(self, value: fw.Value) -> tuple[fw.Value, Any]:
        size = norms.size(type_ := vectors.member(value))
        count = min(size, max(1, round(self.fraction * size)))

        def sparsify(value: Any) -> Any:
            vector = vectors.ravel(value)
            positions = jax.lax.top_k(jnp.abs(vector), count)[1]
            narrowest = np.min_scalar_type(max(size - 1, 0))
            return {"numbers": vector[positions], "positions": positions.astype(narrowest)}

        def decode(message: Any) -> Any:
            numbers, positions = message["numbers"], message["positions"].astype(jnp.int32)
            return norms.unravel(jnp.zeros(size, numbers.dtype).at[positions].set(numbers), type_)

        return fw.federated_map(fw.jax_computation(sparsify, type_), value), decode
