"""The value of an expression in each row of a table.

A missing number is NaN, and a truth is 1, 0 or NaN. As in R and SQL, whatever depends on a missing
value is missing, so `a or b` is true if `a` is, even where `b` is missing.
"""

import datetime
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from fedweave.data import ClientData
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.frames.labels import MISSING, Labelled
from fedweave.frames.syntax import Applied, ColumnName, Syntax, names_in, parsed
from fedweave.names import Names, listed, quoted
from fedweave.types import Array, StructType

ColumnKind = Literal["number", "text", "site"]
_Operand = Array | Labelled | str | float

_OF_ONE: dict[str, Callable[..., Array]] = {
    name: getattr(np, name)
    for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "floor", "ceil", "round")
}
_FUNCTIONS = {name: (function, 1) for name, function in _OF_ONE.items()}
_FUNCTIONS |= {"minimum": (np.minimum, 2), "maximum": (np.maximum, 2)}
_ARITHMETIC = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power}
_NUMERIC = _FUNCTIONS | {sign: (f, 2) for sign, f in _ARITHMETIC.items()}
_NUMERIC |= {"negative": (np.negative, 1)}
_ORDERS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
_IN_R = {"ceiling": "ceil", "pmin": "minimum", "pmax": "maximum", "is.na": "isna"}


class Concealment(NamedTuple):
    """The expressions that a site treats as missing, and which sets of rows it finds too small."""

    withheld: frozenset[str] = frozenset()
    is_few: Callable[[Array], bool] = lambda _: False


NOTHING_CONCEALED = Concealment()


