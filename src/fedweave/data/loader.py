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
    """Reads a table, a folder of tables, or a published federated data set.

    Tables are CSV, TSV, JSON Lines, Parquet, Excel workbooks, pandas data frames and Arrow tables.
    Published formats are LEAF, TensorFlow Federated's SQLite and HDF5, IDX and npz. Of the
    options, those take only `client`, `dtypes` and `split`.

    Args:
        source: The path of a file or a folder, or a table in memory.
        client: The column that names each row's client. Without it, each file of a table is one
            client, named after the file. For npz it names an array, and for IDX an npz file.
        schema: How some or all columns are read, in any form that `Schema.of` takes. The rest is
            inferred from the data.
        columns: The columns' names, for files with no header.
        keep: The only columns to read.
        drop: Columns to leave out.
        dtypes: A dtype by column name or, for a table, one dtype for all numbers and dates.
        split: The split of a published data set, among `splits_of(source)`. By default the only
            one, or else `"train"`.
        separator: The character between fields. By default it is detected.
        sheet: A workbook's sheet, if several could be the table.
        encoding: The encoding of text that is not UTF-8, such as `"cp1252"`. It is never guessed.

    Returns:
        The data set. For a table, its `schema` says how every column was read.

    Raises:
        FedweaveError: The source cannot be read, or a value is ambiguous, as the date `01/02/2024`
            can be. The message says where, and how to fix it.

    Examples:
        >>> from pathlib import Path
        >>> lines = ["hospital,age,smoker", "Mercy,61,Yes", "Mercy,47,No", "St Anne,35,No"]
        >>> _ = Path("visits.csv").write_text("\\n".join(lines))
        >>> data = fw.data.load("visits.csv", client="hospital")
        >>> print(data.client_ids, data.sizes, data.batch_type)
        ['Mercy', 'St Anne'] [2 1] <age=int32[?],smoker=str[?]>
    """
    if isinstance(source, str | os.PathLike):
        source = Path(os.path.expanduser(source))
        if reader := reader_for(source):
            options = {"schema": schema, "columns": columns, "keep": keep, "drop": drop or None}
            options |= {"separator": separator, "sheet": sheet, "encoding": encoding}
            if given := [name for name, value in options.items() if value is not None]:
                raise FedweaveValueError(
                    f"{printable(source)} is not a table, so {listed(given)} cannot apply to it."
                )
            return reader(split=split, client=client, dtypes=dtypes)
    if split is not None:
        raise FedweaveValueError("A table has no splits of its own. Load it whole, then split it.")
    if not isinstance(client, str | None):
        raise FedweaveTypeError(f"client must be a column's name, got {client!r}.")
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
        raise FedweaveTypeError(f"{option} must be a list of columns' names, got {given!r}.")
    return names


def _check_text_options(separator: Any, encoding: Any) -> None:
    one_character = isinstance(separator, str) and len(separator) == 1
    if separator is not None and (not one_character or separator in '"\r\n'):
        raise FedweaveValueError(f"separator must be one character, got {separator!r}.")
    try:
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except (LookupError, TypeError):
        raise FedweaveValueError(f"There is no encoding {encoding!r}.") from None
