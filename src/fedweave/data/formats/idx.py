"""Reads IDX, the format of MNIST: images as `x`, and the labels beside them as `y`."""

import contextlib
import functools
import gzip
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedweave.data.client_data import ClientData
from fedweave.data.formats import npz
from fedweave.data.formats.conventions import SOLE_CLIENT, UNSPLIT, Dtypes, Splits, split_names
from fedweave.data.paths import entries, reading
from fedweave.data.store import PIECE_BYTES
from fedweave.errors import FedweaveValueError
from fedweave.types import Array, values

_FILE = re.compile(r"(.*?)[-_.]?(images|labels)[-_.]idx\d?(?:[-_.][a-z]+)??(?:\.gz)?", re.I)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def holds(path: Path) -> bool:
    return any(_FILE.fullmatch(file.name) for file in (entries(path) if path.is_dir() else [path]))


@contextlib.contextmanager
def opened(path: Path, client: str | None = None) -> Iterator[Splits]:
    """A folder holds a split for each pair of files. A file stands for its own pair."""
    folder = path if path.is_dir() else path.parent
    pairs: dict[str, dict[str, Path]] = {}
    for file in [*entries(folder), path]:  # unpacked files sort before their .gz
        if name := _FILE.fullmatch(file.name):
            pair = pairs.setdefault(name[1], {})
            pair.setdefault(name[2].lower(), file)
            if file == path:
                pair[name[2].lower()] = file
                pairs = {name[1]: pair}
    with reading(path, "IDX"):
        yield {
            split: functools.partial(_read, pair, split, folder, client)
            for split, pair in zip(split_names(list(pairs)), pairs.values(), strict=True)
        }


def _read(
    pair: dict[str, Path], split: str, folder: Path, client: str | None, dtypes: Dtypes
) -> ClientData:
    if "images" not in pair:
        raise FedweaveValueError(f"{pair['labels']} has no file of images beside it.")
    columns = {"x": _array(pair["images"])}
    rows = len(columns["x"])
    if "labels" in pair:
        columns["y"] = _array(pair["labels"])
        if len(columns["y"]) != rows:
            raise FedweaveValueError(
                f"{pair['images']} has {rows:,} rows, but {pair['labels']} {len(columns['y']):,}."
            )
    owners = [SOLE_CLIENT] * rows if client is None else _owners(folder, client, split, rows)
    return ClientData.from_arrays(columns, owners, dtypes)


def _array(file: Path) -> Array:
    with reading(file, "IDX", EOFError, zlib.error, ValueError), file.open("rb") as raw:
        # By its first bytes, since browsers unpack a download and keep its name.
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        magic = stream.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not magic[3]:
            raise ValueError(f"it begins with {magic!r}")
        shape = np.frombuffer(stream.read(4 * magic[3]), ">u4").tolist()
        if len(shape) < magic[3] or not all(shape):
            raise ValueError(f"its header gives the shape {shape}")
        dtype = np.dtype(_DTYPES[magic[2]])
        claimed, held = math.prod(shape) * dtype.itemsize, bytearray()
        while len(held) <= claimed and (piece := stream.read(PIECE_BYTES)):
            held += piece
        if len(held) != claimed:
            found = "more" if len(held) > claimed else f"{len(held):,}"
            raise ValueError(f"its shape {shape} takes {claimed:,} bytes, but it holds {found}")
        return np.frombuffer(held, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _owners(folder: Path, client: str, split: str, rows: int) -> Array:
    """From the npz file that `client` names, by its path or by a part of its name."""
    beside = [file for file in entries(folder) if npz.holds(file)]
    named = [file for file in (folder / client, Path(client)) if file.is_file()][:1]
    named = named or [file for file in beside if str(client) in file.name]
    if len(named) != 1:
        raise FedweaveValueError(
            f"For IDX, client names one npz file with the owner of each image, found {client!r}. "
            f"Beside the images are {[file.name for file in beside]}."
        )
    with npz.archive(named[0]) as arrays:
        by_split = dict(zip(split_names(arrays.names), arrays.names, strict=True))
        if split not in by_split and (split != UNSPLIT or len(by_split) != 1):
            raise FedweaveValueError(f"There is no array {split!r}, only {arrays.names}.")
        owners = arrays.read(by_split.get(split, arrays.names[0]))
        if owners.shape != (rows,):
            raise FedweaveValueError(
                f"Expected an owner for each of {rows:,} images, found {values.describe(owners)}."
            )
    return owners
