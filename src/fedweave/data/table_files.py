"""Reads the rows of one file: delimited text, JSON Lines or a workbook.

A file's kind comes from its first bytes, whatever its suffix. Each kind gives `names`, and rows of
that many cells with the line on which each starts. Empty rows are left out.
"""

import contextlib
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedweave.data.headers import Header, Row, checked_names, find_header, usual_width
from fedweave.data.names import folded, listed, printable, quoted, tidy
from fedweave.errors import FedweaveError, FedweaveValueError, adopted

BLANK = " \t\n\f\r"
MAX_LINE = 2_000_000  # characters
_HEAD = 100  # rows, among which the header is
_SEPARATORS = "\t;|,"  # the first of equals wins, since commas may be decimal marks


@dataclass(frozen=True)
class Hints:
    """What the user has said about the files."""

    columns: Sequence[str] = ()
    expected: Sequence[str] = ()  # names that the header is likely to hold
    separator: str | None = None
    sheet: str | None = None
    encoding: str | None = None


def spelled(value: Any) -> str:
    """A typed cell as text. A fourth decimal keeps a float from being read as thousands."""
    if isinstance(value, float):
        text = repr(value).removesuffix(".0") if value == value else ""
        return text + "0" if text[-4:-3] == "." else text
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


class Parquet:
    """Only DuckDB reads its rows."""

    def __init__(self, path: Path) -> None:
        self.path, self.where = path, printable(path)


class Delimited:
    def __init__(self, path: Path, hints: Hints, zipped: bool) -> None:
        self.path, self.where, self.zipped, self._hints = path, printable(path), zipped, hints
        with contextlib.closing(_lines(path, zipped, hints)) as lines:
            head = list(itertools.islice(lines, _HEAD))
        told = re.fullmatch(r'"?sep=(.)"?\s*', head[0]) if head else None  # Excel's convention
        self.separator = hints.separator or (told[1] if told else _separator(head))
        self._told = bool(told)
        with contextlib.closing(self._records()) as records:
            rows = list(itertools.islice(records, _HEAD))
        self.header = find_header(rows, hints.columns, hints.expected, self.where)
        self.names = self.header.names
        self.first_line = next((row.line for row in rows[self.header.rows :]), None)

    def rows(self) -> Iterator[Row]:
        return _body(self._records(), self.header, self.where, self.separator)

    def _records(self) -> Any:
        with contextlib.closing(_lines(self.path, self.zipped, self._hints)) as lines:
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
                yield Row(line, [] if self._told and line == 1 else cells)
                line = reader.line_num + 1


class JsonLines:
    """Each line is an object. A key that a line lacks is missing there."""

    def __init__(self, path: Path, hints: Hints, zipped: bool) -> None:
        self.path, self.where, self._zipped, self._hints = path, printable(path), zipped, hints
        keys = dict.fromkeys(key for _, record in self._objects() for key in record)
        # Keys come and go from line to line, so two that fold alike and never meet are one.
        spellings: dict[str, list[str]] = {}
        for key in keys:
            spellings.setdefault(folded(key), []).append(key)
        self._keys = list(spellings.values())
        if len(self._keys) < len(keys) and any(
            len(set(map(folded, record))) < len(record) for _, record in self._objects()
        ):
            self._keys = [[key] for key in keys]
        self.names = checked_names([alike[0] for alike in self._keys], self.where)

    def rows(self) -> Iterator[tuple[int, list[Any]]]:
        position = {key: k for k, alike in enumerate(self._keys) for key in alike}
        for line, record in self._objects():
            cells: list[Any] = [""] * len(self._keys)
            for key, value in record.items():
                cells[position[key]] = value if isinstance(value, list | dict) else spelled(value)
            yield line, cells

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        decode = json.JSONDecoder(object_pairs_hook=_object).decode
        for line, text in enumerate(_lines(self.path, self._zipped, self._hints), 1):
            if not text.strip():
                continue
            try:
                record = decode(text)
                if not isinstance(record, dict):
                    raise ValueError(f"found {quoted(text.strip())}")
            except (ValueError, RecursionError) as error:
                raise FedweaveValueError(
                    f"{self.where}, line {line}: expected one whole JSON object on each line "
                    f"({getattr(error, 'msg', error)})."
                ) from None
            yield line, record


