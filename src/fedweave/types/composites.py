"""Ragged and sparse arrays: struct containers whose fields must agree with each other.

They may also hold types, Values or tracers, so they are checked when data crosses the border of
a call, and not when they are built.

Each has `_check(path)`, which raises unless its NumPy fields agree, and `_mapped(change)`, which
applies `change` to each array and to whether its number of rows varies.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import tree_util

from fedweave.errors import FedweaveValueError


@tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    """An array whose rows differ in length, held as flat values and the places where rows split.

    It goes wherever a struct does, except into a sum, mean, minimum, maximum or `+`. Its fields
    are checked against each other when it is passed to a computation.

    Attributes:
        flat_values: The values of all rows, one row after another.
        nested_row_splits: A vector of integers for each ragged axis, outermost first. Row `i` runs
            from `splits[i]` up to `splits[i + 1]`. The last vector indexes `flat_values`, and each
            other one the rows of the next.

    Examples:
        >>> rows = fw.Ragged([1, 2, 3], [[0, 2, 2, 3]])  # [[1, 2], [], [3]]
        >>> print(fw.infer_type(rows))
        <flat_values=int32[?],nested_row_splits=<int32[?]>>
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
                expected = f"a vector of integers that goes from 0 to {rows} and never decreases"
                raise _malformed(f"{path}.nested_row_splits[{axis}]", expected, splits)
            rows = len(splits) - 1


@tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Sparse:
    """A sparse array in coordinate (COO) form. It may be used wherever a `Ragged` may.

    Attributes:
        indices: A row of integers for each value, with a column for each axis. Rows may repeat,
            and stand in any order.
        values: A vector of the values that are present.
        dense_shape: The size of each axis. Every index lies inside it.

    Examples:
        >>> print(fw.infer_type(fw.Sparse([[0], [3]], [5.0, 7.0], [4])))
        <indices=int32[?,1],values=float32[?],dense_shape=int32[1]>
    """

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
