"""A store for the states of a population of clients, of which each round sees a few.

Each leaf of the state is one array, with a row for each client that has been put. What goes in and
what comes out are copies, and a call that is refused changes nothing.
"""

import collections
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import fedweave as fw
from fedweave.backends.arguments import Arguments, ClientValues
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.language.learning_process import LearningProcess
from fedweave.types import TEXT, Array, is_static, leaf_paths, values
from fedweave.types.runtime import to_leaves

_IDS = "client_ids"


class ClientStates:
    """Stores each client's state between rounds, by client id, for `scaffold` or `fed_per`.

    A client that was never put has what the process's `initialize_client` gave, and takes no
    memory. `len` and `in` go by the clients that have been put.

    Args:
        process: A process that has `initialize_client`.

    Raises:
        FedweaveError: If the process keeps no state at its clients.

    Examples:
        >>> data = fw.data.ClientData.from_arrays({"y": [1.0, 2.0, 6.0]}, clients=["a", "b", "c"])
        >>> model = fw.learning.Model(0.0, lambda w, batch: (w - batch["y"]) ** 2, data.batch_type)
        >>> process = fw.learning.scaffold(model, optax.sgd(0.1), num_clients=3)
        >>> state, store, ids = process.initialize(), fw.learning.ClientStates(process), ["a", "c"]
        >>> state, metrics, after = process.next(state, data.select(ids).batches(1), store.get(ids))
        >>> store.put(ids, after)
        >>> store.client_ids
        ['a', 'c']
    """

    def __init__(self, process: LearningProcess) -> None:
        if (initialize := getattr(process, "initialize_client", None)) is None:
            raise FedweaveTypeError(
                f"ClientStates needs a process with initialize_client, got {process!r}. "
                "One that keeps nothing at its clients needs no store."
            )
        type_ = initialize.type_signature.result
        if isinstance(type_, fw.FederatedType) and not type_.per_client:
            type_ = type_.member
        if not all(is_static(leaf) and leaf.dtype != TEXT for leaf in type_.leaves):
            raise FedweaveTypeError(
                f"initialize_client must give unplaced numbers of fixed shapes, got {type_}."
            )
        self._type, self._names = fw.at_clients(type_), list(leaf_paths(type_, "state"))
        self._first = [np.array(leaf) for leaf in to_leaves(initialize(), type_, "state")]
        self._rows: dict[str, int] = {}
        self._columns = self._blank(0)

    @property
    def client_ids(self) -> list[str]:
        """The clients that have been put, the earliest first."""
        return list(self._rows)

    def get(self, ids: Iterable[Any]) -> Sequence[Any]:
        """Reads the states of a cohort.

        Args:
            ids: The clients' ids, in the cohort's order, each at most once.

        Returns:
            Copies of their states, as a sequence that the process's `next` takes.
        """
        rows = np.array([self._rows.get(name, -1) for name in distinct(ids)], np.intp)
        found, seen = self._blank(len(rows)), rows >= 0
        for target, column, first in zip(found, self._columns, self._first, strict=True):
            target[seen], target[~seen] = column[rows[seen]], first
        return ClientValues(self._type, found, len(rows))

    def put(self, ids: Iterable[Any], states: Sequence[Any]) -> None:
        """Stores copies of a cohort's states.

        Args:
            ids: The clients' ids, in the cohort's order, each at most once.
            states: The client states that the process's `next` gave.

        Raises:
            FedweaveError: If an id repeats, or the states do not fit. Nothing is then stored.
        """
        names, given = distinct(ids), Arguments(states, self._type, "states")
        if given.num_clients != len(names):
            raise FedweaveValueError(
                f"There are {len(names)} ids and {given.num_clients} states. "
                "Give put the same ids as the round's get."
            )
        self._write(names, given.leaves)

    def to_arrays(self) -> dict[str, Array]:
        """Copies the whole store to numeric arrays, as for a checkpoint.

        Returns:
            `"client_ids"`, as the bytes of a JSON list, and for each array of the state, one with a
                row for each client.
        """
        ids = np.frombuffer(json.dumps(self.client_ids).encode(), np.uint8).copy()
        rows = (column[: len(self)].copy() for column in self._columns)
        return {_IDS: ids, **dict(zip(self._names, rows, strict=True))}

    @classmethod
    def from_arrays(cls, process: LearningProcess, arrays: Mapping[str, Any]) -> "ClientStates":
        """Restores a store. It is the inverse of `to_arrays`.

        Args:
            process: The process whose client states these are.
            arrays: What `to_arrays` gave.

        Returns:
            A new store.

        Raises:
            FedweaveError: If the arrays are damaged, or of another process.
        """
        store = cls(process)
        if odd := {_IDS, *store._names}.symmetric_difference(arrays):
            raise FedweaveValueError(
                f"These arrays do not match this process's client states: {sorted(odd)} "
                "is in one and not in the other."
            )
        try:
            ids = json.loads(np.asarray(arrays[_IDS]).tobytes())
        except (ValueError, RecursionError):
            ids = None
        if not (isinstance(ids, list) and all(isinstance(name, str) for name in ids)):
            raise FedweaveValueError(f"{_IDS} is damaged: expected the bytes of a JSON list.")
        columns = [
            values.to_tensor(arrays[name], fw.TensorType(x.dtype, (len(ids), *x.shape)), name)
            for name, x in zip(store._names, store._first, strict=True)
        ]
        store._write(distinct(ids), columns)
        return store

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, client_id: Any) -> bool:
        return str(client_id) in self._rows

    def __repr__(self) -> str:
        return f"<ClientStates: {len(self)} clients of {self._type.member}>"

    def _write(self, names: list[str], columns: Sequence[Any]) -> None:
        used, new = len(self), [name for name in names if name not in self._rows]
        if self._columns and used + len(new) > len(self._columns[0]):
            # The spare rows are never touched, so they take no memory.
            grown = self._blank(max(used + len(new), 2 * used))
            for target, column in zip(grown, self._columns, strict=True):
                target[:used] = column[:used]
            self._columns = grown
        self._rows.update(zip(new, range(used, used + len(new)), strict=True))
        rows = np.array([self._rows[name] for name in names], np.intp)
        for target, column in zip(self._columns, columns, strict=True):
            target[rows] = column

    def _blank(self, rows: int) -> list[Array]:
        return [np.empty((rows, *leaf.shape), leaf.dtype) for leaf in self._first]


def distinct(ids: Iterable[Any]) -> list[str]:
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        raise FedweaveTypeError(f"ids must be a list of client ids, got {ids!r}.")
    names = list(map(str, ids))
    if len(set(names)) < len(names):
        [(name, count)] = collections.Counter(names).most_common(1)
        raise FedweaveValueError(
            f"The client {name!r} is in this cohort {count} times, and only one of its states "
            "could be kept. Sample without replacement."
        )
    return names
