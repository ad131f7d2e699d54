"""Refuses a row that is not a record: units under the header, or a total or a note at the end.

It looks at all of a file's columns, so that its verdict does not depend on which ones are read.
"""

import math
import tempfile

import numpy as np

from fedweave.data.schema import Column
from fedweave.data.tables import dates
from fedweave.data.tables.blocks import CellBlock, Hints, Outline
from fedweave.data.tables.cells import AS_ANY, AS_TEXT, Spelled, TextCells
from fedweave.data.tables.folders import TablePart
from fedweave.data.tables.spellings import NO_NUMBER, readings
from fedweave.errors import FedweaveValueError
from fedweave.names import folded, quoted, tidy

_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "totaal", "totale", "soma"}
_MEANS = {"mean", "average"}


def refuse_strays(
    part: TablePart, outline: Outline, first: CellBlock, last: CellBlock, hints: Hints
) -> None:
    def error(block: CellBlock, row: int, k: int, problem: str) -> FedweaveValueError:
        place = f"{outline.where}, {outline.unit} {block.lines[row]}"
        cell = f"column {quoted(outline.names[k])}: {quoted(block.columns[k][row])}"
        return FedweaveValueError(f"{place}, {cell} {problem}")

    named = [k for k, name in enumerate(outline.names) if name]
    if outline.header and (units := _units(first, outline, named, hints)):
        raise error(first, 0, units[0], "is not a number, and looks like a unit. Delete that row.")
    every = list(last.columns)  # pandas writes "Total" among the row names.
    words = {k: folded(last.columns[k][-1]).rstrip(":") for k in every if tidy(last.columns[k][-1])}
    for k, word in words.items():
        is_note = len(named) > 2 and len(words) == 1 and " " in word and not _is_value(word)
        if word not in _TOTALS | _MEANS and not is_note:
            continue
        with tempfile.TemporaryFile() as file:
            cells = TextCells(file)
            for block in part.read(lambda _: every):
                cells.add([block.columns[j] for j in every])
            spellings, codes, _ = cells.spelled(every.index(k), AS_TEXT)
            if is_note and cells.rows > 2 and spellings[codes[-1]].cells == 1:
                fix = "Delete that row, or write NA in its empty cells."
                raise error(last, -1, k, f"looks like a note below the table. {fix}")
            for column in (cells.spelled(j, AS_ANY) for j in range(len(every)) if not is_note):
                if any(_sums_up(column, mark, word in _MEANS) for mark in ".,"):
                    what = "means" if word in _MEANS else "totals"
                    raise error(last, -1, k, f"marks a row of {what}. Delete that row.")


def _is_value(text: str) -> bool:
    return bool(readings(text) or dates.written(text))


def _units(first: CellBlock, outline: Outline, named: list[int], hints: Hints) -> list[int]:
    """The columns with a word above their numbers, if that is what the first row is made of."""
    words, units = [k for k in named if folded(first.columns[k][0]) not in NO_NUMBER], []
    declared = hints.declared()
    for k in words if not any(_is_value(first.columns[k][0]) for k in words) else ():
        head = map(folded, first.columns[k][:20])
        word, *below = (text for text in head if text not in NO_NUMBER)
        column = declared.get(folded(outline.names[k]), Column())
        if column.kind != "category" and word not in map(folded, column.missing):
            units += [k] if below and all(map(_is_value, below)) else []
    return units if len(units) > 1 or len(words) == 1 < len(named) else []


def _sums_up(column: Spelled, mark: str, mean: bool) -> bool:
    """Whether the last value is the sum, or mean, of those above."""
    values = column.numbers(lambda spelling: readings(spelling.text).get(mark, math.nan))
    above = values[:-1][np.isfinite(values[:-1])]
    # "Average" may be a grade, in a record that repeats an earlier one's values.
    if np.count_nonzero(above) < 2 or (mean and values[-1] in above):
        return False
    return bool(np.isclose(above.mean() if mean else above.sum(), values[-1], 1e-3))
