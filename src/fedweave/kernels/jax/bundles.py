"""Many small arrays as a few vectors, for long computations that treat every number alike.

XLA's time to compile grows with the number of operations, whatever their size. So the small leaves
of one dtype are joined, and a large one stays as it is, since joining would copy it. Splitting
costs as much as a few operations on each leaf, so it does not pay for less.
"""

import itertools
import math
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedweave.kernels.jax.fences import fenced
from fedweave.types import Leaves

_SMALL = 1 << 14  # numbers
_MANY = 16  # Fewer leaves than this are not worth joining.


class Bundles:
    """The way to join leaves like these, which have shapes and dtypes."""

    def __init__(self, like: Leaves) -> None:
        self._shapes = [tuple(leaf.shape) for leaf in like]
        small = defaultdict(list)
        for position, (leaf, shape) in enumerate(zip(like, self._shapes, strict=True)):
            if all(isinstance(size, int) for size in shape) and 0 < math.prod(shape) <= _SMALL:
                small[leaf.dtype].append(position)
        joined = [group for group in small.values() if len(group) >= _MANY]
        alone = sorted({*range(len(like))}.difference(*joined))
        self._groups = joined + [[position] for position in alone]

    def join(self, leaves: Leaves) -> list[jax.Array]:
        parts = ([leaves[position] for position in group] for group in self._groups)
        return [_joined(*part) if len(part) > 1 else part[0] for part in parts]

    def split(self, bundles: Leaves) -> list[jax.Array]:
        """The inverse of `join`, in the dtypes of `bundles`."""
        found: dict[int, jax.Array] = {}
        for group, bundle in zip(self._groups, bundles, strict=True):
            shapes = [self._shapes[position] for position in group]
            parts = _split(bundle, shapes) if len(group) > 1 else [bundle.reshape(shapes[0])]
            found.update(zip(group, parts, strict=True))
        return [found[position] for position in range(len(found))]


def bundled(tree: Any) -> list[jax.Array]:
    """All the numbers of a pytree."""
    leaves = jax.tree.leaves(tree)
    return Bundles(leaves).join(leaves)


@jax.jit
def _joined(*leaves: jax.Array) -> jax.Array:
    return jnp.concatenate([lax.reshape(x, [x.size]) for x in leaves])


def _split(bundle: jax.Array, shapes: list[tuple[int, ...]]) -> list[jax.Array]:
    """The offsets are hidden from XLA, which then compiles one kernel for all leaves of a shape."""
    sizes = [*map(math.prod, shapes)]
    offsets = map(np.int32, itertools.accumulate(sizes[:-1], initial=0))
    bundle, *starts = fenced(bundle, *map(jnp.asarray, offsets))
    return [
        lax.dynamic_slice(bundle, [start], [size], allow_negative_indices=False).reshape(shape)
        for start, size, shape in zip(starts, sizes, shapes, strict=True)
    ]
