"""Gathers a file, a folder of files or a data frame into one table of cells.

The first file decides the columns, and the others match them by name. Large regular files go
straight to DuckDB. Small or irregular ones are read row by row, into one tidy file for it.
"""

import bisect
import csv
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fedweave.data.tables.cells import Cells
from fedweave.data.tables.delimited import Delimited
from fedweave.data.tables.headers import Hints, checked_names
from fedweave.data.tables.lines import MAX_LINE, is_zipped
from fedweave.data.tables.table_files import client_of, is_parquet, open_table, tables_in
from fedweave.data.tables.workbooks import Workbook
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.names import Names, listed, printable, quoted

LARGE_BYTES = 1 << 18
MAX_COLUMNS = 4096


Choice = Callable[[Names], Sequence[str]]


class FileRows(NamedTuple):
    """One file's rows, which are those from `start` up to the next part's."""

    name: str
    where: str
    start: int
    rows: Callable[[], Iterator[Any]] | None  # None where there are no lines


class Gathered:
    """`choose` picks, from the first file's columns, the `names` that are read."""

    def __init__(self, cells: Cells, source: Any, hints: Hints, choose: Choice) -> None:
        self.cells, self._hints, self._choose = cells, hints, choose
        self.names: Sequence[str] = ()
        self.parts: list[FileRows] = []
        self.typed = False  # whether some cells had types, and got their points from us
        self.points = True  # whether all sources are of kinds that are written with decimal points
        self.headerless = False
        self._first: Names | None = None
        self._waiting = 0
        self._tidy_path = cells.folder / "tidy.csv"
        with self._tidy_path.open("w", encoding="utf-8", errors="replace", newline="") as file:
            self._tidy = file
            if isinstance(source, Path):
                for path in tables_in(source) if source.is_dir() else [source]:
                    self._add_file(path)
            else:
                self._add_frame(source)
            self._flush()

    def sizes(self) -> list[int]:
        """How many rows each part has."""
        starts = [*(part.start for part in self.parts), self.cells.rows]
        return [end - start for start, end in itertools.pairwise(starts)]

    def place(self, row: int) -> str:
        """The file and line of a row. It reads the file again, so it is for errors."""
        part = self.parts[bisect.bisect_right(self.parts, row, key=lambda part: part.start) - 1]
        if part.rows is None:
            return f"{part.where}, row {row - part.start + 1}"
        line, _ = next(itertools.islice(part.rows(), row - part.start, None))
        return f"{part.where}, line {line}"

    def error(self, row: int, column: int, problem: str) -> FedweaveValueError:
        """`problem` goes on from the cell's value."""
        value = quoted(self.cells.row(row)[column])
        where = f"{self.place(row)}, column {quoted(self.names[column])}"
        return FedweaveValueError(f"{where}: {value} {problem}")

    def _add_file(self, path: Path) -> None:
        name = client_of(path)
        if is_parquet(path):
            return self._add_typed(path, None, name, printable(path))
        file = open_table(path, self._hints)
        columns = self._columns(file.names, file.where)
        self.parts.append(FileRows(name, file.where, self.cells.rows + self._waiting, file.rows))
        self.typed |= not isinstance(file, Delimited)
        self.points &= not isinstance(file, Workbook)
        if isinstance(file, Delimited):
            self.points &= file.separator == ","
            self.headerless |= file.header.line is None
            if path.stat().st_size > LARGE_BYTES and self._add_regular(file, columns):
                return None
        writer = csv.writer(self._tidy, quoting=csv.QUOTE_ALL, lineterminator="\n")
        for line, cells in file.rows():
            chosen = [cells[k] for k in columns]
            try:
                size = len("".join(chosen))
            except TypeError:
                nested = next(k for k, cell in enumerate(chosen) if not isinstance(cell, str))
                raise _nested(f"{file.where}, line {line}", self.names[nested]) from None
            if size > MAX_LINE:
                raise FedweaveValueError(
                    f"{file.where}, line {line}: a row has at most {MAX_LINE:,} characters."
                )
            writer.writerow(chosen)
            self._waiting += 1
        return None

    def _add_regular(self, file: Delimited, columns: Sequence[int]) -> bool:
        plain = all(file.names) and file.separator != " " and not self._hints.encoding
        if not plain or file.first_line != file.header.rows + 1:  # a line break in a name
            return False
        self._flush()
        options = {"delim": file.separator, "skip": file.header.rows}
        options["compression"] = "gzip" if is_zipped(file.path) else "none"
        return self.cells.add_text(file.path, len(file.names), columns, False, **options)

    def _add_frame(self, frame: Any) -> None:
        if any(getattr(getattr(frame, "index", None), "names", ())):
            frame = frame.reset_index(allow_duplicates=True)
        names = getattr(frame, "column_names", getattr(frame, "columns", None))
        if names is None:
            raise FedweaveTypeError(
                "Expected a path, a pandas data frame or an Arrow table, found "
                f"{type(frame).__name__}. For arrays, use ClientData.from_arrays."
            )
        self._add_typed(frame, list(map(str, names)), "table", "The table")

    def _add_typed(self, source: Any, given: list[str] | None, name: str, where: str) -> None:
        self._flush()
        described = self.cells.open_typed(source, where)
        names, types = checked_names(given or list(described), where), list(described.values())
        if "" in names:
            raise FedweaveValueError(f"{where}: column {names.index('') + 1} has no name.")
        if given is None:  # pandas stores its row numbers under such names
            names = ["" if name.startswith("__index_level_") else name for name in names]
        columns = self._columns(names, where)
        for k in columns:
            if types[k].id in ("list", "array", "struct", "map", "union", "blob"):
                raise _nested(where, names[k])
        self.parts.append(FileRows(name, where, self.cells.rows, None))
        self.typed = True
        self.cells.add_typed(columns, types, where)

    def _columns(self, found: Sequence[str], where: str) -> list[int]:
        """Where a file has the chosen columns."""
        names = Names(found, where)
        if self._first is None:
            self._first, self.names = names, self._choose(names)
            if len(self.names) > MAX_COLUMNS:
                raise FedweaveValueError(
                    f"{where} has {len(self.names):,} columns, and the most is {MAX_COLUMNS:,}. "
                    "Choose some with keep=, or give arrays to ClientData.from_arrays."
                )
            self.cells.create(len(self.names))
            return [names.find(name, "which is needed") for name in self.names]
        first = self.parts[0].where
        columns = [names.find(name, f"which {first} has") for name in self.names]
        if extra := [name for name in self._choose(names) if self._first.get(name) is None]:
            raise FedweaveValueError(
                f"{where} has {listed(extra)}, which {first} lacks. "
                "Give every file the same columns, or leave some out with drop=, or --drop."
            )
        return columns

    def _flush(self) -> None:
        if self._waiting:
            self._tidy.flush()
            width = len(self.names)
            options = {"delim": ",", "new_line": r"\n", "max_line_size": 5 * MAX_LINE}
            self.cells.add_text(self._tidy_path, width, range(width), True, **options)
            self._tidy.seek(0)
            self._tidy.truncate()
            self._waiting = 0


def _nested(where: str, name: str) -> FedweaveValueError:
    return FedweaveValueError(
        f"{where}: the column {quoted(name)} holds lists, objects or bytes, not numbers, dates or "
        "text. Spread it over several columns, or leave it out with drop=, or --drop."
    )
