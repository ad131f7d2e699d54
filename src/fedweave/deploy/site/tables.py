"""A site's own file, as the sources that `fedweave serve` asks for."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from fedweave.data import ClientData, Schema, load
from fedweave.deploy.protocol.manifest import TEST, TRAIN
from fedweave.errors import FedweaveValueError
from fedweave.names import Names, listed
from fedweave.tabular.columns import usable_columns
from fedweave.tabular.recipe import INPUTS, WITH_TARGET, TableRecipe
from fedweave.tabular.sources import is_table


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
    table: TableRecipe, wanted: Collection[str], given: Any, site: str
) -> dict[str, ClientData]:
    rows = as_one_client(_read(table, given if isinstance(given, File) else File(given)), site)
    train, test = table.split(table.view(WITH_TARGET, rows), whole_federation=False)
    sides = {TRAIN: train, TEST: test}
    if unknown := {INPUTS, WITH_TARGET}.intersection(wanted):
        raise FedweaveValueError(f"A table has no data {listed(unknown)}.")
    return {
        name: table.view(INPUTS, sides[name]) if name in sides else table.view(name, train)
        for name in wanted
    }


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
        rows = load(
            file.path,
            schema=Schema(columns, own.header or agreed.header),
            columns=file.columns,
            keep=table.columns,
            dtypes="float64",
            separator=file.separator,
            sheet=file.sheet,
            encoding=file.encoding,
        )
    types, why = usable_columns(rows), "which the manifest names"
    found = Names(list(types), "The site's data")
    spelled = {name: found.names[found.find(name, why)] for name in table.columns}
    encodings = (*table.features.inputs, table.features.target) if table.features else ()
    roles = table.target, table.group, table.unit
    used = {each.column for each in encodings} | {*filter(None, roles)}
    if not used <= spelled.keys():
        raise FedweaveValueError("The manifest uses a column that it does not list.")
    dtypes = {name: types[own].dtype for name, own in spelled.items()}
    return rows.map(lambda batch: {name: batch[own] for name, own in spelled.items()}, dtypes)
