"""Reads the one sheet of a workbook that holds the table."""

import functools
import re
import zipfile
import zlib
from pathlib import Path
from xml.etree import ElementTree

import python_calamine as calamine

from fedweave.data.paths import reading
from fedweave.data.tables.blocks import Begin, Blocks, Hints, Outline
from fedweave.data.tables.headers import HEAD_ROWS, Record, below_header
from fedweave.data.tables.spellings import Unreadable, spelled
from fedweave.errors import FedweaveValueError
from fedweave.names import folded, listed, printable, quoted

_DAMAGE = calamine.CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError, KeyError
_CELL = rb'(?s)<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})(\d+)"([^>]*)(?<!/)>(.*?)</(?:\w+:)?c>'
_UNCALCULATED = rb"<(\w+:)?f\b[^>]*>([^<]*</[\w:]+>)?(?P<empty><(\w+:)?v ?/?>(</[\w:]+>)?)?"
_FORMULA = Unreadable("a formula with no stored value. Open the file in a spreadsheet and save it")
_MOST_EMPTY = 4_000_000  # cells that a sheet's rectangle may span, beyond 20 for each filled one


def read(path: Path, hints: Hints, begin: Begin) -> Blocks:
    wanted, where = hints.sheet, printable(path)
    with reading(path, "a workbook", *_DAMAGE), path.open("rb") as file:
        book = calamine.load_workbook(file)
        grids = [s for s in book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
        names = [each.name for each in grids if each.visible == calamine.SheetVisibleEnum.Visible]
        names = [s.name for s in grids if folded(s.name) == folded(wanted)] if wanted else names
        sheets = {name: _records(path, book, name) for name in names}
    found = [name for name, rows in sheets.items() if rows]
    found = [name for name in found if _may_be_the_table(sheets[name], hints)] or found
    if len(found) == 1:
        outline = Outline(f"{where}, sheet {quoted(found[0])}", (), unit="line", points=False)
        return below_header(iter(sheets[found[0]]), outline, hints, begin)
    if not found and not wanted:
        raise FedweaveValueError(f"{where} is empty.")
    problem = f"no rows on a sheet {quoted(wanted)}" if wanted else "several sheets with rows"
    raise FedweaveValueError(
        f"{where} has {problem}. Choose among {listed(book.sheet_names)} with sheet=, or --sheet."
    )


def _may_be_the_table(rows: list[Record], hints: Hints) -> bool:
    expected = hints.expected()
    wide = [cells for _, cells in rows[:HEAD_ROWS] if sum(map(bool, cells)) > 1]
    return any(not expected or expected.intersection(map(folded, cells)) for cells in wide)


def _records(path: Path, book: calamine.CalamineWorkbook, name: str) -> list[Record]:
    formulas = _uncalculated(path, name) if zipfile.is_zipfile(path) else []
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    except calamine.MergedCellsNotSupported:  # in OpenDocument
        sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
    (top, left), (_, right) = sheet.start or (0, 0), sheet.end or (0, 0)
    rows = {k: list(map(spelled, row)) for k, row in enumerate(sheet.to_python(), top)}
    for (first, column), (last, _) in merged:  # A value that spans rows belongs to each of them.
        if first in rows and left <= column <= right:
            for k in range(first + 1, min(last + 1, top + len(rows))):
                rows[k][column - left] = rows[first][column - left]
    for k, column in formulas:
        if left <= column <= right:  # Any other is in a column with no name.
            rows.setdefault(k, [""] * (right - left + 1))[column - left] = _FORMULA
    return [(k + 1, rows[k]) for k in sorted(rows)]


def _uncalculated(path: Path, name: str) -> list[tuple[int, int]]:
    """Where an xlsx sheet has formulas that calamine would give as empty cells.

    It refuses a sheet with a far stray cell, since calamine would fill the space between.
    """
    formulas, filled, height, width = [], 0, 0, 0
    for cell in re.finditer(_CELL, _xml(path, name)):
        letters, row, attributes, content = cell.groups()
        column = functools.reduce(lambda number, letter: 26 * number + letter - 64, letters, 0)
        filled, height, width = filled + 1, max(height, int(row)), max(width, column)
        found = b"f" in content and re.fullmatch(_UNCALCULATED, content)
        if found and not (found["empty"] and b't="str"' in attributes):  # That one gave "".
            formulas.append((int(row) - 1, column - 1))
    if height * width > _MOST_EMPTY + 20 * filled:
        raise FedweaveValueError(
            f"{printable(path)}, sheet {quoted(name)}: its {filled:,} cells reach row {height:,} "
            f"and column {width:,}. Delete those far from the table. Ctrl+End finds them."
        )
    return formulas


def _xml(path: Path, name: str) -> bytes:
    """That of a sheet, or nothing in an archive that is not xlsx."""
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return b""
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        sheet = {each.get("name"): each for each in book.iterfind(".//{*}sheet")}[name]
        own = next((value for key, value in sheet.items() if key.endswith("}id")), "")
        target = {link.get("Id"): link.attrib["Target"] for link in links}[own]
        return archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
