"""Gaussian noise in which every value has secret bits of its own.

A JAX key holds 64 bits at most, so whoever guessed it could subtract all the noise that it gave.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.errors import FedweaveTypeError, require_number
from fedweave.kernels.jax.bundles import Bundles
from fedweave.types import Placement, is_static, values


def gaussian_noise(
    type_: Any, stddev: float | fw.Value, placement: Placement = fw.SERVER
) -> fw.Value:
    """Draws fresh Gaussian noise for differential privacy, while a computation is traced.

    Each number comes from 53 bits of `federated_entropy` of its own, and never from a JAX key. Add
    the noise in `float64` and narrow the sum afterwards, so that it covers the data's low bits too.

    Args:
        type_: The structure and shapes of the noise: anything that `fw.to_type` takes.
        stddev: The standard deviation: a number, or a scalar `Value` at `placement`.
        placement: Where the noise is drawn.

    Returns:
        The noise at `placement`, in `float64` whatever the dtypes of `type_`.

    Raises:
        FedweaveError: If `type_` has a placement or an unknown size.

    Examples:
        >>> @fw.federated_computation
        ... def noise():
        ...     return fw.privacy.gaussian_noise("float32[3]", stddev=2.0)
        >>> print(noise.type_signature.result)
        float64[3]@SERVER
    """
    type_ = fw.to_type(type_)
    if not is_static(type_):
        raise FedweaveTypeError(f"Noise needs unplaced numbers of a known shape, got {type_}.")
    tensors: Any = type_.leaves
    bits = [fw.federated_entropy(placement, (2, math.prod(leaf.shape))) for leaf in tensors]
    bundles = Bundles(tensors)

    def gaussian_noise(bits: Any, stddev: Any) -> Any:
        with jax.enable_x64(True):
            high, low = (bundles.join([words[k] for words in bits]) for k in range(2))
            drawn = [stddev * _standard_normal(*words) for words in zip(high, low, strict=True)]
            return values.unflatten(type_, bundles.split(drawn))

    if not isinstance(stddev, fw.Value):
        number = require_number("stddev", stddev, "[0, inf)")
        stddev = fw.federated_value(fw.to_value(number, "float64"), placement)
    return fw.federated_map(gaussian_noise, (bits, stddev))


def _standard_normal(high: jax.Array, low: jax.Array) -> jax.Array:
    # An odd multiple of 2**-53 in (-1, 1): exact, symmetric, and never at an end.
    odd = (high.astype(jnp.float64) - 2.0**31) * 2.0**22 + (low >> 10 | 1).astype(jnp.float64)
    return math.sqrt(2) * jax.lax.erf_inv(odd * 2.0**-53)
