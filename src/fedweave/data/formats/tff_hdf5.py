"""Reads TensorFlow Federated's HDF5: an array at `/examples/CLIENT/FEATURE`."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedweave import extras
from fedweave.data import store
from fedweave.data.assembly import Chunk, assemble
from fedweave.data.client_data import ClientData
from fedweave.data.formats.conventions import UNSPLIT, Dtypes, Splits, split_in, split_names
from fedweave.data.paths import entries, reading
from fedweave.errors import FedweaveValueError
from fedweave.types import Array

_DAMAGE = (KeyError, RuntimeError, ValueError)


def holds(path: Path) -> bool:
    return bool(_files(path))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Splits]:
    """A file is one split. A folder holds files such as `emnist_train.h5` and `emnist_test.h5`."""
    files = _files(path)
    names = split_names([file.stem for file in files])
    if not path.is_dir():
        names = [split_in(path.stem)[0] or UNSPLIT]
    yield {name: functools.partial(_read, file) for name, file in zip(names, files, strict=True)}


def _files(path: Path) -> list[Path]:
    files = [file for file in entries(path) if split_in(file.stem)[0]] if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() in (".h5", ".hdf5")]


def _read(path: Path, dtypes: Dtypes) -> ClientData:
    h5py = extras.require("h5py", f"Reading {path}")
    with reading(path, "HDF5", *_DAMAGE), h5py.File(path, "r") as file:
        examples = _member(file, "examples", h5py.Group)

        def features(client: str) -> dict[str, Any]:
            group = _member(examples, client, h5py.Group)
            return {name: _member(group, name, h5py.Dataset) for name in group}

        def parts(clients: list[str]) -> Iterator[Chunk]:
            for client in filter(sizes.get, clients):
                arrays, rows = features(client), sizes[client]
                step = max(store.PIECE_BYTES * rows // sum(a.nbytes for a in arrays.values()), 1)
                for start in range(0, rows, step):
                    columns = {k: _rows(a, slice(start, start + step)) for k, a in arrays.items()}
                    yield Chunk(f"client {client!r}", columns)

        sizes = {client: _size(client, features(client)) for client in examples}
        return assemble(sizes, parts, dtypes)


def _member(group: Any, name: str, kind: type) -> Any:
    """Follows no link, since one could lead to another file."""
    import h5py

    if isinstance(group.get(name, getlink=True), h5py.HardLink) and isinstance(
        member := group[name], kind
    ):
        return member
    raise FedweaveValueError(
        f"Expected an array at each /examples/CLIENT/FEATURE, but {group.name} holds no "
        f"{kind.__name__.lower()} {name!r} of its own."
    )


def _size(client: str, arrays: dict[str, Any]) -> int:
    lengths = {(array.shape or ())[:1] for array in arrays.values()}
    if len(lengths) > 1 or () in lengths:
        shapes = {name: array.shape for name, array in arrays.items()}
        raise FedweaveValueError(
            f"Client {client!r}: expected arrays with a row for each example, found {shapes}."
        )
    rows = max((len(array) for array in arrays.values()), default=0)
    for array in arrays.values():
        if rows and not _is_stored(array):
            raise FedweaveValueError(
                f"{array.name} claims the shape {array.shape}, but the file does not hold its "
                "values. Fetch or write it again."
            )
    return rows


def _is_stored(array: Any) -> bool:
    """HDF5 would make up zeros for what was never written, or read it from another file."""
    if array.chunks:
        needed = (-(-size // chunk) for size, chunk in zip(array.shape, array.chunks, strict=True))
        return 0 < math.prod(needed) <= array.id.get_num_chunks()
    return array.id.get_storage_size() > 0 and not array.external


def _rows(array: Any, rows: slice) -> Array:
    import h5py

    if h5py.check_string_dtype(array.dtype):
        return array.asstr("utf-8")[rows]
    if array.dtype.kind not in "biuf":
        raise FedweaveValueError(
            f"{array.name}: expected numbers or text in rows of one shape, found {array.dtype}."
        )
    return array[rows]
