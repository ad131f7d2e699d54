"""The border of a call: Python arguments to leaves, and leaves to Python results."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from fedweave.backends.cohorts import Cohort
from fedweave.backends.columns import CohortColumn, Column, column_of
from fedweave.errors import (
    FedweaveError,
    FedweaveIndexError,
    FedweaveTypeError,
    FedweaveValueError,
)
from fedweave.types import (
    FederatedType,
    Leaves,
    SequenceType,
    TensorType,
    Type,
    is_static,
    require_assignable,
    values,
)
from fedweave.types.runtime import from_leaf, is_collection, to_leaf, to_leaves, to_python


class ClientValues(Sequence[Any]):
    """A result at the clients. It reads like a list, and a later call takes it as it is."""

    def __init__(self, type_: FederatedType, columns: Sequence[Column], count: int) -> None:
        self.type_signature = type_
        self._columns, self._count = columns, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(self._count)[index]]
        if not -self._count <= operator.index(index) < self._count:
            raise FedweaveIndexError(f"There is no client {index} among {self._count}.")
        leaves = (column[index % self._count] for column in self._columns)
        return to_python(self.type_signature.member, leaves)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self._count))

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, list | ClientValues) else False

    def __repr__(self) -> str:
        more = f" and {self._count - 10} more" if self._count > 10 else ""
        return f"{self[:10]}{more}"


class Arguments:
    """The leaves of a Python argument, checked against `type_`, and what they show of clients."""

    def __init__(self, value: Any, type_: Type | None, path: str = "argument") -> None:
        self.leaves: list[Any] = []
        self.num_clients: int | None = None
        self.client_ids: Sequence[str] | None = None
        self._counted = ""
        if type_ is not None:
            values.flatten(value, type_, path, self._add)

    def _add(self, value: Any, type_: Type, path: str) -> Any:
        if not isinstance(type_, FederatedType):
            self.leaves.append(to_leaf(value, type_, path))
            return self.leaves[-1]  # so that `flatten` can check a Ragged or a Sparse
        if not type_.per_client:
            if isinstance(value, Cohort | ClientValues):
                require_assignable(type_, value.type_signature, path)
            self.leaves += to_leaves(value, type_.member, path)
        elif is_collection(value):
            if not (isinstance(value, Sequence | Cohort) or hasattr(value, "shape")):
                value = [*value]  # An iterator has no length.
            self._count(len(value), path)
            self.leaves += self._columns(value, type_.member, path)
        else:
            raise FedweaveTypeError(
                f"{path}: expected {type_}, found {values.describe(value)}. Give a list with an "
                "entry for each client, or a cohort such as data.select(ids).batches(10)."
            )
        return None

    def _count(self, count: int, path: str) -> None:
        if self.num_clients not in (None, count):
            raise FedweaveValueError(
                f"{path} has {count} clients, but {self._counted} has {self.num_clients}. "
                "Give every value at the clients one entry for each client."
            )
        self.num_clients, self._counted = count, path

    def _columns(self, value: Any, member: Type, path: str) -> Sequence[Column]:
        if isinstance(value, Cohort):
            self.client_ids = value.client_ids
            if not isinstance(member, SequenceType):
                require_assignable(member, value.type_signature.member, path)
            elif (order := _leaf_order(value.batch_type, member.element, path)) is not None:
                return [CohortColumn(value, order)]
        elif isinstance(value, ClientValues):
            if (order := _leaf_order(value.type_signature.member, member, path)) is not None:
                return [value._columns[index] for index in order]
        elif isinstance(member, TensorType) and is_static(member):
            stacked = TensorType(member.dtype, (None, *member.shape))
            with contextlib.suppress(FedweaveError):  # One by one, the error names the client.
                return [values.to_tensor(value, stacked, path)]
        members = [to_leaves(each, member, f"{path}[{k}]") for k, each in enumerate(value)]
        return [column_of(t, [own[i] for own in members]) for i, t in enumerate(member.leaves)]


def _leaf_order(source: Type, target: Type, path: str) -> list[int] | None:
    """Where each leaf of `target` is in `source`, or None if they must be converted one by one."""
    if source == target:
        return list(range(len(source.leaves)))
    numbered = values.unflatten(source, range(len(source.leaves)))
    order = values.flatten(numbered, target, path, lambda number, *_: number)
    fit = all(
        isinstance(number, int) and leaf.is_assignable_from(source.leaves[number])
        for number, leaf in zip(order, target.leaves, strict=True)
    )
    return order if fit else None


def to_result(type_: Type, leaves: Leaves, num_clients: Any) -> Any:
    """`num_clients` is called if the result needs it."""
    remaining = iter(leaves)

    def part(own: Type) -> Any:
        if not isinstance(own, FederatedType):
            return from_leaf(own, next(remaining))
        taken = [next(remaining) for _ in own.leaves]
        if not own.per_client:
            return to_python(own.member, taken)
        columns = [
            column_of(leaf, column) if isinstance(column, list) else column
            for leaf, column in zip(own.member.leaves, taken, strict=True)
        ]
        return ClientValues(own, columns, num_clients())

    return values.build(type_, part)
