"""Reads CSV and its kin: text with a comma, semicolon, tab or bar between the fields."""

import contextlib
import csv
import itertools
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fedweave.data.tables.headers import HEAD_ROWS, Hints, Row, find_header, rows_below, usual_width
from fedweave.data.tables.lines import lines_of
from fedweave.errors import FedweaveValueError
from fedweave.names import folded, printable

_SEPARATORS = "\t;|,"  # the first of equals wins, since commas may be decimal marks


class Delimited:
    def __init__(self, path: Path, hints: Hints) -> None:
        self.path, self.where, self._encoding = path, printable(path), hints.encoding
        with contextlib.closing(lines_of(path, hints.encoding)) as lines:
            head = list(itertools.islice(lines, HEAD_ROWS))
        sep = re.fullmatch(r'"?sep=([^"\n])"?\s*', head[0]) if head else None  # as in Excel
        self.separator = hints.separator or (sep[1] if sep else _separator(head, hints.expected))
        self._has_sep_line = bool(sep)
        with contextlib.closing(self._records()) as records:
            rows = list(itertools.islice(records, HEAD_ROWS))
        self.header = find_header(rows, hints, self.where)
        self.names = self.header.names
        self.first_line = next((row.line for row in rows[self.header.rows :]), None)

    def rows(self) -> Iterator[Row]:
        return rows_below(self.header, self._records(), self.where, self.separator)

    def _records(self) -> Generator[Row, None, None]:
        with contextlib.closing(lines_of(self.path, self._encoding)) as lines:
            ended: list[bool] = []

            def watched() -> Iterator[str]:
                yield from lines
                ended.append(True)

            reader = _split(watched(), self.separator)
            line = 1
            for cells in reader:
                if ended:  # only an open quote makes the reader look past the last line
                    raise FedweaveValueError(
                        f"{self.where}, line {line}: a quote opens here and never closes."
                    )
                yield Row(line, [] if self._has_sep_line and line == 1 else cells)
                line = reader.line_num + 1


def _split(lines: Iterable[str], separator: str) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _separator(head: list[str], expected: Sequence[str]) -> str:
    """The one that lays an expected name bare, then fits the most rows, then the most quotes."""
    wanted = set(map(folded, expected))
    tables = {mark: [row for row in _split(head, mark) if row] for mark in _SEPARATORS}

    def fit(separator: str) -> tuple[bool, float, int]:
        rows = tables[separator]
        width = usual_width(rows)
        named = any(wanted.intersection(map(folded, row)) for row in rows if len(row) == width)
        share = sum(len(row) == width for row in rows) / len(rows)
        return named, share, -sum("".join(row).count('"') for row in rows)

    dividing = [mark for mark, rows in tables.items() if usual_width(rows) > 1]
    return max(dividing, key=fit, default=",")
