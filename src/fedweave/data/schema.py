"""How a table's columns are read. It is plain data, to be printed, edited and stored."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.names import listed, printable, quoted

Kind = Literal["number", "category", "date"]
_ONLY_FOR = {"decimal": "number", "order": "date", "first_year": "date", "labels": "category"}


class Column(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a table's column is read. What is left out is drafted from the data."""

    kind: Kind | None = None
    missing: tuple[str, ...] = ()  # beside the usual spellings
    decimal: Literal[".", ","] | None = None
    order: Literal["dmy", "mdy", "ymd"] | None = None
    first_year: Annotated[int, msgspec.Meta(ge=1, le=9900)] | None = None  # of two-digit years
    labels: tuple[str, ...] = ()  # how known categories are spelled; others may still occur

    def to_toml(self) -> str:
        fields = msgspec.to_builtins(self).items()
        return "{ " + ", ".join(f"{key} = {_toml(value)}" for key, value in fields) + " }"


class Schema(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A `Column` for each name. `header` names the columns of a file that has no header itself."""

    columns: dict[str, Column] = {}
    header: tuple[str, ...] = ()
    version: Literal[1] = 1

    @staticmethod
    def of(declared: Any) -> "Schema":
        """From a schema, a TOML file, that file's content as a dict, or a dict of columns.

        A column is a `Column`, a dict of its fields, or just its kind.
        """
        where = "The schema"
        if isinstance(declared, str | os.PathLike):
            where = printable(declared)
            try:
                declared = tomllib.loads(Path(declared).read_text("utf-8-sig"))
            except (OSError, ValueError) as error:
                raise FedweaveValueError(f"Cannot read the schema {where}: {error}.") from None
            if not declared:
                raise FedweaveValueError(f"The schema {where} is empty.")
        if isinstance(declared, Schema):
            declared = msgspec.structs.asdict(declared)
        if not isinstance(declared, Mapping | None):
            raise FedweaveTypeError(f"schema must be a file or a dict, found {declared!r}.")
        whole = dict(declared or {})
        if not isinstance(whole.get("columns"), Mapping):
            whole = {"columns": whole}
        whole["columns"] = {
            name: _column(column, f"{where}, column {quoted(str(name))}")
            for name, column in whole["columns"].items()
        }
        return _checked(whole, Schema, where)

    def to_toml(self) -> str:
        """The text of a file that `schema=` takes."""
        lines = [f"version = {self.version}"]
        if self.header:
            lines.append(f"header = {_toml(self.header)}")
        lines += ["", "[columns]"]
        for name, column in self.columns.items():
            key = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)
            lines.append(f"{key} = {column.to_toml()}")
        return "\n".join(lines) + "\n"


def _column(declared: Any, where: str) -> Column:
    if isinstance(declared, str):
        declared = {"kind": declared}
    elif isinstance(declared, Column):
        declared = msgspec.to_builtins(declared)
    if isinstance(declared, Mapping):  # people write missing = [-999] and labels = [1, 2, 3]
        declared = {
            key: [str(item) for item in value] if isinstance(value, list | tuple) else value
            for key, value in declared.items()
        }
    column: Column = _checked(declared, Column, where)
    for field, kind in _ONLY_FOR.items():
        if getattr(column, field):
            if column.kind not in (None, kind):
                raise FedweaveValueError(f"{where}: {field} is for a {kind}, not a {column.kind}.")
            column = msgspec.structs.replace(column, kind=kind)
    return column


def _checked(fields: Any, struct: Any, where: str) -> Any:
    known = struct.__struct_fields__
    for key in fields if isinstance(fields, Mapping) else ():
        if key not in known:
            close = difflib.get_close_matches(str(key), known, 1)
            mend = f"Did you mean {close[0]!r}?" if close else f"The keys are {listed(known)}."
            raise FedweaveValueError(f"{where}: there is no key {quoted(str(key))}. {mend}")
    try:
        return msgspec.convert(fields, struct)
    except msgspec.ValidationError as error:
        choices = {
            "kind": "A kind is 'number', 'category' or 'date'.",
            "decimal": "The decimal mark is '.' or ','.",
            "order": "The order is 'dmy', 'mdy' or 'ymd'.",
            "version": "This release reads version 1 (version = 1). A later one needs an upgrade.",
        }
        mend = "".join(f" {text}" for key, text in choices.items() if f"$.{key}`" in str(error))
        raise FedweaveValueError(f"{where}: {printable(error)}.{mend}") from None


def _toml(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if not isinstance(value, str):
        return str(value)
    text = value.replace("\\", "\\\\").replace('"', '\\"')
    escapes = (
        c if c.isprintable() else f"\\u{ord(c):04x}" if ord(c) < 2**16 else f"\\U{ord(c):08x}"
        for c in text
    )
    return f'"{"".join(escapes)}"'
