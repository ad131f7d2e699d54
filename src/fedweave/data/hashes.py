"""Random numbers that depend only on a seed, a client's id and a position among its rows.

So a client's shuffle and split are the same in any cohort, and at a site that holds it alone.
"""

from typing import Any

import numpy as np

from fedweave.types import Array


def seeds(id_hashes: Array, seed: int) -> Array:
    """One for each client."""
    return mixed(id_hashes + mixed(np.array([int(seed) % 2**64], np.uint64)))


def ranges(counts: Array) -> tuple[Array, Array]:
    """`i` and `j` for every `j` in `range(counts[i])`."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - (np.cumsum(counts) - counts)[index]


def mixed(x: Array) -> Any:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    x = (x + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
