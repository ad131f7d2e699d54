"""Names for a Keras model's weights that are the same each time it is built.

Keras numbers what has no name with counters that all models share. So `dense_7` and `dense_8` are
numbered again here, as `dense` and `dense_1`: what they are in the first model of a process.
"""

import collections
import re
from collections.abc import Iterable
from typing import Any


def paths_of(weights: Iterable[Any], layers: Iterable[Any]) -> dict[str, Any]:
    """Each weight by its `path`, numbered afresh. A path that repeats gains a number too."""
    weights = [*weights]
    again = _renumbered(
        [(layer.name, type(layer).__name__) for layer in layers]
        + [(weight.name, "variable") for weight in weights]
    )
    found: dict[str, Any] = {}
    for weight in weights:
        stem, repeats = "/".join(again.get(part, part) for part in weight.path.split("/")), 0
        while (path := _numbered(stem, repeats)) in found:
            repeats += 1
        found[path] = weight
    return found


def _renumbered(names: list[tuple[str, str]]) -> dict[str, str]:
    """A new name for each name that is its class's, with or without a number."""
    numbers = collections.defaultdict(set)
    for name, kind in names:
        parts = re.fullmatch(r"(.+?)(?:_([1-9]\d*))?", name)
        if parts and parts[1].replace("_", "") == kind.replace("_", "").lower():
            numbers[parts[1]].add(int(parts[2] or 0))
    return {
        _numbered(stem, number): _numbered(stem, rank)
        for stem, taken in numbers.items()
        for rank, number in enumerate(sorted(taken))
    }


def _numbered(stem: str, number: int) -> str:
    return f"{stem}_{number}" if number else stem
