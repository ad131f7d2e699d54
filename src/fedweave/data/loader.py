"""`load`: from a path or a data frame to clients' data."""

import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fedweave.data.client_data import ClientData
from fedweave.data.formats.detection import reader_for
from fedweave.data.schema import Schema
from fedweave.data.tables.headers import Hints
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.names import listed, printable


def load(
    source: Any,
    client: str | None = None,
    *,
    schema: Any = None,
    columns: Sequence[str] | None = None,
    keep: Sequence[str] | None = None,
    drop: Sequence[str] = (),
    dtypes: Any = None,
    split: str | None = None,
    separator: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> ClientData:
    """Reads a table, a folder of tables, a pandas or Arrow table, or a benchmark's own format.

    `client` is the column that names each row's owner. Without it, each file is one client, whose
    rows keep their order. `schema` declares how some or all columns are read (see `Schema.of`); the
    rest is drafted, and the result's `schema` holds the whole. `columns` names the columns of files
    with no header. Only the columns in `keep`, and none in `drop`, are read. `dtypes` is one dtype
    for all numbers and dates, or a dict by column. `split` is for formats that have splits.
    """
    if isinstance(source, str | os.PathLike):
        source = Path(os.path.expanduser(source))
        if reader := reader_for(source):
            options = {"schema": schema, "columns": columns, "keep": keep, "drop": drop or None}
            options |= {"separator": separator, "sheet": sheet, "encoding": encoding}
            if given := [name for name, value in options.items() if value is not None]:
                raise FedweaveValueError(
                    f"{printable(source)} is no table, so {listed(given)} cannot apply to it."
                )
            return reader(split=split, client=client, dtypes=dtypes)
    if split is not None:
        raise FedweaveValueError("A table has no splits of its own. Load it whole, then split it.")
    if not isinstance(client, str | None):
        raise FedweaveTypeError(f"client must be a column's name, found {client!r}.")
    _check_text_options(separator, encoding)
    declared = Schema.of(schema)
    keep = None if keep is None else _names("keep", keep)
    header = _names("columns", declared.header if columns is None else columns)
    expected = [client] if client else keep or list(declared.columns)
    hints = Hints(header, expected, separator, sheet, encoding)

    from fedweave.data.tables import reader as tabular  # imports DuckDB

    store, whole = tabular.read(source, client, declared, hints, keep, _names("drop", drop), dtypes)
    return ClientData(store, schema=whole)


def _names(option: str, given: Any) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise FedweaveTypeError(f"{option} must be a list of columns' names, found {given!r}.")
    return names


def _check_text_options(separator: Any, encoding: Any) -> None:
    one_character = isinstance(separator, str) and len(separator) == 1
    if separator is not None and (not one_character or separator in '"\r\n'):
        raise FedweaveValueError(f"separator must be one character, found {separator!r}.")
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except (LookupError, TypeError):
        raise FedweaveValueError(f"There is no encoding {encoding!r}.") from None
