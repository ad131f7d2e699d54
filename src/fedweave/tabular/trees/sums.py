"""Exact sums of 64-bit integers over the clients, plain or secure."""

from typing import Any

import jax
import numpy as np

import fedweave as fw


def summed(value: fw.Value, secure: bool) -> fw.Value:
    """A secure total is the plain one, as long as its magnitude is below 2**62."""
    if not secure:
        return fw.federated_sum(value)

    def signed(totals: Any) -> Any:
        return jax.tree.map(lambda total: total << 1 >> 1, totals)

    return fw.federated_map(signed, fw.federated_secure_modular_sum(value, np.uint64(2**63)))
