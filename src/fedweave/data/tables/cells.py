"""Every cell of a table as text, by column, in a temporary file.

Rows are numbered from 0 in the order added. A column is kept in pieces: cells that end in NUL.
"""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedweave.data.tables.dates import TIMESTAMP
from fedweave.data.tables.spellings import ALIKE
from fedweave.types import Array

WAITING_BYTES = 1 << 20

# How many of the `_PLAIN` patterns a column is read with.
AS_TEXT, AS_DATES, AS_ANY = 0, 1, 1 + len(ALIKE)
_PLAIN = {"2000-01-01 00:00:00": TIMESTAMP, **ALIKE}
_PATTERNS = re.compile("|".join(f"(?P<p{k}>{each})" for k, each in enumerate(_PLAIN.values())))


class Spelling(NamedTuple):
    text: str
    cells: int
    row: int  # the first that has it


class Spelled(NamedTuple):
    """A column. Plain numbers and timestamps have a value, and an example for their spelling."""

    spellings: dict[int, Spelling]  # by code, in order of appearance
    codes: Array
    values: Array  # with any mark read as the decimal one. NaN where a cell is not plain.

    def numbers(self, read: Callable[[Spelling], float]) -> Array:
        by_code = np.zeros(max(self.spellings) + 1)
        by_code[list(self.spellings)] = list(map(read, self.spellings.values()))
        values = by_code[self.codes]
        thousands = values == 1234  # as the example is read, if its mark is not the decimal one
        np.copyto(values, self.values, where=(plain := ~np.isnan(self.values)))
        values[thousands & plain] = np.rint(1000 * values[thousands & plain])
        return values


class TextCells:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.rows, self._size = file, 0, 0
        self._waiting = defaultdict[int, list[bytes]](list)
        self._written = defaultdict[int, list[tuple[int, int]]](list)
        self._pattern_of = functools.lru_cache(1 << 16)(_pattern_of)

    def add(self, columns: Sequence[Sequence[str]]) -> None:
        for k, cells in enumerate(columns):
            if (text := "\0".join(cells)).count("\0") >= len(cells):
                text = "\0".join(cell.replace("\0", "") for cell in cells)
            self._waiting[k].append(text.encode(errors="replace") + b"\0")
            self._size += len(text) + 1
        self.rows += len(columns[0])
        if self._size > WAITING_BYTES:
            for k, pieces in self._waiting.items():
                self._written[k].append((self._file.tell(), self._file.write(b"".join(pieces))))
            self._waiting, self._size = defaultdict(list), 0

    def cell(self, row: int, column: int) -> str:
        cells = (cell for piece in self._pieces(column) for cell in piece.split(b"\0")[:-1])
        return next(itertools.islice(cells, row, None)).decode()

    def spelled(self, column: int, patterns: int) -> Spelled:
        index = defaultdict[str, int](itertools.count(patterns).__next__)
        codes, values, end = np.empty(self.rows, np.int32), np.full(self.rows, np.nan), 0
        for piece in self._pieces(column):
            start, end = end, end + piece.count(b"\0")
            own, found = codes[start:end], values[start:end]
            if patterns:
                own[:] = _mapped(_shapes(piece), self._pattern_of)
                if (plain := (own > 0) & (own < patterns)).any():
                    found[plain] = _numbers(_at(piece, plain))
                if (times := own == 0).any():
                    found[times] = _days(_at(piece, times))
            if (odd := ~np.isfinite(found)).any():
                own[odd], found[odd] = _mapped(_at(piece, odd), index.__getitem__), np.nan
        texts, counts = [*list(_PLAIN)[:patterns], *index], np.bincount(codes)
        np.minimum.at(firsts := np.full(len(counts), self.rows), codes, np.arange(self.rows))
        every = list(map(Spelling, texts, counts.tolist(), firsts.tolist()))
        order = firsts.argsort()[: np.count_nonzero(counts)].tolist()
        return Spelled({code: every[code] for code in order}, codes, values)

    def _pieces(self, column: int) -> Iterator[bytes]:
        for start, size in self._written[column]:
            self._file.seek(start)
            yield self._file.read(size)
        if self._waiting:
            yield b"".join(self._waiting[column])


def _shapes(piece: bytes) -> bytes:
    """With each digit as a 1, since the patterns tell none from another but a leading zero."""
    text = np.frombuffer(b"\0" + piece, np.uint8)
    digits = (text[1:] <= ord("9")) & (text[1:] >= ord("0") + (text[:-1] < ord(".")).view(np.uint8))
    return np.where(digits, np.uint8(ord("1")), text[1:]).tobytes()


def _pattern_of(shape: str) -> int:
    found = _PATTERNS.fullmatch(shape)
    return int(str(found.lastgroup)[1:]) if found else AS_ANY


def _starts(piece: bytes) -> Array:
    """Of each cell, and of the next that would follow."""
    return np.flatnonzero(np.frombuffer(b"\0" + piece, np.uint8) == 0)


def _array(piece: bytes) -> Any:
    """The cells, with their NULs. `pa.array` and `to_numpy` would import pandas."""
    buffers = [None, pa.py_buffer(starts := _starts(piece)), pa.py_buffer(piece)]
    return pa.Array.from_buffers(pa.large_string(), len(starts) - 1, buffers)


def _mapped(piece: bytes, code_of: Callable[[str], int]) -> Array:
    """A code for each cell. Python sees only the distinct ones, in order of appearance."""
    cells = _array(piece).dictionary_encode()
    codes = np.array([code_of(cell[:-1]) for cell in cells.dictionary.to_pylist()])
    return codes[np.from_dlpack(cells.indices).view(np.int32)]


def _at(piece: bytes, chosen: Array) -> bytes:
    if chosen.all():
        return piece
    return np.frombuffer(piece, np.uint8)[np.repeat(chosen, np.diff(_starts(piece)))].tobytes()


def _days(piece: bytes) -> Array | float:
    try:
        return np.array(piece.split(b"\0")[:-1], "M8[us]").view(np.int64) / 1e6 / 86400
    except ValueError:  # Python's slower reading then finds the culprit.
        return np.nan


def _numbers(piece: bytes) -> Array:
    cells = pc.ascii_trim(_array(piece.replace(b",", b".")), " +\0")
    return np.from_dlpack(cells.cast(pa.float64()))
