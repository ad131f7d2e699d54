"""Reads TensorFlow Federated's SQLite: a `tf.train.Example` in each row of `examples`."""

import array
import bisect
import contextlib
import functools
import itertools
import lzma
import shutil
import sqlite3
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fedweave.data.assembly import Chunk, assemble
from fedweave.data.client_data import ClientData
from fedweave.data.formats import tf_examples
from fedweave.data.formats.conventions import Dtypes, Splits
from fedweave.data.paths import reading
from fedweave.errors import FedweaveValueError

_SUFFIXES = (".sqlite", ".sqlite3", ".db")
_PACKED = (".lzma", ".xz")
_MAGIC = b"SQLite format 3\0"
_PART_BYTES = 1 << 20  # decoding takes some tens of times as much


def holds(path: Path) -> bool:
    name = path.stem if path.suffix.lower() in _PACKED else path.name
    return name.lower().endswith(_SUFFIXES) and not path.is_dir()


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Splits]:
    with (
        reading(path, "TFF's SQLite", sqlite3.Error, lzma.LZMAError, EOFError, ValueError),
        _unpacked(path) as file,
        contextlib.closing(sqlite3.connect(f"{file.resolve().as_uri()}?mode=ro", uri=True)) as base,
    ):
        base.execute("BEGIN")  # one view of the file, and one lock, for all the queries
        tables = [name for [name] in base.execute(_TABLES)]
        if not {"examples", "client_metadata"} <= set(tables):
            raise FedweaveValueError(
                f"Expected TFF's tables `examples` and `client_metadata`, found {tables}. "
                "Read any other database with query=, or --query."
            )
        names = [name for [name] in base.execute(_SPLITS)]
        if not names:
            raise FedweaveValueError("There are no examples.")
        yield {name: functools.partial(_read, base, name) for name in names}


_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table'"  # a view could run for ever
_SPLITS = "SELECT DISTINCT '' || split_name FROM client_metadata WHERE split_name NOT NULL"
_CLAIMS = "SELECT client_id, CAST(num_examples AS INT) FROM client_metadata WHERE split_name = ?"
_OWNERS = "SELECT client_id, rowid FROM examples WHERE split_name = ? ORDER BY rowid"
_EXAMPLE = "SELECT CAST(serialized_example_proto AS BLOB) FROM examples WHERE rowid = ?"


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[Path]:
    packed = path.suffix.lower() in _PACKED
    with lzma.open(path) if packed else path.open("rb") as stream, contextlib.ExitStack() as stack:
        if not (start := stream.read(len(_MAGIC) + 2)).startswith(_MAGIC):
            raise ValueError(f"it begins with {start!r}")
        if packed:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "unpacked.sqlite")
            with path.open("wb") as unpacked:
                unpacked.write(start)
                shutil.copyfileobj(stream, unpacked)
        # SQLite notices a missing page, but takes the end of a short one for zeros.
        page = int.from_bytes(start[len(_MAGIC) :])
        if path.stat().st_size % (page if page > 1 else 1 << 16):
            raise EOFError("it ends within a page")
        yield path


def _read(base: sqlite3.Connection, split: str, dtypes: Dtypes) -> ClientData:
    # Rows are found in one scan and fetched by number, since the file may have no index.
    rows: dict[str, array.array[int]] = defaultdict(lambda: array.array("q"))
    for client, row in base.execute(_OWNERS, [split]):
        rows[_id(client)].append(row)
    for client, claimed in base.execute(_CLAIMS, [split]):
        if (held := len(rows[_id(client)])) < (claimed or 0):
            raise EOFError(f"client {client!r} should have {claimed:,} examples, but has {held:,}")

    def parts(clients: list[str]) -> Iterator[Chunk]:
        starts = [0, *itertools.accumulate(len(rows[client]) for client in clients)]

        def name(position: int) -> str:
            owner = bisect.bisect_right(starts, position) - 1
            return f"example {position - starts[owner]} of client {clients[owner]!r}"

        blobs, size, done = [], 0, 0
        for row in itertools.chain.from_iterable(map(rows.__getitem__, clients)):
            blobs.append(base.execute(_EXAMPLE, [row]).fetchone()[0] or b"")
            size += len(blobs[-1]) + 1
            if size >= _PART_BYTES or done + len(blobs) == starts[-1]:
                yield Chunk(name(done), tf_examples.decode(blobs, name, done))
                blobs, size, done = [], 0, done + len(blobs)

    return assemble({client: len(own) for client, own in rows.items()}, parts, dtypes)


def _id(client: object) -> str:
    if client is None:
        raise ValueError("a client_id is NULL")
    return client.decode() if isinstance(client, bytes) else str(client)
