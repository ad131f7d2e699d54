"""Finds where a table starts among its first rows, and what its columns are called.

Titles and notes above the header are passed over. A row below it never is.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fedweave.data.tables import dates
from fedweave.data.tables.spellings import NO_NUMBER, readings
from fedweave.errors import FedweaveValueError
from fedweave.names import folded, listed, quoted, tidy

HEAD_ROWS = 100  # among which the header is


class Hints(NamedTuple):
    """What the user has said about the files."""

    columns: Sequence[str] = ()  # their names, if a file has no header
    expected: Sequence[str] = ()  # names that the header is likely to hold
    separator: str | None = None
    sheet: str | None = None
    encoding: str | None = None


class Row(NamedTuple):
    line: int
    cells: Sequence[str]


class Header(NamedTuple):
    names: list[str]  # "" for a column without one
    rows: int  # how many rows stand above the data
    line: int | None  # None if the names were given


def find_header(head: Sequence[Row], hints: Hints, where: str) -> Header:
    filled = [sum(bool(tidy(cell)) for cell in row.cells) for row in head]
    rows = [k for k, count in enumerate(filled) if count]
    if given := hints.columns:
        known = set(map(folded, given))
        for k in rows:
            if 2 * len(known.intersection(map(folded, head[k].cells))) > filled[k]:
                return _named(head, k, where)
        return Header(checked_names(given, "columns="), 0, None)
    if not rows:
        raise FedweaveValueError(f"{where} is empty.")
    width = usual_width([head[k].cells for k in rows])
    full = max(filled[k] for k in rows if len(head[k].cells) == width)
    wanted = set(map(folded, hints.expected))

    def below(k: int) -> Sequence[str]:
        return head[k + 1].cells if k + 1 < len(head) else ()

    def is_header(k: int) -> bool:
        if filled[k] >= full:
            return True
        fuller = next((j for j in rows if j > k and filled[j] >= full), k)
        if filled[k] < 2 or not all(filled[k:fuller]):  # notes end at an empty row
            return False
        if wanted.intersection(map(folded, below(k))):  # it names groups of columns
            return False
        return 2 * filled[k] > full or is_expected(k) or any(map(readings, below(k)))

    def is_expected(k: int) -> bool:
        return bool(wanted.intersection(map(folded, head[k].cells)))

    def heads_numbers(k: int) -> bool:
        return not any(map(readings, head[k].cells)) and any(map(readings, below(k)))

    k = next(filter(is_header, rows))
    if not is_expected(k):  # notes may be as wide as a narrow table
        k = next((j for j in rows if j > k and is_expected(j) and heads_numbers(j)), k)
    if _is_data(head[k].cells, [row.cells for row in head[k + 1 :]]):
        raise FedweaveValueError(
            f"{where}, line {head[k].line}: expected the columns' names, found the values "
            f"{listed(head[k].cells, 4)}. If there is no header, name the columns with "
            "columns=[...], or --columns A,B,... on the command line."
        )
    return _named(head, k, where)


def rows_below(
    header: Header, rows: Iterator[Row], where: str, separator: str | None
) -> Iterator[Row]:
    """Without empty rows. All may end in the same empty fields, which are cut."""
    names, width = header.names, None
    needed = max((k + 1 for k, name in enumerate(names) if name), default=0)
    unnamed = [k for k in range(needed) if not names[k]]
    for row in itertools.islice(rows, header.rows, None):
        cells = row.cells
        if not "".join(cells).strip(" \t\n\f\r"):
            continue
        if width is None and len(cells) >= needed:
            width = len(cells)
        if len(cells) != width or (width > len(names) and any(map(tidy, cells[len(names) :]))):
            source = f"line {header.line} names" if header.line else "columns= names"
            fix = f" Put quotes around a value that holds {separator!r}." if separator else ""
            raise FedweaveValueError(
                f"{where}, line {row.line}: found {len(cells)} field{'s' * (len(cells) > 1)} "
                f"({listed(cells, 3)}), but {source} {needed} columns."
                + (fix if len(cells) > needed else " Complete the row, or delete it.")
            )
        if unnamed or width > needed:
            for k in itertools.chain(unnamed, range(needed, width)):
                if tidy(cells[k]):
                    raise FedweaveValueError(
                        f"{where}, line {header.line or row.line}: column {k + 1} has no name, but "
                        f"line {row.line} holds {quoted(cells[k])} there. Name it, or delete it."
                    )
        yield row


def usual_width(rows: Sequence[Sequence[str]]) -> int:
    """The commonest number of fields. Lines of one field count only if they are all there is."""
    counts = Counter(len(row) for row in rows if len(row) > 1)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def checked_names(cells: Sequence[str], where: str) -> list[str]:
    names = [tidy(cell) for cell in cells]
    for name, count in Counter(filter(None, names)).most_common(1):
        if count > 1:
            first, second = [k for k, other in enumerate(names, 1) if other == name][:2]
            raise FedweaveValueError(
                f"{where}: columns {first} and {second} are both called {quoted(name)}. "
                "Give each its own name."
            )
    return names


def _named(head: Sequence[Row], k: int, where: str) -> Header:
    line, cells = head[k]
    return Header(checked_names(cells, f"{where}, line {line}"), k + 1, line)


def _is_data(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Names may be years, or count the columns. Other numbers, and dates, are values."""
    texts = [tidy(cell) for cell in cells]
    numbers = [text for text in texts if readings(text)]
    if len(numbers) > 1 and all(text.isdecimal() for text in numbers):
        steps = {int(b) - int(a) for a, b in itertools.pairwise(numbers)}
        years = all(1800 < int(text) < 2200 for text in numbers)
        if years or (steps == {1} and numbers[0] == "0"):
            return False
    if not numbers:
        return any(map(dates.written, texts))
    # A header that holds a number also has a word above some column of numbers.
    return not any(
        not readings(text) and folded(text) not in NO_NUMBER and readings(cell)
        for row in below[:5]
        for text, cell in zip(texts, row, strict=False)
    )
