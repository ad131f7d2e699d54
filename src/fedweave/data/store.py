"""Every client's rows, in shared columns. A client is an offset and a size."""

import zlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fedweave.backends import tables
from fedweave.errors import FedweaveKeyError, FedweaveValueError
from fedweave.types import TEXT, Array, TensorType, Type, leaf_paths, values

MAX_ROWS = 2**29  # so that a row's index, spare rows included, fits in int32
_COPIED_BYTES = 16 << 20


class Store:
    """`ids` are sorted, and `owners` gives the position among them of each source row's client."""

    def __init__(
        self, batch_type: Type, sources: Sequence[Array], ids: Array, owners: Array
    ) -> None:
        if len(owners) > MAX_ROWS:
            raise FedweaveValueError(f"Data in memory has at most {MAX_ROWS:,} rows.")
        self.batch_type, self.ids = batch_type, ids
        self.sizes = np.bincount(owners, minlength=len(ids))
        self.offsets = np.cumsum(self.sizes) - self.sizes
        self.largest = int(self.sizes.max(initial=0))
        self.divisor = int(np.gcd.reduce(self.sizes))
        order = np.argsort(owners, kind="stable")
        room = tables.capacity(len(order) + tables.width_for(self.largest), 1024, 2)
        self.columns = [
            _column(source, order, leaf, room, path)  # type: ignore[arg-type]
            for source, leaf, path in zip(
                sources, batch_type.leaves, leaf_paths(batch_type, "arrays"), strict=True
            )
        ]

    @cached_property
    def id_hashes(self) -> Array:
        encoded = (name.encode(errors="surrogatepass") for name in self.ids)
        return np.fromiter(map(zlib.crc32, encoded), np.uint64, len(self.ids))

    @cached_property
    def _positions(self) -> dict[str, int]:
        return dict(zip(self.ids.tolist(), range(len(self.ids)), strict=True))

    def find(self, ids: Iterable[Any]) -> Array:
        try:
            return np.fromiter(map(self._positions.__getitem__, map(str, ids)), np.intp)
        except KeyError as missing:
            raise FedweaveKeyError(
                f"There is no client {missing}. The ids are in .client_ids, "
                f"and begin with {self.ids[:3].tolist()}."
            ) from None


def _column(source: Array, order: Array, leaf: TensorType, room: int, path: str) -> Array:
    shape = (room, *source.shape[1:])
    column = np.empty(shape, object) if leaf.dtype == TEXT else tables.blank(shape, leaf.dtype)
    step = max(_COPIED_BYTES // max(source[:1].nbytes, 1), 1)
    for start in range(0, len(order), step):
        rows = order[start : start + step]
        column[start : start + len(rows)] = values.to_tensor(source[rows], leaf, path)
    column.flags.writeable = False
    return column
