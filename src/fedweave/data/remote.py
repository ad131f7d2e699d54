"""Data that other machines hold. The training loop sees its clients' names, and no row or size."""

import abc
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fedweave.backends.cohorts import Cohort
from fedweave.data.client_data import ClientData
from fedweave.types import Type


class RemoteData(abc.ABC):
    client_ids: list[str]
    batch_type: Type
    fingerprint: str

    @abc.abstractmethod
    def select(self, ids: Iterable[Any]) -> "RemoteData": ...

    @abc.abstractmethod
    def batches(
        self,
        size: int,
        epochs: int = 1,
        steps: int | None = None,
        shuffle: int | None = None,
        drop_last: bool = False,
    ) -> Cohort: ...

    @abc.abstractmethod
    def client_states(self, process: Any) -> Any:
        """What stands in for a `ClientStates`. It holds references, and the clients the values."""

    @abc.abstractmethod
    def counted(self) -> int:
        """How many clients the last call's result rests on."""

    @abc.abstractmethod
    def record(self, folder: Path) -> None:
        """Adds its own files to a run's folder."""

    def __iter__(self) -> Iterator[str]:
        return iter(self.client_ids)

    def __len__(self) -> int:
        return len(self.client_ids)


Data = ClientData | RemoteData


def has_rows(data: Data) -> bool:
    """Remote clients are taken to have some."""
    return bool(data.sizes.any() if isinstance(data, ClientData) else len(data))
