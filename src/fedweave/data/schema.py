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
    """How one column of a table is read. What is left out is inferred from the data.

    Attributes:
        kind: `"number"`, `"category"` or `"date"`. A date becomes days since 1970.
        missing: Spellings of a missing value, such as `"-999"`, besides the usual ones like `NA`.
        decimal: A number's decimal mark, `"."` or `","`.
        order: The order of a date's day, month and year: `"dmy"`, `"mdy"` or `"ymd"`.
        first_year: The earliest year that two digits can mean. 1950 gives 1950 to 2049.
        labels: How a category's known values are spelled. Other values may still occur.
    """

    kind: Kind | None = None
    missing: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    order: Literal["dmy", "mdy", "ymd"] | None = None
    first_year: Annotated[int, msgspec.Meta(ge=1, le=9900)] | None = None
    labels: tuple[str, ...] = ()

    def to_toml(self) -> str:
        """Writes the column as a schema file holds it.

        Returns:
            An inline TOML table of the fields that are set.
        """
        fields = msgspec.to_builtins(self).items()
        return "{ " + ", ".join(f"{key} = {_toml(value)}" for key, value in fields) + " }"


class Schema(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a table's columns are read. Pass one table's schema to `load` to read another alike.

    Attributes:
        columns: A `Column` by name.
        header: The columns' names, for a file that has no header itself.
        version: The version of the schema's format.

    Examples:
        >>> print(fw.data.Schema.of({"dose": {"decimal": ","}, "ward": "category"}).to_toml())
        version = 1
        <BLANKLINE>
        [columns]
        dose = { kind = "number", decimal = "," }
        ward = { kind = "category" }
    """

    columns: dict[str, Column] = {}
    header: tuple[str, ...] = ()
    version: Literal[1] = 1

    @staticmethod
    def of(declared: Any) -> "Schema":
        """Reads and checks a schema.

        Args:
            declared: A `Schema`, the path of a TOML file, that file's content as a dict, a dict of
                columns, or None. A column is a `Column`, a dict of its fields, or just its kind.

        Returns:
            The schema.

        Raises:
            FedweaveError: The file cannot be read, a key is unknown, or a field does not suit its
                column's kind.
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
            raise FedweaveTypeError(f"schema must be a file or a dict, got {declared!r}.")
        whole = dict(declared or {})
        if not isinstance(whole.get("columns"), Mapping):
            whole = {"columns": whole}
        whole["columns"] = {
            name: _column(column, f"{where}, column {quoted(str(name))}")
            for name, column in whole["columns"].items()
        }
        return _checked(whole, Schema, where)

    def to_toml(self) -> str:
        """Writes the schema, to edit or to keep.

        Returns:
            The text of a TOML file that `load` takes as `schema`.
        """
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
            fix = f"Did you mean {close[0]!r}?" if close else f"The keys are {listed(known)}."
            raise FedweaveValueError(f"{where}: there is no key {quoted(str(key))}. {fix}")
    try:
        return msgspec.convert(fields, struct)
    except msgspec.ValidationError as error:
        choices = {
            "kind": "A kind is 'number', 'category' or 'date'.",
            "decimal": "The decimal mark is '.' or ','.",
            "order": "The order is 'dmy', 'mdy' or 'ymd'.",
            "version": "This release reads version 1 (version = 1). A later one needs an upgrade.",
        }
        fix = "".join(f" {text}" for key, text in choices.items() if f"$.{key}`" in str(error))
        raise FedweaveValueError(f"{where}: {printable(error)}.{fix}") from None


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
