"""A data set whose rows belong to clients."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fedweave.backends.cohorts import Batches, Cohort
from fedweave.data.arrays import client_ids, columns_of, positions
from fedweave.data.batching import BatchedCohort, Batching
from fedweave.data.schema import Schema
from fedweave.data.store import Store, piece_rows, pieces_of
from fedweave.errors import FedweaveKeyError, FedweaveTypeError, FedweaveValueError
from fedweave.types import Array, StructType, Type, leaf_paths, values


class ClientData:
    """Rows, grouped by client. `data[id]` is one client's, and `select` gives several clients'.

    The data's *row order* is client by client, as in `client_ids`, with each one's rows as given.
    """

    def __init__(
        self, store: Store, clients: Array | None = None, schema: Schema | None = None
    ) -> None:
        self._store = store
        self.schema = schema  # how its table was read, if it came from one
        self._clients = np.arange(len(store.ids)) if clients is None else clients

    @classmethod
    def from_arrays(
        cls, arrays: Any, clients: Any, dtypes: Mapping[str, Any] | None = None
    ) -> "ClientData":
        """Copies a dict, or any container, of columns. `clients` names the owner of each row.

        Floats become `float32`, and integers `int32` where they fit, unless `dtypes` says otherwise
        for that column.
        """
        ids, owners = client_ids(clients)
        batch_type, sources = columns_of(arrays, len(owners), dtypes or {})
        return cls(Store.grouped(batch_type, sources, ids, owners))

    @cached_property
    def client_ids(self) -> list[str]:
        """In sorted order, or for a selection in the order given."""
        return self._store.ids[self._clients].tolist()

    @property
    def batch_type(self) -> Type:
        return self._store.batch_type

    @property
    def sizes(self) -> Array:
        """How many rows each of `client_ids` has. It may be none."""
        return self._store.sizes[self._clients]

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the clients, the columns' names and types, and every value."""
        store = self._store
        about = json.dumps([str(self.batch_type), self.client_ids, self.sizes.tolist()])
        digests = [hashlib.sha256() for _ in store.columns]
        for piece in pieces_of(self.batch_type, store.columns, store.rows_of(self._clients)):
            for digest, rows in zip(digests, piece, strict=True):
                if rows.dtype == object:
                    digest.update(json.dumps(rows.tolist())[1:-1].encode() + b", ")
                else:
                    digest.update(rows.tobytes())
        return hashlib.sha256(about.encode() + b"".join(d.digest() for d in digests)).hexdigest()

    def column(self, name: str | int) -> Any:
        """A copy of one column, in row order."""
        return self._column(name, self._store.rows_of(self._clients))

    def map(
        self, fn: Callable[[Any], Any], dtypes: Mapping[str, Any] | None = None
    ) -> "ClientData":
        """The same clients, with the columns that `fn` makes from a batch of NumPy columns.

        `fn` runs now, on pieces that ignore the clients' borders, and must give a row for each row.
        Its results get their dtypes as in `from_arrays`.
        """
        store = self._store
        clients, selection = np.unique(self._clients, return_inverse=True)
        rows = store.rows_of(clients)

        def mapped(rows: Array) -> tuple[Type, list[Array]]:
            batch = values.unflatten(self.batch_type, [column[rows] for column in store.columns])
            return columns_of(fn(batch), len(rows), dtypes or {}, "the function was given")

        batch_type, _ = mapped(rows[:64])
        step = min(piece_rows(self.batch_type), piece_rows(batch_type))

        def pieces() -> Iterator[list[Array]]:
            for start in range(0, len(rows), step):
                found, piece = mapped(rows[start : start + step])
                if leaf_paths(found, "") != leaf_paths(batch_type, ""):
                    raise FedweaveTypeError(
                        f"The function gave {batch_type} for some rows, and {found} for others."
                    )
                yield piece

        result = Store.filled(batch_type, store.ids[clients], store.sizes[clients], pieces())
        return ClientData(result, selection)

    def take(
        self, rows: Any, clients: Any = None, ids: Sequence[str] | None = None
    ) -> "ClientData":
        """A copy of the rows at these positions in row order, or where this mask is true.

        Every client stays, even with no rows, unless `clients` names each row's new owner.
        With `ids`, `clients` holds positions in that list, and all of `ids` are clients.
        """
        store = self._store
        rows = store.rows_of(self._clients)[positions(rows, int(self.sizes.sum()), "rows")]
        selection = None
        if clients is None:
            kept, selection = np.unique(self._clients, return_inverse=True)
            names = store.ids[kept]
            owners = np.searchsorted((store.offsets + store.sizes)[kept], rows, "right")
        elif ids is None:
            names, owners = client_ids(clients)
        else:
            names, ranks = client_ids(ids)
            owners = ranks[positions(clients, len(ranks), "clients")]
        if len(owners) != len(rows):
            raise FedweaveValueError(f"clients names {len(owners)} owners for {len(rows)} rows.")
        result = Store.grouped(self.batch_type, store.columns, names, owners, rows)
        return ClientData(result, selection, self.schema)

    def select(self, ids: Iterable[Any]) -> "ClientData":
        """These clients, in this order. No row is copied."""
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise FedweaveTypeError(f"select takes a list of client ids, found {ids!r}.")
        chosen = self._store.find(ids)
        if not (present := self._present[chosen]).all():
            name = self._store.ids[chosen[present.argmin()]]
            raise FedweaveKeyError(f"The client {name!r} is not in this selection.")
        return ClientData(self._store, chosen, self.schema)

    def batches(
        self,
        size: int,
        epochs: int = 1,
        steps: int | None = None,
        shuffle: int | None = None,
        drop_last: bool = False,
    ) -> Cohort:
        """A cohort: for each client, what its own `batches` gives."""
        batching = Batching(size, epochs, steps, shuffle, drop_last)
        return BatchedCohort(self._store, self._clients, batching)

    def __getitem__(self, client_id: Any) -> "Client":
        return Client(self.select([client_id]))

    def __contains__(self, client_id: Any) -> bool:
        try:
            return bool(self.select([client_id]))
        except FedweaveKeyError:
            return False

    def __iter__(self) -> Iterator[str]:
        return iter(self.client_ids)

    def __len__(self) -> int:
        return len(self._clients)

    def __repr__(self) -> str:
        return f"<ClientData: {len(self)} clients, {self.sizes.sum()} rows of {self.batch_type}>"

    def _column(self, name: str | int, rows: Array | slice) -> Any:
        type_ = self.batch_type
        if not isinstance(type_, StructType):
            return self._store.columns[0][rows][name]
        index = type_.index(name)
        *before, field = type_.children[: index + 1 or None]
        start = sum(len(other.leaves) for other in before)
        columns = self._store.columns[start : start + len(field.leaves)]
        return values.unflatten(field, [column[rows] for column in columns])

    @cached_property
    def _present(self) -> Array:
        present = np.zeros(len(self._store.ids), bool)
        present[self._clients] = True
        return present


class Client:
    """One client's rows. `client["x"]` is a column."""

    def __init__(self, alone: ClientData) -> None:
        self._alone = alone
        store, [index] = alone._store, alone._clients
        self._rows = slice(store.offsets[index], store.offsets[index] + store.sizes[index])

    def batches(
        self,
        size: int,
        epochs: int = 1,
        steps: int | None = None,
        shuffle: int | None = None,
        drop_last: bool = False,
    ) -> Batches:
        """A sequence of batches of `size` rows. An epoch's last may be short, but none is empty.

        `steps` repeats the epochs until there are exactly that many batches, unless `drop_last`
        leaves none. `shuffle` is a seed, and each epoch is shuffled anew.
        """
        return self._alone.batches(size, epochs, steps, shuffle, drop_last)[0]

    def __getitem__(self, name: str | int) -> Any:
        return self._alone._column(name, self._rows)

    def __len__(self) -> int:
        return int(self._rows.stop - self._rows.start)

    def __repr__(self) -> str:
        return f"<client {self._alone.client_ids[0]!r}: {len(self)} rows>"
