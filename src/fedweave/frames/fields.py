"""The columns of a frame. Each is derived from a client's own rows, and from nothing else."""

import abc
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

import msgspec
import numpy as np

from fedweave.errors import FedweaveValueError
from fedweave.frames.cells import Cells
from fedweave.frames.labels import MISSING, UNLISTED, Labelled, spelled
from fedweave.frames.syntax import shown
from fedweave.names import quoted
from fedweave.types import Array, TensorType

MOST_TERMS = 500  # in a matrix
EXACT, LOOSE = "=", "~"  # Before a label, these say whether its table tells spellings apart.

Piecewise = Callable[[slice], Array]  # a field's values in some of the rows that are kept


class Description(msgspec.Struct, frozen=True, forbid_unknown_fields=True, tag_field="kind"):
    pass


class _Field(Description, frozen=True):
    @property
    @abc.abstractmethod
    def type(self) -> TensorType: ...

    @property
    @abc.abstractmethod
    def expressions(self) -> Iterable[str]: ...

    @abc.abstractmethod
    def read(self, cells: Cells, kept: Array | slice) -> Piecewise: ...


class Codes(_Field, frozen=True, tag="codes"):
    """A category, as its label's position in `levels`. A missing one comes after the last."""

    expression: str
    levels: tuple[str, ...]

    @property
    def type(self) -> TensorType:
        return TensorType("int32", [None])

    @property
    def expressions(self) -> Iterable[str]:
        return [self.expression]

    def read(self, cells: Cells, kept: Array | slice) -> Piecewise:
        places = cells.labels(self.expression).places(self.levels)[kept]
        if (places == UNLISTED).any():
            raise FedweaveValueError(
                f"{quoted(self.expression)} has a label that was not there when they were counted."
            )
        return np.where(places == MISSING, len(self.levels), places).__getitem__


class Matrix(_Field, frozen=True, tag="matrix"):
    """Each column is a product of factors. One is a variable's position, and a level of a category.

    The intercept is the product of none.
    """

    variables: tuple[str | Codes, ...]
    columns: Annotated[
        tuple[tuple[tuple[int, int | None], ...], ...], msgspec.Meta(max_length=MOST_TERMS)
    ]

    def __post_init__(self) -> None:
        if not all(0 <= k < len(self.variables) for column in self.columns for k, _ in column):
            raise ValueError("A column names no variable")

    @staticmethod
    def of(*expressions: str) -> "Matrix":
        """The numbers side by side."""
        return Matrix(expressions, tuple(((k, None),) for k in range(len(expressions))))

    @property
    def type(self) -> TensorType:
        return TensorType("float64", [None, len(self.columns)])

    @property
    def expressions(self) -> list[str]:
        return [each if isinstance(each, str) else each.expression for each in self.variables]

    def name_of(self, factors: Iterable[tuple[int, int | None]]) -> str:
        """Of a column's term, with no level in it."""
        return ":".join(shown(self.expressions[k]) for k, _ in factors)

    def read(self, cells: Cells, kept: Array | slice) -> Piecewise:
        variables = [
            cells.numbers(v)[kept] if isinstance(v, str) else v.read(cells, kept)(slice(None))
            for v in self.variables
        ]

        def piece(rows: slice) -> Array:
            matrix = np.ones((len(self.columns), rows.stop - rows.start))
            for column, factors in zip(matrix, self.columns, strict=True):
                for k, level in factors:
                    column *= variables[k][rows] if level is None else variables[k][rows] == level
            return matrix.T

        return piece


class Spellings(_Field, frozen=True, tag="spellings"):
    """A category's labels as text, after `EXACT` or `LOOSE`. Where `only` is false, it has none."""

    expression: str
    only: str = "True"

    @property
    def type(self) -> TensorType:
        return TensorType("str", [None])

    @property
    def expressions(self) -> Iterable[str]:
        return self.expression, self.only

    @property
    def is_of_times(self) -> bool:
        return self.only != "True"

    def read(self, cells: Cells, kept: Array | slice) -> Piecewise:
        found = cells.labels(self.expression)
        marked = [(EXACT if found.is_exact else LOOSE) + label for label in found.labels]
        codes = np.where(cells.numbers(self.only) == 1, found.codes, MISSING)[kept]
        return np.array([*marked, ""], object)[codes].__getitem__


class FollowUp(_Field, frozen=True, tag="follow-up"):
    """Each row's time at risk, as the columns `entry`, `exit`, `event`, `earlier` and `tied`.

    A row is at risk at the times from position `entry` up to `exit`, and its event is at the last
    of those. `tied` of its client's events share that time, and `earlier` of those stand before it.
    With no `times`, each client has those of its own events.
    """

    duration: str
    event: str
    entry: str | None
    times: tuple[float, ...] | None

    @property
    def type(self) -> TensorType:
        return TensorType("int32", [None, 5])

    @property
    def expressions(self) -> Iterable[str]:
        return filter(None, [self.duration, self.event, self.entry])

    def read(self, cells: Cells, kept: Array | slice) -> Piecewise:
        ends, events = _times(cells, self.duration)[kept], cells.numbers(self.event)[kept] == 1
        starts = _times(cells, self.entry)[kept] if self.entry else np.full(len(ends), -np.inf)
        columns, shared = np.zeros((len(ends), 5), np.int32), np.array(self.times or ())
        for own in _runs(cells.owners[kept]):
            happened = np.flatnonzero(events[own])
            times = np.unique(ends[own][happened]) if self.times is None else shared
            entry, exit_, event, earlier, tied = columns[own].T
            entry[:], exit_[:] = (np.searchsorted(times, t[own], "right") for t in (starts, ends))
            event[:] = events[own]
            happened = happened[np.argsort(exit_[happened], kind="stable")]
            slots = exit_[happened]
            first, last = np.searchsorted(slots, slots), np.searchsorted(slots, slots, "right")
            earlier[happened], tied[happened] = np.arange(len(happened)) - first, last - first
        return columns.__getitem__


Field = Codes | Matrix | Spellings | FollowUp


def _times(cells: Cells, expression: str) -> Array:
    """A `float32` time is the decimal that it prints as, since that is how its label travels."""
    found = cells.value(expression)
    if isinstance(found, Labelled) or found.dtype.kind != "f" or found.dtype == np.float64:
        return cells.numbers(expression)
    distinct, inverse = np.unique(found, return_inverse=True)
    return np.array([float(spelled(time)) for time in distinct])[inverse]


def _runs(owners: Array) -> Iterator[slice]:
    edges = np.flatnonzero(np.diff(owners, prepend=-1, append=-1)).tolist()
    return map(slice, edges, edges[1:])