class Cells:
    """`kinds` names the only columns that may be read. The kind `site` is each row's client."""

    def __init__(
        self,
        rows: ClientData,
        kinds: Mapping[str, ColumnKind],
        concealment: Concealment = NOTHING_CONCEALED,
    ) -> None:
        self.concealment = concealment
        self.rows, self._kinds, self._names = rows, kinds, Names([*kinds], "The request")
        self.owners = np.repeat(np.arange(len(rows), dtype=np.int32), rows.sizes)
        fields = rows.batch_type.names if isinstance(rows.batch_type, StructType) else ()
        self._own = Names([name or "" for name in fields], "The data")
        self._text = dict[str, Labelled]()

    def value(self, source: str) -> Array | Labelled:
        """Numbers come in their column's own dtype, if no arithmetic has touched them."""
        try:
            with np.errstate(all="ignore"):
                found = self._evaluated(parsed(source))
                if source in self.concealment.withheld:
                    absent = Labelled(np.full(len(self.owners), MISSING), [], is_exact=False)
                    found = absent if isinstance(found, Labelled) else np.nan
                return found if isinstance(found, Labelled) else self._rowwise(found)
        except _Misuse as misuse:
            raise FedweaveTypeError(f"In {quoted(source)}, {misuse}.") from None

    def numbers(self, source: str) -> Array:
        if isinstance(found := self.value(source), Labelled):
            raise FedweaveTypeError(
                f"{quoted(source)} must be a number, but is a category. To choose one of its "
                f"labels, compare it, as in \"{source} == 'yes'\"."
            )
        return found.astype(np.float64, copy=False)

    def labels(self, source: str) -> Labelled:
        found = self.value(source)
        return found if isinstance(found, Labelled) else Labelled.of_numbers(found)

    def truths(self, source: str) -> Array:
        found = self.numbers(source)
        if ((found != 0) & (found != 1) & ~np.isnan(found)).any():
            raise FedweaveValueError(
                f"{quoted(source)} must be true or false in each row, as 'age >= 18' is."
            )
        return found

    def lacks_input(self, source: str) -> Array:
        """Whether any column that the expression reads is missing."""
        is_withheld = np.full(len(self.owners), source in self.concealment.withheld)
        columns = map(self._column, names_in(source))
        return functools.reduce(np.logical_or, map(is_missing, columns), is_withheld)

    def _column(self, typed: str) -> Array | Labelled:
        name = self._names.names[self._names.find(typed, "which an expression names")]
        if self._kinds[name] == "site":
            return Labelled(self.owners, self.rows.client_ids, is_exact=True)
        if name in self._text:
            return self._text[name]
        own = self._own.names[self._own.find(name, "which the request names")]
        column = self.rows.column(own)
        if column.ndim > 1 or (column.dtype == object) != (self._kinds[name] == "text"):
            raise FedweaveTypeError(
                f"The column {quoted(name)} must have one {self._kinds[name]} in each row."
            )
        if column.dtype != object:
            return column
        declared = self.rows.schema.columns.get(own) if self.rows.schema else None
        self._text[name] = Labelled.of_text(column, declared.labels if declared else ())
        return self._text[name]

    def _rowwise(self, operand: _Operand) -> Array:
        if isinstance(operand, Labelled | str):
            raise _Misuse("text stands where a number is needed")
        return np.broadcast_to(operand, self.owners.shape)

    def _evaluated(self, tree: Syntax) -> _Operand:
        if not isinstance(tree, Applied):
            return self._column(tree.name) if isinstance(tree, ColumnName) else tree
        function = _IN_R.get(tree.function, tree.function)
        operands = map(self._evaluated, tree.operands)  # one at a time, since there may be many
        match function, len(tree.operands):
            case "I", 1:
                return next(operands)
            case "C", 1:
                only = next(operands)
                return (
                    only if isinstance(only, Labelled) else Labelled.of_numbers(self._rowwise(only))
                )
            case "isna", 1:
                only = next(operands)
                return is_missing(only if isinstance(only, Labelled) else self._rowwise(only))
            case "not", 1:
                return 1 - self._truth(next(operands))
            case "and", _:
                return 1 - functools.reduce(_either, (1 - self._truth(x) for x in operands))
            case "or", _:
                return functools.reduce(_either, map(self._truth, operands))
            case "==" | "in", _:
                first = next(operands)
                return functools.reduce(_either, (self._equal(first, x) for x in operands))
            case "!=", _:
                return 1 - self._equal(*operands)
            case sign, _ if sign in _ORDERS:
                return self._compared(_ORDERS[sign], *operands)
            case name, count if name in _NUMERIC and _NUMERIC[name][1] == count:
                wide = [self._rowwise(x).astype(np.float64, copy=False) for x in operands]
                return _unless_missing(_NUMERIC[name][0](*wide), *wide)
        raise _Misuse(
            f"there is no function {quoted(function)} of {len(tree.operands)} arguments. "
            f"The functions are {listed(['C', 'I', 'isna', *_FUNCTIONS], 20)}"
        )

    def _truth(self, operand: _Operand) -> Array:
        numbers = self._rowwise(operand)
        return _unless_missing(numbers != 0, numbers)

    def _equal(self, left: _Operand, right: _Operand) -> Array:
        if isinstance(right, Labelled):
            left, right = right, left
        if not isinstance(left, Labelled):
            return self._compared(np.equal, left, right)
        if isinstance(right, Labelled):
            same, absent = left.places(right.labels) == right.codes, is_missing(right)
        elif isinstance(right, np.ndarray):
            raise _Misuse("a category is compared with a column of numbers")
        else:
            same, absent = left.has(right), np.zeros(1, bool)
        return np.where(absent | is_missing(left), np.nan, same)

    def _compared(self, order: Callable[..., Array], *pair: _Operand) -> Array:
        """A constant takes the column's dtype, so a `float32` dose of 0.1 equals 0.1."""
        sides: list[Any] = [_days(side) if isinstance(side, str) else side for side in pair]
        rowwise = [*map(self._rowwise, sides)]
        return _unless_missing(order(*sides), *rowwise)


class _Misuse(Exception):
    """An expression that makes no sense for its columns."""


def is_missing(value: Array | Labelled) -> Array:
    return value.codes == MISSING if isinstance(value, Labelled) else np.isnan(value)


def _unless_missing(result: Array, *operands: Array) -> Array:
    return np.where(functools.reduce(np.logical_or, map(np.isnan, operands)), np.nan, result)


def _either(a: Array, b: Array) -> Array:
    return np.where((a == 1) | (b == 1), 1.0, a + b)


def _days(text: str) -> int:
    """A date, as `fw.data.load` holds one."""
    try:
        return (datetime.date.fromisoformat(text) - datetime.date(1970, 1, 1)).days
    except ValueError:
        raise _Misuse(
            f"a number is compared with {quoted(text)}, which is no date such as '2024-01-31'"
        ) from None
