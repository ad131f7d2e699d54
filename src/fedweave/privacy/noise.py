"""Gaussian noise as a value of its own, for a mechanism that the private operators do not cover."""

from typing import Any

import jax

import fedweave as fw
from fedweave.errors import FedweaveTypeError, require_number
from fedweave.ir.private import gaussian
from fedweave.types import Placement, is_static, values


def gaussian_noise(
    type_: Any, stddev: float | fw.Value, placement: Placement = fw.SERVER
) -> fw.Value:
    """Draws fresh Gaussian noise for differential privacy, while a computation is traced.

    Each number comes from 53 bits of `federated_entropy` of its own, and never from a JAX key. Add
    the noise in `float64` and narrow the sum afterwards, so that it covers the data's low bits too.
    `verify` cannot tell what such noise protects, so prefer `sum_over_clients` where it will do.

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
    bits = [fw.federated_entropy(placement, gaussian.entropy_for(t).shape) for t in tensors]  # type: ignore[arg-type]

    def gaussian_noise(bits: Any, stddev: Any) -> Any:
        with jax.enable_x64(True):
            return values.unflatten(type_, gaussian.noise_like(tensors, bits, stddev))

    if not isinstance(stddev, fw.Value):
        number = require_number("stddev", stddev, "[0, inf)")
        stddev = fw.federated_value(fw.to_value(number, "float64"), placement)
    return fw.federated_map(gaussian_noise, (bits, stddev))
