"""Decodes many `tf.train.Example`s at once, with neither TensorFlow nor protobuf.

    Example  = 1: Features           Features = 1: Entry, repeated
    Entry    = 1: name, 2: Feature   Feature  = 1: bytes list | 2: float list | 3: int64 list
    any list = 1: value, repeated

The examples stand in one buffer, and a message is a span of it. Each step reads the next field of
every message at one depth, so the loops run over fields and not over examples. A list's values,
packed or not, are the bytes of its spans joined.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedweave.errors import FedweaveValueError
from fedweave.types import Array

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5  # protobuf's wire types
_BYTES, _FLOATS, _INTEGERS = 1, 2, 3
_KINDS = ("nothing", "bytes", "floats", "integers")
_LONGEST_VARINT = 10


class _Spans(NamedTuple):
    """Fields, in the buffer's order. `parent` is a position among the messages that held them."""

    row: Array
    parent: Array
    number: Array
    start: Array
    end: Array

    def where(self, mask: Array) -> "_Spans":
        return _Spans(*(part[mask] for part in self))

    def numbered(self, number: int) -> "_Spans":
        return self.where(self.number == number)

    def cut(self, buffer: bytes) -> list[bytes]:
        return [buffer[a:b] for a, b in zip(self.start.tolist(), self.end.tolist(), strict=True)]


class _BadExampleError(Exception):
    """Its arguments are the example's position, and what is wrong with it."""


def _refuse(bad: Array, rows: Array, fault: str) -> None:
    if bad.any():
        raise _BadExampleError(rows[bad.argmax()], fault)


def decode(blobs: list[bytes], name: Callable[[int], str], first: int) -> dict[str, Array]:
    """A column for each feature; a list of one is a scalar. `name(first + k)` names blob k."""
    try:
        return _columns(blobs)
    except _BadExampleError as error:
        row, fault = error.args
        raise FedweaveValueError(f"Cannot read {name(first + int(row))}: {fault}.") from None


def _columns(blobs: list[bytes]) -> dict[str, Array]:
    buffer = b"".join([*blobs, bytes(2 * _LONGEST_VARINT)])  # so that a bad tag reads zeros
    data, rows = np.frombuffer(buffer, np.uint8), np.arange(len(blobs))
    sizes = np.fromiter(map(len, blobs), np.intp)
    examples = _Spans(rows, rows, rows, sizes.cumsum() - sizes, sizes.cumsum())
    entries = _fields(data, _fields(data, examples).numbered(1)).numbered(1)
    _refuse(np.bincount(entries.row, minlength=len(rows)) == 0, rows, "it has no features")
    halves = _fields(data, entries)
    keys, features = halves.numbered(1), halves.numbered(2)
    unnamed = np.bincount(keys.parent, minlength=len(entries.row)) != 1
    _refuse(unnamed, entries.row, "a feature has no name, or several")
    names: dict[bytes, int] = {}
    codes = np.array([names.setdefault(key, len(names)) for key in keys.cut(buffer)])
    lists = _fields(data, features)
    lists = lists.where((lists.number >= _BYTES) & (lists.number <= _INTEGERS))
    list_codes = codes[features.parent[lists.parent]]

    columns = {}
    for key, code in names.items():
        name = key.decode(errors="backslashreplace")
        times = np.bincount(entries.row[codes == code], minlength=len(rows))
        _refuse(times != 1, rows, f"it needs the feature {name!r} once, as other examples have it")
        columns[name] = _column(buffer, lists.where(list_codes == code), rows, name)
    return columns


def _column(buffer: bytes, lists: _Spans, rows: Array, name: str) -> Array:
    kind = lists.number[0] if len(lists.number) else _FLOATS
    _refuse(lists.number != kind, lists.row, f"{name!r} should hold {_KINDS[kind]}, as elsewhere")
    data = np.frombuffer(buffer, np.uint8)
    spans = _fields(data, lists).numbered(1)
    pieces, sizes = spans.cut(buffer), spans.end - spans.start
    if kind == _BYTES:
        flat, counts = _texts(pieces, spans.row, name), np.ones(len(pieces))
    elif kind == _FLOATS:
        _refuse(sizes % 4 != 0, spans.row, f"a float of {name!r} is cut short")
        flat, counts = np.frombuffer(b"".join(pieces), "<f4"), sizes // 4
    else:
        cut_short = (sizes > 0) & (data[spans.end - 1] > 0x7F)
        _refuse(cut_short, spans.row, f"an integer of {name!r} is cut short")
        packed = np.frombuffer(b"".join(pieces), np.uint8)
        ends = np.flatnonzero(packed <= 0x7F) + 1
        flat = _varints(packed, np.append(0, ends)[:-1])[0].view(np.int64)
        counts = np.diff(np.searchsorted(ends, sizes.cumsum(), "right"), prepend=0)
    lengths = np.bincount(spans.row, counts, len(rows)).astype(np.intp)
    if (odd := lengths != lengths[0]).any():
        raise _BadExampleError(
            odd.argmax(),
            f"{name!r} has {lengths[odd.argmax()]} values here, but {lengths[0]} in the example "
            "before. Pad them to one length",
        )
    return flat if lengths[0] == 1 else flat.reshape(len(rows), lengths[0])


def _texts(pieces: list[bytes], rows: Array, name: str) -> Array:
    try:
        return np.array([piece.decode() for piece in pieces], object)
    except UnicodeDecodeError as error:
        row = rows[pieces.index(error.object)]
        fault = f"{name!r} is not UTF-8 text. Store images and other bytes as numbers"
        raise _BadExampleError(row, fault) from None


def _fields(data: Array, messages: _Spans) -> _Spans:
    parent = np.flatnonzero(messages.start < messages.end)
    at, found = messages.start[parent], [np.empty((4, 0), np.intp)]
    while len(parent):
        tag, start = _varints(data, at)
        size, after = _varints(data, start)
        wire, limit = tag & 7, messages.end[parent]
        end = np.select(
            [wire == _SIZED, wire == _VARINT, wire == _FIXED32, wire == _FIXED64],
            [after + np.minimum(size, len(data)).astype(np.intp), after, start + 4, start + 8],
            len(data),
        )
        _refuse((end > limit) | (tag < 8), messages.row[parent], "it is not a tf.train.Example")
        number, start = (tag >> 3).astype(np.intp), np.where(wire == _SIZED, after, start)
        found.append(np.stack([parent, number, start, end]))
        parent, at = parent[end < limit], end[end < limit]
    fields = np.concatenate(found, axis=1)
    fields = fields[:, np.argsort(fields[0], kind="stable")]
    return _Spans(messages.row[fields[0]], *fields)


def _varints(data: Array, at: Array) -> tuple[Array, Array]:
    """The number that starts at each position, and the position after it."""
    byte = data[at]
    numbers, after = (byte & 0x7F).astype(np.uint64), at + 1
    more = np.flatnonzero(byte > 0x7F)
    for shift in range(7, 7 * _LONGEST_VARINT, 7):
        if not len(more):
            break
        byte = data[after[more]]
        numbers[more] |= (byte & 0x7F).astype(np.uint64) << shift
        after[more] += 1
        more = more[byte > 0x7F]
    return numbers, after
