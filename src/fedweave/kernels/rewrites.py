"""Faster forms of the operations that XLA runs slowly on a CPU."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

REWRITES: Mapping[str, Callable[..., jax.Array]] = {}


def rewrite(primitive: Any, args: Any, params: Any) -> jax.Array:
    raise NotImplementedError
