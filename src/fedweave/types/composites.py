"""Ragged and sparse arrays: struct containers whose fields must agree with each other.

They may also hold types, Values or tracers, so they are checked when data crosses the border of
a call, and not when they are built.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import tree_util

from fedweave.errors import FedweaveValueError


class Composite(abc.ABC):
    @abc.abstractmethod
    def _mapped(self, change: Callable[[Any, bool], Any]) -> "Composite":
        """Applies `change` to each array, and to whether its number of rows varies."""

    @abc.abstractmethod
    def _check(self, path: str) -> None:
        """Raises unless its fields, which are NumPy values, agree."""


@tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ragged(Composite):
    """Rows of differing lengths. Row `i` runs from `splits[i]` up to `splits[i + 1]`.

    There is a vector of splits for each ragged axis, outermost first. The last one indexes
    `flat_values`, and each other one the rows of the next: `[[1, 2], [], [3]]` is
    `Ragged([1, 2, 3], [[0, 2, 2, 3]])`.
    """

    flat_values: Any
    nested_row_splits: Any

    def __post_init__(self) -> None:
        if isinstance(self.nested_row_splits, list):
            object.__setattr__(self, "nested_row_splits", tuple(self.nested_row_splits))

    def _mapped(self, change: Callable[[Any, bool], Any]) -> "Ragged":
        splits = self.nested_row_splits
        if isinstance(splits, tuple):
            splits = tuple(change(vector, True) for vector in splits)
        return Ragged(change(self.flat_values, True), splits)

    def _check(self, path: str) -> None:
        if not np.ndim(self.flat_values):
            raise _malformed(f"{path}.flat_values", "an array with rows", self.flat_values)
        nested, rows = tree_util.tree_leaves(self.nested_row_splits), len(self.flat_values)
        if not nested or hasattr(self.nested_row_splits, "dtype"):
            expected = "a tuple with a vector of splits for each ragged axis"
            raise _malformed(f"{path}.nested_row_splits", expected, self.nested_row_splits)
        for axis, splits in reversed(list(enumerate(nested))):
            if not (
                _integers(splits, 1)
                and splits[:1].tolist() == [0]
                and splits[-1] == rows
                and np.all(splits[:-1] <= splits[1:])
            ):
                expected = f"a vector of integers that goes from 0 to {rows} and never falls"
                raise _malformed(f"{path}.nested_row_splits[{axis}]", expected, splits)
            rows = len(splits) - 1


@tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Sparse(Composite):
    """An array of `dense_shape` that has `values[i]` at `indices[i]`, and nothing elsewhere."""

    indices: Any
    values: Any
    dense_shape: Any

    def _mapped(self, change: Callable[[Any, bool], Any]) -> "Sparse":
        shape = change(self.dense_shape, False)
        return Sparse(change(self.indices, True), change(self.values, True), shape)

    def _check(self, path: str) -> None:
        indices, shape = self.indices, self.dense_shape
        if not _integers(shape, 1) or np.any(shape < 0):
            raise _malformed(f"{path}.dense_shape", "a vector of sizes", shape)
        if not _integers(indices, 2) or indices.shape[1] != len(shape):
            raise _malformed(f"{path}.indices", f"rows of {len(shape)} integers", indices)
        if np.shape(self.values) != (len(indices),):
            expected = f"a vector of {len(indices)} values, one for each index"
            raise _malformed(f"{path}.values", expected, self.values)
        if len(outside := indices[((indices < 0) | (indices >= shape)).any(axis=1)]):
            expected = f"positions inside the dense_shape {shape.tolist()}"
            raise _malformed(f"{path}.indices", expected, outside[0])


COMPOSITES = frozenset({Ragged, Sparse})


def _integers(array: Any, rank: int) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.ndim == rank


def _malformed(path: str, expected: str, found: Any) -> FedweaveValueError:
    with np.printoptions(threshold=12):
        return FedweaveValueError(f"{path}: expected {expected}, found {found}.")
