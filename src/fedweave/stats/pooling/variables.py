"""An analysis's expressions, checked against the columns before a client is asked."""

from typing import Any

import numpy as np

import fedweave as fw
from fedweave.data import ClientData
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.frames.cells import Cells, ColumnKind
from fedweave.frames.frame import RowSelection
from fedweave.frames.labels import Labelled
from fedweave.frames.syntax import Syntax, backticked, names_in, parsed, renamed
from fedweave.names import Names, quoted
from fedweave.stats.pooling.pool import Pool
from fedweave.types import TEXT

SITE = "site"  # names each row's client, unless a column has that name
_OWNER: dict[str, ColumnKind] = {SITE: "site"}


class Variables:
    """It notes the columns that each expression reads, for `selection`."""

    def __init__(self, pool: Pool, where: str | None) -> None:
        self._pool, self._read = pool, dict[str, ColumnKind]()
        self._types = _columns_of(pool.clients.every_column)
        kinds: dict[str, ColumnKind] = {
            name: "text" if type_.dtype == TEXT else "number" for name, type_ in self._types.items()
        }
        self.columns = [*_columns_of(pool.clients.batch_type)]  # that every client has
        self._kinds = kinds if Names([*kinds], "").get(SITE) is not None else kinds | _OWNER
        self._names = Names([*self._kinds], "The data")
        self._trial = Cells(_no_rows(self._types), self._kinds)
        self._where = None if where is None else self.number("where", where)

    def checked(self, role: str, given: Any) -> str:
        """The expression for `given`, which is one already, or else a column's whole name."""
        if not isinstance(given, str):
            raise FedweaveTypeError(
                f"{role} must be a column's name or an expression, as a string, got {given!r}."
            )
        if (position := self._names.get(given)) is not None:
            given = backticked(self._names.names[position])
        for typed in names_in(given):
            name = self._names.names[self._names.find(typed, f"which `{role}` names")]
            self._read[name] = self._kinds[name]
        if "site" in self._read.values() and self._pool.protection.secure:
            raise FedweaveValueError(
                f"{quoted(given)} would give each site sums of its own, which a secure sum is to "
                "hide. Leave out the protection, or the site."
            )
        self._trial.value(given)
        return given

    def number(self, role: str, given: Any) -> str:
        self._trial.numbers(expression := self.checked(role, given))
        return expression

    def meaning(self, role: str, given: str) -> Syntax:
        """Equal for two spellings of one expression. Its columns are not noted as read."""
        names, why = self._names, f"which `{role}` names"
        tree = parsed(given if names.get(given) is None else backticked(given))
        return renamed(tree, lambda typed: names.names[names.find(typed, why)])

    def is_category(self, expression: str) -> bool:
        return isinstance(self._trial.value(expression), Labelled)

    def selection(self, *needed: str | None) -> RowSelection:
        return RowSelection({**self._read}, self._where, (*dict.fromkeys(filter(None, needed)),))

    def rounding(self, expression: str) -> dict[str, float]:
        """The relative rounding of each column of floats that it reads."""
        read = [self._names.names[self._names.find(typed, "")] for typed in names_in(expression)]
        dtypes = {name: self._types[name].dtype for name in read if name in self._types}
        return {name: float(np.finfo(t).eps) for name, t in dtypes.items() if t.kind == "f"}


def _no_rows(types: dict[str, Any]) -> ClientData:
    empty = {name: np.zeros(0, object if t.dtype == TEXT else t.dtype) for name, t in types.items()}
    return ClientData.from_arrays(empty, [])


def _columns_of(batch_type: fw.Type) -> dict[str, Any]:
    """Those with one number or text in each row."""
    elements = batch_type.elements if isinstance(batch_type, fw.StructType) else ()
    types = {
        name: type_
        for name, type_ in elements
        if name and isinstance(type_, fw.TensorType)
        if len(type_.shape) == 1 and type_.dtype.kind != "c"
    }
    if not types:
        raise FedweaveTypeError(
            f"Statistics need named columns with one value in each row, found {batch_type}."
        )
    return types