class Workbook:
    def __init__(self, path: Path, hints: Hints) -> None:
        self.path, self._hints = path, hints
        name, rows = self._sheet()
        self.where = f"{printable(path)}, sheet {quoted(name)}"
        self._header = find_header(rows[:_HEAD], hints.columns, hints.expected, self.where)
        self.names, self._rows = self._header.names, rows

    def rows(self) -> Iterator[Row]:
        rows, self._rows = self._rows or self._sheet()[1], []  # many sheets are never held at once
        return _body(iter(rows), self._header, self.where, None)

    def _sheet(self) -> tuple[str, list[Row]]:
        import python_calamine as calamine

        wanted, where = self._hints.sheet, printable(self.path)
        try:
            with self.path.open("rb") as file, calamine.load_workbook(file) as book:
                names = book.sheet_names
                sheets = {
                    about.name: _sheet_rows(book.get_sheet_by_name(about.name))
                    for about in book.sheets_metadata
                    if about.typ == calamine.SheetTypeEnum.WorkSheet
                    and (
                        folded(about.name) == folded(wanted)
                        if wanted
                        else about.visible == calamine.SheetVisibleEnum.Visible
                    )
                }
        except calamine.CalamineError as error:
            raise FedweaveValueError(
                f"{where} is not a workbook that can be read: {printable(error)}."
            ) from None
        found = [name for name, rows in sheets.items() if rows]
        if len(found) > 1:
            found = [name for name in found if self._may_be_the_table(sheets[name])] or found
        if len(found) == 1:
            return found[0], sheets[found[0]]
        if not found and not wanted:
            raise FedweaveValueError(f"{where} is empty.")
        problem = f"no rows on a sheet {quoted(wanted)}" if wanted else "several sheets with rows"
        raise FedweaveValueError(
            f"{where} has {problem}. Choose among {listed(names)} with sheet=, or --sheet."
        )

    def _may_be_the_table(self, rows: list[Row]) -> bool:
        expected = set(map(folded, self._hints.expected))
        wide = [row.cells for row in rows[:_HEAD] if sum(map(bool, row.cells)) > 1]
        return any(not expected or expected.intersection(map(folded, cells)) for cells in wide)


TableFile = Parquet | Delimited | JsonLines | Workbook


def open_table(path: Path, hints: Hints) -> TableFile:
    with _reading(path), path.open("rb") as file:
        start = file.read(4)
    if start == b"PAR1":
        return Parquet(path)
    if start in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
        return Workbook(path, hints)
    zipped = start.startswith(b"\x1f\x8b")
    with contextlib.closing(_lines(path, zipped, hints)) as lines:
        text = "".join(itertools.islice(filter(str.strip, lines), 2))
    if re.match(r'\s*(\[\s*)?\{\s*["}]', text):
        return JsonLines(path, hints, zipped)
    return Delimited(path, hints, zipped)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FedweaveError:
        raise
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FedweaveValueError(f"{printable(path)} is damaged: {error}.") from None
    except OSError as error:
        raise adopted(error, f"Cannot read {printable(path)}: {error.strerror}.", None) from None


def _lines(path: Path, zipped: bool, hints: Hints) -> Any:
    """Every kind of line end becomes a newline."""
    with _reading(path), gzip.open(path) if zipped else path.open("rb") as raw:
        text = io.TextIOWrapper(raw, hints.encoding or "utf-8-sig")
        line = 0
        try:
            while found := text.readline(MAX_LINE):
                line += 1
                if len(found) == MAX_LINE:
                    raise FedweaveValueError(
                        f"{printable(path)}, line {line}: a line has under {MAX_LINE:,} characters."
                    )
                yield found
        except UnicodeError:
            raise FedweaveValueError(
                f"{printable(path)} is not {hints.encoding or 'UTF-8'} text. Save it as UTF-8, or "
                "give its encoding, such as encoding='cp1252' or --encoding utf-16."
            ) from None
        finally:
            text.close()


def _split(lines: Any, separator: str) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _separator(head: list[str]) -> str:
    """The one that gives the most lines the same number of fields."""

    def agreeing(separator: str) -> int:
        rows = list(_split(head, separator))
        width = usual_width(rows)
        return sum(len(row) == width for row in rows) if width > 1 else 0

    best = max(_SEPARATORS, key=agreeing)
    return best if agreeing(best) else ","


def _body(rows: Iterator[Row], header: Header, where: str, separator: str | None) -> Iterator[Row]:
    """The rows below the header. All may end in the same empty fields, which are cut."""
    names, width = header.names, None
    needed = max((k + 1 for k, name in enumerate(names) if name), default=0)
    unnamed = [k for k in range(needed) if not names[k]]
    for row in itertools.islice(rows, header.rows, None):
        cells = row.cells
        if not "".join(cells).strip(BLANK):
            continue
        if width is None and len(cells) >= needed:
            width = len(cells)
        if len(cells) != width or (width > len(names) and any(map(tidy, cells[len(names) :]))):
            source = f"line {header.line} names" if header.line else "columns= names"
            mend = f" Put quotes around a value that holds {separator!r}." if separator else ""
            raise FedweaveValueError(
                f"{where}, line {row.line}: found {len(cells)} field{'s' * (len(cells) > 1)} "
                f"({listed(cells, 3)}), but {source} {needed} columns."
                + (mend if len(cells) > needed else " Complete the row, or delete it.")
            )
        if unnamed or width > needed:
            for k in itertools.chain(unnamed, range(needed, width)):
                if tidy(cells[k]):
                    raise FedweaveValueError(
                        f"{where}, line {header.line or row.line}: column {k + 1} has no name, but "
                        f"line {row.line} holds {quoted(cells[k])} there. Name it, or delete it."
                    )
        yield row


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {quoted(max(record, key=keys.count))} recurs")
    return record


def _sheet_rows(sheet: Any) -> list[Row]:
    if sheet.start is None:
        return []
    top, left = sheet.start
    rows = [[spelled(cell) for cell in row] for row in sheet.to_python()]
    for (first, column), (last, _) in sheet.merged_cell_ranges or ():
        # A value that spans rows belongs to each of them.
        if 0 <= first - top < len(rows) and 0 <= column - left < len(rows[0]):
            for row in rows[first - top + 1 : last - top + 1]:
                row[column - left] = rows[first - top][column - left]
    return [Row(line, cells) for line, cells in enumerate(rows, top + 1)]
