"""Turns one column of cells into an array. Python reads only odd spellings, each once."""

import math
from collections import Counter
from typing import Any

import msgspec
import numpy as np

from fedweave.data.arrays import distinct_texts
from fedweave.data.schema import Column
from fedweave.data.store import Coded
from fedweave.data.tables import dates
from fedweave.data.tables.collector import Gathered
from fedweave.data.tables.inference import CellEvidence, declaration
from fedweave.data.tables.spellings import (
    NO_LABEL,
    NO_NUMBER,
    commonest_spellings,
    label,
    label_key,
    number,
)
from fedweave.names import folded, quoted, tidy
from fedweave.types import Array

MOST_LABELS = 100  # that a drafted column lists


def numbers(table: Gathered, survey: CellEvidence, column: Column) -> Array:
    """A column of numbers or dates, as float64 with NaN for what is missing."""
    style = "date" if column.kind == "date" else column.decimal or "."
    absent = NO_NUMBER.union(map(folded, column.missing))

    def value(text: str) -> float:
        return _day(text, column) if column.kind == "date" else number(text, column.decimal)

    values = table.cells.plain(survey.position, style)
    odd = ~np.isfinite(values)
    values[odd] = np.nan
    if odd.sum() > survey.missing_cells:
        spellings, codes = table.cells.coded(survey.position, style)
        read = np.full(len(spellings), np.nan)
        for code, (text, _, row) in enumerate(spellings):
            if folded(text) not in absent:
                read[code] = value(text)
                if not math.isfinite(read[code]):
                    raise survey.stray(row, text)
        values[odd] = read[codes[odd]]
    if marks := [mark for mark in map(value, column.missing) if math.isfinite(mark)]:
        values[np.isin(values, marks)] = np.nan
    return values


def narrowed(table: Gathered, position: int, values: Array, dtype: np.dtype[Any] | None) -> Array:
    """As `dtype`, or else float32, or integers where all are present and whole."""
    with np.errstate(invalid="ignore", over="ignore"):
        if dtype is None:
            largest = max(values.max(initial=0), -values.min(initial=0))
            whole = largest < 2**53 and np.array_equal(values, np.rint(values))
            dtype = np.dtype("float32" if not whole else "int32" if largest < 2**31 else "int64")
        result = values.astype(dtype)
        if dtype.kind in "iub":
            lost = (result != values) | (np.abs(values) >= 2**53)
        else:
            lost = np.isinf(result)
    if lost.any():
        fix = "Correct it, or choose another dtype for the column, with dtypes=."
        raise table.error(int(lost.argmax()), position, f"cannot be read as {dtype}. {fix}")
    return result


def categories(table: Gathered, position: int, column: Column) -> tuple[Coded, Column]:
    """Each category is spelled as it is declared, or else in its commonest way.

    The column comes back with its labels and missing spellings drafted.
    """
    spellings, codes = table.cells.coded(position)
    declared = set(column.labels)
    names = {label_key(name): name for name in reversed(column.labels)}
    absent = NO_LABEL.difference(names).union(map(label_key, column.missing))
    counts: Counter[str] = Counter()
    for text, cells, _ in spellings:
        counts[label(text)] += cells
    names = commonest_spellings(counts) | names | dict.fromkeys(absent, "")
    texts = [tidy(spelling.text) for spelling in spellings]
    read = [text if text in declared else names[label_key(text)] for text in texts]
    labels, inverse = distinct_texts(read)
    found = tuple(filter(None, labels))
    missing = [text for text, name in zip(texts, read, strict=True) if text and not name]
    drafted = msgspec.structs.replace(
        column,
        missing=tuple(dict.fromkeys([*column.missing, *missing])),
        labels=column.labels or (found if len(found) <= MOST_LABELS else ()),
    )
    return Coded(inverse[codes], labels), drafted


def owners(table: Gathered, position: int, as_typed: bool) -> tuple[Array, Array]:
    """The sorted ids in the client column, and the position among them of each row's.

    Unless they are taken `as_typed`, two ids that could be one client's are refused.
    """
    spellings, codes = table.cells.coded(position)
    typed = [tidy(spelling.text) for spelling in spellings]
    if "" in typed:
        row = spellings[typed.index("")].row
        raise table.error(row, position, "names no client. Fill it in, or delete the row.")
    first: dict[str, int] = {}
    for code, name in enumerate(() if as_typed else typed):
        if name != typed[other := first.setdefault(label_key(name.rstrip(".")), code)]:
            raise table.error(
                spellings[code].row,
                position,
                f"may be the client {quoted(typed[other])} ({table.place(spellings[other].row)}). "
                f"Spell it in one way, or declare {declaration(kind='category')} if they are two.",
            )
    ids, inverse = distinct_texts(typed)
    return ids, inverse[codes]


def _day(text: str, column: Column) -> float:
    if (date := dates.written(text)) is None:
        return math.nan
    found = date.readings(column.first_year)
    if len(date.orders) > 1 and column.order:
        return found.get(column.order, math.nan)
    return next(iter(found.values()), math.nan)
