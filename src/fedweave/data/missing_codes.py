"""Finds numbers such as -9999 that seem to stand for missing values."""

import re

import numpy as np

from fedweave.data.client_data import ClientData
from fedweave.data.schema import Column, Schema
from fedweave.data.tables.dates import as_date
from fedweave.names import listed, quoted
from fedweave.types import Array

# As codebooks have them: 9, 99, 998, 999.9, 777, 8888, -1, -7, -99, -999.25, -32768.
_NUMBER = re.compile(r"-?(9+[5-8]?(\.9+|\.25)?|77+|88+)|-[1-8]|-111+|-3276[78]")
_DATE = re.compile(r"(0001|1753|1800|1900)-01-01|1899-12-3[01]|(2099|2999|9999)-.*")
_MOST = 6  # at each end of a column's range


def missing_code_warnings(data: ClientData) -> list[str]:
    """A sentence for each column that seems to hold a code, with the line that declares it.

    It reads the rows, so a private run must not print it. Only a table has such columns.
    """
    warnings = []
    for name, column in data.schema.columns.items() if data.schema else ():
        if column.kind != "category" and (codes := _codes(data.column(name), column)):
            entry = Column(missing=(*column.missing, *codes))
            line = Schema({name: entry}).to_toml().splitlines()[-1]
            rows = f"{sum(codes.values()):,} of {data.sizes.sum():,} rows"
            warnings.append(
                f"The column {quoted(name)} holds {listed(codes)} in {rows}, apart from its other "
                f"values. If that means missing, put this in the schema: {line}"
            )
    return warnings


def _codes(values: Array, column: Column) -> dict[str, int]:
    """Those at the ends of the range that look like codes and stand apart, with their counts."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    pattern = _DATE if column.kind == "date" else _NUMBER

    def text(k: int) -> str:
        if column.kind == "date":
            return as_date(float(distinct[k]))
        return np.format_float_positional(distinct[k], trim="-")

    def run(positions: range) -> int:
        ends = positions[:_MOST]
        return next((n for n, k in enumerate(ends) if not pattern.fullmatch(text(k))), len(ends))

    def is_apart(k: int, low: float, high: float) -> bool:
        value = float(distinct[k])
        # Among counts or measurements, a negative code need not be far to be out of place.
        negative = column.kind == "number" and value < 0 <= low and counts[k] > 1
        return max(low - value, value - high) > high - low or (negative and low - value > 1)

    # A real value, such as an age of 99, may look like a code too, so every cut is tried.
    size = len(distinct)
    below, above = run(range(size)), run(range(size)[::-1])
    cuts = [(a, b) for a in range(below + 1) for b in range(above + 1) if size - a - b > 1]
    for a, b in sorted(cuts, key=sum, reverse=True):
        ends = [*range(a), *range(size - b, size)]
        if all(is_apart(k, float(distinct[a]), float(distinct[size - b - 1])) for k in ends):
            return {text(k): int(counts[k]) for k in ends}
    return {}
