"""A phase's running totals, which for a large model take more memory than anything else.

Their zeros are kept as single numbers, and each shard adds to a copy of its own, in place.
"""

import ctypes
import functools
import gc
import platform
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedweave.types import Leaves

IN_PLACE_BYTES = 4 << 20  # Smaller totals are not worth a call to copy their zeros.
RELEASE_BYTES = 64 << 20  # Smaller ones are not worth touching fresh pages for.
_COMPACT_BYTES = 1 << 16


def compact(zero: Any) -> Any:
    """An equal array, which takes no memory if it is large and all its bits are zero."""
    if not isinstance(zero, jax.Array) or zero.nbytes < _COMPACT_BYTES:
        return zero
    if np.asarray(zero).reshape(-1).view(np.uint8).any():
        return zero
    return np.broadcast_to(np.zeros((), zero.dtype), zero.shape)


def owned(zeros: Leaves) -> Leaves:
    """A copy that nothing else refers to, so that XLA may write over it."""
    seeds = [x.flat[0] if _is_uniform(x) else x for x in zeros]
    with jax.enable_x64(True):
        return _spread(seeds, tuple(x.shape for x in zeros))


def release_freed_memory() -> None:
    """glibc keeps what each thread has freed, which comes to several copies of a large model."""
    gc.collect(0)  # at which JAX lets go of the NumPy arrays that it has finished reading
    if trim := _malloc_trim():
        trim(0)


@functools.cache
def _malloc_trim() -> Any:
    return ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None


def _is_uniform(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.size > 0 and not any(array.strides)


@functools.partial(jax.jit, static_argnums=1)
def _spread(seeds: Leaves, shapes: Sequence[tuple[int, ...]]) -> Leaves:
    return [jnp.copy(jnp.broadcast_to(x, shape)) for x, shape in zip(seeds, shapes, strict=True)]
