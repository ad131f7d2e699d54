"""An invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011) of strings and their counts.

A sketch is `int64[tables, cells, words]`. A string is a vector of 32-bit words: 1, two of checksum,
and its padded UTF-8. Its count times that vector is added to one cell of each table. So sketches
add up, and a cell that holds one string alone is that vector's multiple. Taking such a string out
of its other cells may leave them with one alone too.
"""

import hashlib
import math
from collections.abc import Mapping

import numpy as np

from fedweave.types import Array

WORD = 2**32
_CUT = "…"
_END = b"\x01"  # so that padding is told from a string's own zeros


def words_for(max_bytes: int) -> int:
    return 3 + math.ceil((max_bytes + len(_CUT.encode()) + len(_END)) / 4)


def shortened(string: str, max_bytes: int) -> str:
    """The string, or the whole characters that fit in `max_bytes` and then an ellipsis."""
    data, end = _utf8(string[: max_bytes + 1]), max_bytes
    if len(data) <= max_bytes:
        return string
    while data[end] & 0xC0 == 0x80:  # inside a character
        end -= 1
    return _text(data[:end]) + _CUT


def sketched(counts: Mapping[str, int], key: bytes, shape: tuple[int, ...]) -> Array:
    sketch = np.zeros(shape, np.int64)
    for string, count in counts.items():
        cells, vector = _entry((_utf8(string) + _END).ljust(4 * (shape[2] - 3), b"\0"), key, shape)
        sketch[np.arange(shape[0]), cells] += count * vector
    return sketch


def peeled(sketch: Array, key: bytes) -> tuple[dict[str, int], bool]:
    """The strings that can be read, with their exact counts, and whether they are all."""
    sketch, found, tables = sketch.copy(), {}, np.arange(len(sketch))
    waiting = np.argwhere(sketch[..., 0] > 0).tolist()
    while waiting:
        table, cell = waiting.pop()
        content = sketch[table, cell]
        if (count := int(content[0])) <= 0 or (content % count).any():
            continue
        padded = (content[3:] // count).astype("<u4").tobytes()
        cells, vector = _entry(padded, key, sketch.shape)
        if cells[table] == cell and np.array_equal(content, count * vector):
            found[_text(padded.rstrip(b"\0").removesuffix(_END))] = count
            sketch[tables, cells] -= count * vector
            waiting += np.column_stack([tables, cells]).tolist()
    return found, not sketch.any()


def _entry(padded: bytes, key: bytes, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """A string's cell in each table, and its vector."""
    digest = hashlib.shake_128(key + padded).digest(8 + 8 * shape[0])
    cells = np.frombuffer(digest, "<u8", offset=8) % np.uint64(shape[1])
    vector = np.frombuffer((1).to_bytes(4, "little") + digest[:8] + padded, "<u4")
    return cells.astype(np.intp), vector.astype(np.int64)


def _utf8(string: str) -> bytes:
    return string.encode("utf-8", "surrogatepass")


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")
