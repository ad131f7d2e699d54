"""Infers a column's kind, reads its numbers or dates, and stops where they allow two readings.

A column is of numbers, or dates, if at least half of its values look so. A doubtful value is read
by what is declared, or else by what its column shows, or else by what the other columns all show.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from fedweave.data.schema import Column, Kind
from fedweave.data.tables import dates
from fedweave.data.tables.cells import AS_ANY, AS_DATES, Spelling
from fedweave.data.tables.collector import Gathered
from fedweave.data.tables.spellings import ALIKE, NO_NUMBER, has_unit, readings
from fedweave.names import folded, quoted, tidy
from fedweave.types import Array

_MOST_MISSING = 20  # spellings that a drafted column lists


class CellEvidence:
    """What one column's cells show. A *style* is a decimal mark, or the order of a date's parts."""

    def __init__(self, table: Gathered, position: int, declared: Column) -> None:
        self._table, self._position, self._declared = table, position, declared
        self.shown: dict[str, int] = {}  # styles that some cell needs, and its row
        self._doubts: dict[frozenset[str], int] = {}  # the styles that a doubtful cell allows
        self._absent, self.kind = NO_NUMBER.union(map(folded, declared.missing)), declared.kind
        if self.kind != "category":
            self._spelled = table.cells.spelled(position, AS_ANY)
            present = [each for each in self._spellings() if not self._is_gap(each.text)]
            self.kind = self.kind or _kind(present)
        if self.kind == "date" and any(each.text in ALIKE for each in self._spellings()):
            self._spelled = table.cells.spelled(position, AS_DATES)  # A number may mean missing.
        for text, _, row in self._spellings() if self.kind != "category" else ():
            found = {} if self._is_gap(text) else self._readings(text, row)
            if len(found) == 1:
                self.shown.setdefault(next(iter(found)), row)
            elif len(set(found.values())) > 1:
                self._doubts.setdefault(frozenset(found), row)

    def numbers(self, others: Callable[[Kind | None], set[str]]) -> tuple[Array, Column]:
        """With NaN for what is missing. `others` gives the styles that all the columns show."""
        style, is_date = self._style(others), self.kind == "date"

        def value(found: dict[str, float]) -> float:
            return found.get(style or "", next(iter(found.values()), math.nan))

        def read(spelling: Spelling) -> float:
            text, _, row = spelling
            return math.nan if self._is_gap(text) else value(self._readings(text, row))

        values, declared = self._spelled.numbers(read), self._declared
        for text in declared.missing:
            found = {} if is_date else readings(text)
            if is_date and (date := dates.written(text)):
                found = date.readings(declared.first_year)
            values[values == value(found)] = np.nan
        gaps = [tidy(text) for text, _, _ in self._spellings() if self._is_gap(text)]
        missing = tuple(filter(None, dict.fromkeys([*declared.missing, *gaps[:_MOST_MISSING]])))
        settled = {"order" if is_date else "decimal": style}
        return values, replace(declared, kind=self.kind, missing=missing, **settled)

    def _spellings(self) -> list[Spelling]:
        return list(self._spelled.spellings.values())

    def _is_gap(self, text: str) -> bool:
        """A number may be the example for others, so a missing one is found by its value, later."""
        return folded(text) in self._absent and (self.kind == "date" or not readings(text))

    def _readings(self, text: str, row: int) -> dict[str, float]:
        """A cell's value under each style that fits it."""
        found = readings(text) if self.kind == "number" else {}
        if self.kind == "date" and (date := dates.written(text)):
            if date.short_year and not self._declared.first_year:
                fix = "Write it in full, or declare " + declaration(order="dmy", first_year=1950)
                fix += ", which means day first, in the years 1950 to 2049."
                raise self._error(row, f"has a year of two digits. {fix}")
            found = date.readings(self._declared.first_year)
        if found and all(map(math.isfinite, found.values())):
            return found
        if self.kind == "number" and has_unit(text):
            fix = declaration(kind="category")
            raise self._error(row, f"is a number with a unit. Remove the sign, or declare {fix}.")
        fix = declaration(missing=(tidy(self._table.cells.cell(row, self._position))[:60],))
        fix += ' if it means missing, or { kind = "category" } if the column is text.'
        raise self._error(row, f"is not a {self.kind}. Correct it, or declare {fix}")

    def _style(self, others: Callable[[Kind | None], set[str]]) -> str | None:
        declared, outlines = self._declared.decimal or self._declared.order, self._table.outlines
        styles = {declared, *self.shown} if declared else set(self.shown)
        # Files of different origin may differ in their marks, as long as no number is doubtful.
        if len(styles) > 1 and (self._doubts or self.kind == "date"):
            raise self._conflict(declared)
        if not self._doubts:
            return declared or (styles.pop() if len(styles) == 1 else None)
        if not styles:  # A typed number's point says nothing about how its author writes.
            styles = others(self.kind) - ({"."} if any(each.typed for each in outlines) else set())
        elif len(outlines) > 1 and not declared:  # The doubt may be in a file with other habits.
            styles = others(self.kind)
        if self.kind == "number" and not styles and all(each.points for each in outlines):
            styles = set() if any("," in each.text for each in self._spellings()) else {"."}
        if len(styles) == 1 and all(styles <= allowed for allowed in self._doubts):
            return min(styles)
        row = min(self._doubts.values())
        if self.kind == "date":
            fix = declaration(order="dmy")
            raise self._error(row, f'may have its day or its month first. Declare {fix}, or "mdy".')
        point, comma = readings(self._table.cells.cell(row, self._position)).values()
        fix = f'Declare {declaration(decimal=".")} for the first, or else ",".'
        raise self._error(row, f"may be {point:g} or {comma:g}. {fix}")

    def _conflict(self, declared: str | None) -> Exception:
        key, other = "decimal" if self.kind == "number" else "order", "the schema says"
        first = declared or next(iter(self.shown))
        style, row = next(item for item in self.shown.items() if item[0] != first)
        if not declared:
            value = self._table.cells.cell(self.shown[first], self._position)
            other = f"{quoted(value)} ({self._table.place(self.shown[first])}) needs"
        fix = f"Write all of the column's {self.kind}s in one way."
        return self._error(row, f'needs {key} = "{style}", but {other} {key} = "{first}". {fix}')

    def _error(self, row: int, problem: str) -> Exception:
        return self._table.error(row, self._position, problem)


def declaration(**fields: Any) -> str:
    return f"{Column(**fields).to_toml()} for the column (in schema=, or a --schema file)"


def _kind(present: list[Spelling]) -> Kind:
    total = sum(spelling.cells for spelling in present)
    if 2 * sum(cells for text, cells, _ in present if readings(text) or has_unit(text)) >= total:
        return "number"
    if 2 * sum(cells for text, cells, _ in present if dates.written(text)) >= total:
        return "date"
    return "category"
