"""Flax's nested variables as arrays by dotted names. A `Variable` box adds nothing to a name."""

from collections.abc import Iterable
from typing import Any

import jax

from fedweave.learning.frameworks.traced import Arrays
from fedweave.learning.weights import by_unique_name


def arrays_of(tree: Any) -> Arrays:
    return by_unique_name((_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree))


def with_arrays(tree: Any, arrays: Arrays) -> Any:
    """A copy, in new containers and boxes."""
    return jax.tree.map_with_path(lambda path, x: arrays.get(_name(path), x), tree)


def dotted(parts: Iterable[Any]) -> str:
    return ".".join(map(str, parts))


def _name(path: Any) -> str:
    steps = tuple(step for step in path if step != jax.tree_util.GetAttrKey("value"))
    return jax.tree_util.keystr(steps, simple=True, separator=".")
