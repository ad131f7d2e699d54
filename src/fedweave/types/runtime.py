"""Unplaced values as the backends hold them: a flat list of leaves.

A tensor is an array (of objects, for text). A sequence is a re-iterable of such lists.
"""

import abc
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from fedweave.errors import FedweaveTypeError
from fedweave.types import tensorflow
from fedweave.types.classes import SequenceType, TensorType, Type
from fedweave.types.values import Leaves, describe, flatten, to_tensor, unflatten


class Rebatched(abc.ABC):
    """Batches that may have been cut from a data set, with rows repeated or left out."""

    @abc.abstractmethod
    def each_row_once(self) -> Iterable[Any]:
        """Batches of the data set's own rows, in their order."""


def each_row_once(batches: Iterable[Any]) -> Iterable[Any]:
    return batches.each_row_once() if isinstance(batches, Rebatched) else batches


class Stream(Rebatched):
    """A user's re-iterable, converted as it is read, so that it need not fit in memory."""

    def __init__(self, source: Iterable[Any], element: Type, path: str) -> None:
        self.source, self.element, self.path = source, element, path

    def __iter__(self) -> Iterator[Leaves]:
        for index, element in enumerate(self.source):
            yield to_leaves(element, self.element, f"{self.path}[{index}]")

    def each_row_once(self) -> "Stream":
        return Stream(each_row_once(self.source), self.element, self.path)


class SizedStream(Stream):
    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]


def to_leaves(value: Any, type_: Type, path: str) -> list[Any]:
    """Checks a Python value against an unplaced type, and converts it."""
    return flatten(value, type_, path, to_leaf)


def to_leaf(value: Any, type_: Type, path: str) -> Any:
    if isinstance(type_, TensorType):
        return to_tensor(value, type_, path)
    assert isinstance(type_, SequenceType)
    if isinstance(value, Iterator):
        raise FedweaveTypeError(
            f"{path}: expected {type_}, found a {type(value).__name__}, which can be read only "
            "once. Pass a list, or an object whose __iter__ starts afresh."
        )
    if not is_collection(value):
        raise FedweaveTypeError(
            f"{path}: expected {type_}, found {describe(value)}. Give a list of the elements."
        )
    if isinstance(value, list | tuple):
        return list(Stream(value, type_.element, path))
    sized = isinstance(value, Sized) and tensorflow.has_length(value, path)
    return (SizedStream if sized else Stream)(value, type_.element, path)


def is_collection(value: Any) -> bool:
    """Whether iterating over `value` gives items, rather than characters, keys or an error."""
    scalar = getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not (scalar or isinstance(value, str | bytes | Mapping))


def to_python(type_: Type, leaves: Iterable[Any]) -> Any:
    """The inverse of `to_leaves`: NumPy values and lists, in the containers of `type_`."""
    return unflatten(type_, map(from_leaf, type_.leaves, leaves))


def from_leaf(type_: Type, leaf: Any) -> Any:
    if isinstance(type_, SequenceType):
        return [to_python(type_.element, element) for element in leaf]
    if isinstance(leaf, str):
        return leaf
    array = np.asarray(leaf)
    return array if array.ndim else array[()]
