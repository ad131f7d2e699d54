"""The language's batches as PyTorch code expects them: tensors, or the items of a `Dataset`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.utils import data

import fedweave as fw
from fedweave.errors import FedweaveIndexError, FedweaveTypeError
from fedweave.learning.weights import leaves_of
from fedweave.types import TEXT, values


class Batches:
    """With a `dataset`, a batch is one column of positions in it."""

    def __init__(self, batch_type: fw.Type, dataset: Any, device: torch.device) -> None:
        self._type, self._dataset, self._device = batch_type, dataset, device
        leaves: Any = batch_type.leaves
        if dataset is None:
            return
        if not hasattr(dataset, "__getitem__") or isinstance(dataset, data.IterableDataset):
            raise FedweaveTypeError(f"dataset must give an item for a position, found {dataset!r}.")
        if len(leaves) != 1 or leaves[0].dtype.kind not in "iu" or len(leaves[0].shape) != 1:
            raise FedweaveTypeError(
                f"With a dataset, the data is one column of positions in it, found {batch_type}. "
                "Make it with ClientData.from_arrays(np.arange(len(dataset)), clients=owners)."
            )

    def given(self, batch: Any) -> tuple[Any, int]:
        """What the user's functions get, and how many examples it holds."""
        columns = leaves_of(batch, self._type)
        if self._dataset is None:
            return values.unflatten(self._type, map(self._tensor, columns)), len(columns[0])
        items = data.default_collate([self._dataset[row] for row in self._rows(columns[0])])
        return jax.tree.map(self._moved, items), len(columns[0])

    def together(self, batches: Sequence[Any]) -> "data.Dataset[Any]":
        """A client's rows, in the order of its batches."""
        pieces = zip(*(leaves_of(batch, self._type) for batch in batches), strict=True)
        columns = [np.concatenate(piece) for piece in pieces]
        if self._dataset is not None:
            return data.Subset(self._dataset, self._rows(columns[0]))
        return _Rows(self._type, [*map(self._tensor, columns)])

    def example(self) -> Any:
        """A batch of two rows that nearly any model can read."""
        ones = self._dataset is None

        def column(leaf: Any) -> Any:
            shape = [2 if size is None else size for size in leaf.shape]
            return (
                np.full(shape, "a", object)
                if leaf.dtype == TEXT
                else np.full(shape, ones, leaf.dtype)
            )

        return values.build(self._type, column)

    def _rows(self, positions: Any) -> list[int]:
        size = len(self._dataset) if hasattr(self._dataset, "__len__") else np.inf
        if outside := [row for row in positions.tolist() if not 0 <= row < size]:
            raise FedweaveIndexError(f"There is no item {outside[0]} in a dataset of {size}.")
        return positions.tolist()

    def _tensor(self, column: Any) -> Any:
        """A copy, since the user's code may write to it. Text stays a list, as in a DataLoader."""
        column = np.asarray(column)
        if column.dtype.kind in "OTU":
            return column.tolist()
        dtype = np.int64 if column.dtype == np.int32 else column.dtype
        return self._moved(torch.from_numpy(column.astype(dtype)))

    def _moved(self, item: Any) -> Any:
        return item.to(self._device) if isinstance(item, torch.Tensor) else item


class _Rows(data.Dataset[Any]):  # type: ignore[misc]
    """Each item has the containers of a batch."""

    def __init__(self, batch_type: fw.Type, columns: list[Any]) -> None:
        self._type, self._columns = batch_type, columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, row: Any) -> Any:
        return values.unflatten(self._type, (column[row] for column in self._columns))
