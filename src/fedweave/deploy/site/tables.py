"""A site's own file, as the sources that `fedweave serve` asks for."""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedweave.data import ClientData, Schema, load, split_rows
from fedweave.deploy.protocol.manifest import TableRecipe
from fedweave.errors import FedweaveValueError
from fedweave.names import Names, quoted
from fedweave.tabular import survey
from fedweave.tabular.holdout import groups_of
from fedweave.tabular.roles import with_target
from fedweave.tabular.sources import is_table

TRAIN, TEST, NUMBERS, LABELS = "train", "test", "numbers", "labels of "


@dataclasses.dataclass(frozen=True)
class File:
    """With what only the site's operator knows of it. `schema` says how its cells are spelled."""

    path: Any
    columns: list[str] | None = None
    schema: Any = None
    separator: str | None = None
    sheet: str | None = None
    encoding: str | None = None


def sources(
    table: TableRecipe, wanted: Iterable[str], given: Any, site: str
) -> dict[str, ClientData]:
    rows = as_one_client(_read(table, given if isinstance(given, File) else File(given)), site)
    if table.target is not None:
        rows = with_target(rows, table.target, table.labels, None)
    train, test = _split(rows, table)

    def source(name: str) -> ClientData:
        if name == NUMBERS:
            return survey.numbers_of(train, [n for n in table.columns if n != table.group])
        if name.startswith(LABELS) and name.removeprefix(LABELS) in table.columns:
            return survey.labels_of(train, name.removeprefix(LABELS))
        if name not in (TRAIN, TEST):
            raise FedweaveValueError(f"A table has no data {quoted(name)}.")
        side = train if name == TRAIN else test
        return table.features.apply(side) if table.features else survey.numeric(side)

    return {name: source(name) for name in wanted}


def as_one_client(data: ClientData, name: str) -> ClientData:
    """Under the site's name, which seeds its shuffles as a client's id does in a simulation."""
    if data.client_ids == [name]:
        return data
    rows = int(data.sizes.sum())
    return data.take(np.arange(rows), np.zeros(rows, int), [name])


def _read(table: TableRecipe, file: File) -> ClientData:
    """Only the columns that the operator was shown."""
    if isinstance(file.path, ClientData) or (table.schema is None and not is_table(file.path)):
        rows = file.path if isinstance(file.path, ClientData) else load(file.path)
    else:
        agreed, own = table.schema or Schema(), Schema.of(file.schema)
        names = Names(list(own.columns), "")
        columns = {n: c for n, c in agreed.columns.items() if names.get(n) is None} | own.columns
        options: dict[str, Any] = {
            "separator": file.separator,
            "sheet": file.sheet,
            "encoding": file.encoding,
        }
        schema = Schema(columns, own.header or agreed.header)
        path = os.fspath(file.path) if isinstance(file.path, os.PathLike) else file.path
        rows = load(
            path,
            schema=schema,
            columns=file.columns,
            keep=table.columns,
            dtypes="float64",
            **options,
        )
    found = Names(list(survey.usable_columns(rows)), "The site's data")
    spelled = {
        name: found.names[found.find(name, "which the manifest names")] for name in table.columns
    }
    used = (
        {each.column for each in (*table.features.inputs, table.features.target)}
        if table.features
        else set()
    )
    if not {*used, *filter(None, [table.target, table.group])} <= spelled.keys():
        raise FedweaveValueError("The manifest uses a column that it does not list.")
    dtypes = {name: survey.usable_columns(rows)[own].dtype for name, own in spelled.items()}
    return rows.map(lambda batch: {name: batch[own] for name, own in spelled.items()}, dtypes)


def _split(rows: ClientData, table: TableRecipe) -> tuple[ClientData, ClientData]:
    """As a simulation splits this client. If whole sites are held out, both are all its rows."""
    if table.test is None:
        return rows, rows
    groups = groups_of(rows, table.group) if table.group else np.arange(rows.sizes.sum())
    if len(np.unique(groups)) < 2:
        return rows, rows.take(np.zeros(0, int))
    return split_rows(rows, table.test, groups if table.group else None, table.seed)
