"""The bits behind `federated_entropy`.

A call has one secret of 256 bits, from the operating system or from a seed and a step. SHAKE-128
expands it for each draw and client, so no bit depends on the backend, on sharding or on timing.
"""

import hashlib
import math
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedweave.types import Array


@dataclass(frozen=True)
class Entropy:
    secret: bytes = field(default_factory=lambda: os.urandom(32), repr=False)
    is_seeded: bool = False

    @classmethod
    def seeded(cls, seed: int, step: int) -> "Entropy":
        return cls(hashlib.sha256(b"fedweave seed %d step %d" % (seed, step)).digest(), True)

    def at_server(self, draw: int, shape: tuple[Any, ...]) -> Array:
        return self.at_clients(draw, shape, [-1])[0, ...]

    def at_clients(self, draw: int, shape: tuple[Any, ...], positions: Any) -> Array:
        size, prefix = 4 * math.prod(shape), self.secret + b"%d " % draw
        bits = b"".join(hashlib.shake_128(prefix + b"%d" % k).digest(size) for k in positions)
        return np.frombuffer(bits, "<u4").reshape(len(positions), *shape)
