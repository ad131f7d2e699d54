"""Exact sums of 64-bit integers over the clients, plain or secure."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

import fedweave as fw
from fedweave.aggregators.vectors import member
from fedweave.types import values


def summed(value: fw.Value, secure: bool) -> fw.Value:
    """A total's magnitude must be below 2**62, which is not checked."""
    if secure:
        return fw.federated_map(_signed, fw.federated_secure_modular_sum(value, np.uint64(2**63)))
    # `federated_sum` would keep two halves of each, to find an overflow, in twice the time.
    return fw.federated_aggregate(value, zeros(member(value)), _added, _added, lambda total: total)


def zeros(type_: fw.Type) -> fw.Value:
    """From a kernel, so that they do not travel in the program."""

    def nothing() -> Any:
        with jax.enable_x64(True):
            return values.build(type_, lambda leaf: jnp.zeros(leaf.shape, leaf.dtype))

    return cast(fw.Value, fw.jax_computation(nothing)())


def _added(one: Any, other: Any) -> Any:
    return jax.tree.map(jnp.add, one, other)


def _signed(totals: Any) -> Any:
    return jax.tree.map(lambda total: total << 1 >> 1, totals)
