"""A data set whose rows belong to clients."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fedweave.backends.cohorts import Batches, Cohort
from fedweave.data.arrays import client_ids, columns_of
from fedweave.data.batching import BatchedCohort, Batching
from fedweave.data.store import Store
from fedweave.errors import FedweaveKeyError, FedweaveTypeError
from fedweave.types import Array, StructType, Type, values


class ClientData:
    """Rows, grouped by client. `data[id]` is one client's, and `select` gives several clients'."""

    def __init__(self, store: Store, clients: Array | None = None) -> None:
        self._store = store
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
        return cls(Store(batch_type, sources, ids, owners))

    @cached_property
    def client_ids(self) -> list[str]:
        """In sorted order, or for a selection in the order given."""
        return self._store.ids[self._clients].tolist()

    @property
    def batch_type(self) -> Type:
        return self._store.batch_type

    def select(self, ids: Iterable[Any]) -> "ClientData":
        """These clients, in this order. No row is copied."""
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise FedweaveTypeError(f"select takes a list of client ids, found {ids!r}.")
        chosen = self._store.find(ids)
        if not (present := self._present[chosen]).all():
            name = self._store.ids[chosen[present.argmin()]]
            raise FedweaveKeyError(f"The client {name!r} is not in this selection.")
        return ClientData(self._store, chosen)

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
        rows = self._store.sizes[self._clients].sum()
        return f"<ClientData: {len(self)} clients, {rows} rows of {self.batch_type}>"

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
        rows = slice(store.offsets[index], store.offsets[index] + store.sizes[index])
        self._columns = [column[rows] for column in store.columns]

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
        type_ = self._alone.batch_type
        whole = values.unflatten(type_, self._columns)
        if not isinstance(type_, StructType):
            return whole[name]
        return values.fields(whole, type_, "")[type_.index(name)]

    def __len__(self) -> int:
        return len(self._columns[0])

    def __repr__(self) -> str:
        return f"<client {self._alone.client_ids[0]!r}: {len(self)} rows>"
