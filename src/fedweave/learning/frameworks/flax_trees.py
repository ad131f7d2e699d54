"""Flax's nested variables as arrays by dotted names. A box around an array adds nothing to one."""

from collections.abc import Iterable
from typing import Any

import jax

from fedweave.errors import FedweaveValueError
from fedweave.learning.frameworks.traced import Arrays


def arrays_of(tree: Any) -> Arrays:
    leaves = jax.tree.leaves_with_path(tree)
    arrays = {_name(path): leaf for path, leaf in leaves}
    if len(arrays) < len(leaves):
        raise FedweaveValueError("Two arrays have the same name. Take the dots out of their keys.")
    return arrays


def with_arrays(tree: Any, arrays: Arrays) -> Any:
    """A copy, in new containers and boxes."""
    return jax.tree.map_with_path(lambda path, x: arrays.get(_name(path), x), tree)


def dotted(parts: Iterable[Any]) -> str:
    return ".".join(map(str, parts))


def _name(path: Any) -> str:
    steps = tuple(step for step in path if step != jax.tree_util.GetAttrKey("value"))
    return jax.tree_util.keystr(steps, simple=True, separator=".")
