"""Reads the one sheet of a workbook that holds the table."""

from collections.abc import Iterator
from pathlib import Path

import python_calamine as calamine

from fedweave.data.tables.headers import HEAD_ROWS, Hints, Row, find_header, rows_below
from fedweave.data.tables.spellings import spelled
from fedweave.errors import FedweaveValueError
from fedweave.names import folded, listed, printable, quoted


class Workbook:
    def __init__(self, path: Path, hints: Hints) -> None:
        self.path, self._hints = path, hints
        name, rows = self._sheet()
        self.where = f"{printable(path)}, sheet {quoted(name)}"
        self._header = find_header(rows[:HEAD_ROWS], hints, self.where)
        self.names, self._rows = self._header.names, rows

    def rows(self) -> Iterator[Row]:
        rows, self._rows = self._rows or self._sheet()[1], []  # many sheets are never held at once
        return rows_below(self._header, iter(rows), self.where, None)

    def _sheet(self) -> tuple[str, list[Row]]:
        wanted, where = self._hints.sheet, printable(self.path)
        try:
            with self.path.open("rb") as file, calamine.load_workbook(file) as book:
                names = book.sheet_names
                sheets = {
                    about.name: _sheet_rows(book, about.name)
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
        wide = [row.cells for row in rows[:HEAD_ROWS] if sum(map(bool, row.cells)) > 1]
        return any(not expected or expected.intersection(map(folded, cells)) for cells in wide)


def _sheet_rows(book: calamine.CalamineWorkbook, name: str) -> list[Row]:
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    except calamine.MergedCellsNotSupported:  # in OpenDocument
        sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
    if sheet.start is None:
        return []
    top, left = sheet.start
    rows = [[spelled(cell) for cell in row] for row in sheet.to_python()]
    for (first, column), (last, _) in merged:
        # A value that spans rows belongs to each of them.
        if 0 <= first - top < len(rows) and 0 <= column - left < len(rows[0]):
            for row in rows[first - top + 1 : last - top + 1]:
                row[column - left] = rows[first - top][column - left]
    return [Row(line, cells) for line, cells in enumerate(rows, top + 1)]
