"""Completes a schema from the cells, and stops where they allow two readings.

A column is of numbers, or dates, if at least half of its values look so. A doubtful value is read
by what is declared, or else by what its column shows, or else by what the other columns all show.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from fedweave.data.schema import Column, Kind
from fedweave.data.tables import dates
from fedweave.data.tables.cells import Spelling
from fedweave.data.tables.collector import Gathered
from fedweave.data.tables.spellings import NO_NUMBER, has_unit, readings
from fedweave.names import folded, quoted, tidy

_MOST_MISSING = 20  # spellings that a drafted column lists


class CellEvidence:
    """What one column's cells show. A *style* is a decimal mark, or the order of a date's parts."""

    def __init__(self, table: Gathered, position: int, declared: Column) -> None:
        self._table, self.position, self._declared = table, position, declared
        self.shown: dict[str, int] = {}  # styles that some cell needs, and its row
        self._doubts: dict[frozenset[str], int] = {}  # the styles that a doubtful cell allows
        self.missing_cells, self._commas = 0, False
        self._missing: list[str] = []
        self.kind: Kind = "category"
        if declared.kind == "category":
            return
        absent = NO_NUMBER.union(map(folded, declared.missing))
        present = []
        for spelling in table.cells.survey(position):
            if folded(spelling.text) not in absent or self._stands_for_others(spelling):
                present.append(spelling)
            else:
                self.missing_cells += spelling.cells
                self._missing.append(tidy(spelling.text))
        self.kind = declared.kind or _kind(present)
        if self.kind == "number":
            self._study_numbers(present)
        elif self.kind == "date":
            self._study_dates(present)

    def settled(self, others: Sequence["CellEvidence"]) -> Column:
        if self.kind == "category":
            return msgspec.structs.replace(self._declared, kind="category")
        missing = dict.fromkeys([*self._declared.missing, *self._missing[:_MOST_MISSING]])
        style = {"decimal" if self.kind == "number" else "order": self._style(others)}
        return msgspec.structs.replace(
            self._declared, kind=self.kind, missing=tuple(filter(None, missing)), **style
        )

    def _stands_for_others(self, spelling: Spelling) -> bool:
        """Numbers that are declared missing are found by their value, later."""
        return self._declared.kind != "date" and bool(readings(spelling.text))

    def _study_numbers(self, present: list[Spelling]) -> None:
        self._commas = any("," in spelling.text for spelling in present)
        for text, _, row in present:
            if found := readings(text):
                self._note(found, row)
            elif has_unit(text):
                fix = declaration(kind="category")
                raise self._error(
                    row, f"is a number with a unit. Remove the sign, or declare {fix}."
                )
            else:
                raise self.stray(row, text)

    def _study_dates(self, present: list[Spelling]) -> None:
        for text, _, row in present:
            if (date := dates.written(text)) is None:
                continue  # reported when it is converted
            if date.short_year and not self._declared.first_year:
                fix = declaration(order="dmy", first_year=1950)
                raise self._error(
                    row,
                    f"has a year of two digits. Write it in full, or declare {fix}, "
                    "which means day first, in the years 1950 to 2049.",
                )
            if len(date.orders) > 1:
                self._note(date.readings(self._declared.first_year), row)

    def _note(self, found: dict[str, float], row: int) -> None:
        if len(found) == 1:
            self.shown.setdefault(next(iter(found)), row)
        elif len(set(found.values())) > 1:
            self._doubts.setdefault(frozenset(found), row)

    def _style(self, others: Sequence["CellEvidence"]) -> str | None:
        declared = self._declared.decimal or self._declared.order
        styles = {declared, *self.shown} if declared else set(self.shown)
        # Files of different origin may differ in their marks, as long as no number is doubtful.
        if len(styles) > 1 and (self._doubts or self.kind == "date"):
            raise self._conflict(declared)
        if declared or not self._doubts:
            return declared or (styles.pop() if len(styles) == 1 else None)
        table = self._table
        everywhere = {s for other in others if other.kind == self.kind for s in other.shown}
        if not styles:
            # A typed number's point says nothing about how its author writes.
            styles = everywhere - {"."} if table.typed else everywhere
        elif len(table.parts) > 1:
            styles = everywhere  # the doubtful value may be in a file with other habits
        row = min(self._doubts.values())
        text = table.cells.row(row)[self.position]
        if self.kind == "number" and not styles and table.points and not self._commas:
            styles = {"."}
        if len(styles) == 1 and all(styles <= allowed for allowed in self._doubts):
            return styles.pop()
        if self.kind == "date":
            fix = declaration(order="dmy")
            raise self._error(row, f'may have its day or its month first. Declare {fix}, or "mdy".')
        point, comma = (f"{value:g}" for value in readings(text).values())
        fix = declaration(decimal=".")
        raise self._error(
            row, f'may be {point} or {comma}. Declare {fix} for the first, or else ",".'
        )

    def _conflict(self, declared: str | None) -> Exception:
        key = "decimal" if self.kind == "number" else "order"
        first = declared or next(iter(self.shown))
        style, row = next(item for item in self.shown.items() if item[0] != first)
        if declared:
            other = "the schema says"
        else:
            value = self._table.cells.row(self.shown[first])[self.position]
            other = f"{quoted(value)} ({self._table.place(self.shown[first])}) needs"
        return self._error(
            row,
            f'needs {key} = "{style}", but {other} {key} = "{first}". '
            f"Write all of the column's {self.kind}s in one way.",
        )

    def stray(self, row: int, text: str) -> Exception:
        fix = declaration(missing=(tidy(text)[:60],))
        return self._error(
            row,
            f"is not a {self.kind}. Correct it, or declare {fix} if it means missing, "
            'or { kind = "category" } if the column is text.',
        )

    def _error(self, row: int, problem: str) -> Exception:
        return self._table.error(row, self.position, problem)


def declaration(**fields: Any) -> str:
    return f"{Column(**fields).to_toml()} for the column (in schema=, or a --schema file)"


def _kind(present: list[Spelling]) -> Kind:
    total = sum(spelling.cells for spelling in present)
    if 2 * sum(cells for text, cells, _ in present if readings(text) or has_unit(text)) >= total:
        return "number"
    if 2 * sum(cells for text, cells, _ in present if dates.written(text)) >= total:
        return "date"
    return "category"
