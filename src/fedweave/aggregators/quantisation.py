"""Stochastic quantisation to evenly spaced levels."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import BoundedAggregator
from fedweave.aggregators.encodings import Clip, Encoded, Encoder
from fedweave.aggregators.lossy import Lossy
from fedweave.errors import require_count, require_number
from fedweave.kernels.jax import norms
from fedweave.types import values


def quantised(bits: int = 8) -> BoundedAggregator:
    """The weighted mean of values that are compressed by stochastic quantisation.

    Each array gets `2**bits` evenly spaced levels from its minimum to its maximum. A number is
    rounded up or down at random, without bias. Inside DP, a value whose norm has grown by rounding
    is scaled back to the norm that it had. A model's state is sent exactly.

    Args:
        bits: The bits that are sent for each number, from 1 to 16.

    Returns:
        An aggregator with no state and no metrics.

    References:
        Suresh et al., "Distributed Mean Estimation with Limited Communication", 2017.
    """
    require_number("bits", require_count("bits", bits), "[1, 16]")
    return Quantised(int(bits))


@dataclass(frozen=True)
class Quantised(Lossy, Encoder):
    bits: int

    def compressed_mean(self, value: fw.Value, weight: fw.Value) -> tuple[Any, dict[str, Any]]:
        type_, message = vectors.member(value), self._send(value, bounded=False)
        return vectors.decoded_mean(message, weight, self._decoder(type_), type_), {}

    def bounded_sum(self, value: fw.Value) -> fw.Value:
        decode = self._decoder(vectors.member(value))
        return vectors.decoded_sum(self._send(value, bounded=True), decode)

    def encoded(self, value: fw.Value, clip: Clip) -> Encoded:
        value = clip(value)
        return Encoded(self._send(value, bounded=True), self._decoder(vectors.member(value)))

    def _send(self, value: fw.Value, bounded: bool) -> fw.Value:
        decode = self._decoder(vectors.member(value))

        def quantise(value: Any, entropy: jax.Array) -> Any:
            leaves = jax.tree.leaves(value)
            keys = jax.random.split(jax.random.wrap_key_data(entropy), len(leaves))
            with jax.enable_x64(True):
                message = [*map(self._encode, leaves, keys)]
                if bounded:
                    rounded_norm = norms.l2_norm(decode(message))
                    factor = norms.clip_factor(rounded_norm, norms.l2_norm(value))
                    message = [part | {"ends": part["ends"] * factor} for part in message]
            return message

        return fw.federated_map(quantise, (value, fw.federated_entropy(fw.CLIENTS)))

    def _encode(self, x: jax.Array, key: jax.Array) -> dict[str, jax.Array]:
        x = x.ravel().astype(jnp.float64)
        ends = jnp.stack([x.min(), x.max()]) if x.size else jnp.zeros(2)
        top = 2**self.bits - 1
        exact = (x - ends[0]) * jnp.where(ends[1] > ends[0], top / (ends[1] - ends[0]), 0)
        levels = jnp.clip(jnp.floor(exact + jax.random.uniform(key, x.shape, jnp.float32)), 0, top)
        shifts = self._shifts()
        rows = jnp.pad(levels.astype(jnp.uint32), (0, -x.size % len(shifts)))
        words = (rows.reshape(-1, len(shifts)) << shifts).sum(axis=1, dtype=jnp.uint32)
        return {"ends": ends, "levels": words}

    def _decoder(self, type_: Any) -> Any:
        top = 2**self.bits - 1

        def tensor(part: Any, leaf: Any) -> jax.Array:
            levels = (part["levels"][:, None] >> self._shifts()) & top
            share = levels.ravel()[: math.prod(leaf.shape)].astype(jnp.float64) / top
            low, high = part["ends"]
            return (low + (high - low) * share).reshape(leaf.shape)

        return lambda message: values.unflatten(type_, [*map(tensor, message, type_.leaves)])

    def _shifts(self) -> jax.Array:
        """Where each of the levels that share a word begins."""
        return jnp.arange(32 // self.bits, dtype=jnp.uint32) * self.bits
