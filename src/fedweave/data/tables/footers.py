"""Refuses a file whose last row is not a record, but a total, a mean or a note."""

import numpy as np

from fedweave.data.tables import dates
from fedweave.data.tables.collector import Gathered
from fedweave.data.tables.spellings import readings
from fedweave.names import folded, tidy

_TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt", "totaal", "totale", "soma"}
_MEANS = {"mean", "average"}


def refuse_footers(table: Gathered) -> None:
    firsts = {
        part.start + size - 1: part.start
        for part, size in zip(table.parts, table.sizes(), strict=True)
        if size > 2
    }
    for last, cells in table.cells.rows_at(list(firsts)).items():
        for k, word in enumerate(folded(cell).rstrip(":") for cell in cells):
            if word in _TOTALS | _MEANS and _sums_up(table, firsts[last], last, word in _MEANS):
                what = "means" if word in _MEANS else "totals"
                raise table.error(last, k, f"marks a row of {what}. Delete that row.")
        filled = [k for k, cell in enumerate(cells) if tidy(cell)]
        if len(cells) > 2 and len(filled) == 1 and _is_note(table, last, filled[0]):
            fix = "Delete that row, or write NA in its empty cells."
            raise table.error(last, filled[0], f"looks like a note below the table. {fix}")


def _sums_up(table: Gathered, first: int, last: int, mean: bool) -> bool:
    """Whether the last row holds the sum, or mean, of some column of the rows above."""
    for position in range(len(table.names)):
        for mark in ".,":
            values = table.cells.plain(position, mark)
            above = values[first:last]
            above = above[np.isfinite(above)]
            if np.count_nonzero(above) < 2:
                continue
            summary = above.mean() if mean else above.sum()
            # "Average" may be a grade, in a record that repeats an earlier one's values.
            if np.isclose(summary, values[last], 1e-3) and not (mean and values[last] in above):
                return True
    return False


def _is_note(table: Gathered, row: int, position: int) -> bool:
    """Several words that no other row has."""
    text = tidy(table.cells.row(row)[position])
    if " " not in text or readings(text) or dates.written(text):
        return False
    spellings, codes = table.cells.coded(position)
    return spellings[codes[row]].cells == 1
