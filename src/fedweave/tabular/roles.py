"""Which column is the target, which are inputs, and what is declared of each."""

from collections.abc import Mapping
from typing import Any

import msgspec

from fedweave.data import ClientData, Column, Schema
from fedweave.errors import FedweaveValueError
from fedweave.ir.private.units import require_exact_ids
from fedweave.names import Names, listed, quoted
from fedweave.privacy.price import Unit
from fedweave.tabular.columns import usable_columns
from fedweave.tabular.declarations import public_schema
from fedweave.tabular.inputs import Known
from fedweave.tabular.sources import DataConfig, ranges_of, same_column
from fedweave.types import TEXT


def declared_schema(data: DataConfig, unit: Unit | None) -> Schema:
    """`unit` is that of the run's differential privacy, if it has any."""
    schema, column = Schema.of(data.schema), unit.column if unit else None
    if same_column(column, data.client):
        raise FedweaveValueError(
            f'privacy.unit is the column of clients, {quoted(str(column))}. Write unit = "client".'
        )
    if same_column(column, data.target) or any(same_column(column, name) for name in data.drop):
        raise FedweaveValueError(
            f"{quoted(str(column))} is privacy.unit, so it can be neither the target nor dropped."
        )
    for name, declared in schema.columns.items():
        if same_column(column, name):  # A drafted schema calls numeric ids numbers.
            as_text = Column("category", declared.missing, labels=declared.labels)
            schema = msgspec.structs.replace(schema, columns=schema.columns | {name: as_text})
    for ids in filter(None, [data.group, column]):
        if not any(same_column(ids, name) for name in [data.client, *schema.columns]):
            # As text, 007 is not 7, and a long id keeps its last digits.
            columns = schema.columns | {ids: Column("category")}
            schema = msgspec.structs.replace(schema, columns=columns)
    schema = msgspec.structs.replace(schema, header=tuple(data.columns) or schema.header)
    return public_schema(data, schema) if unit else schema


def columns_of(
    rows: ClientData,
    data: DataConfig,
    declared: Schema,
    unit: str | None,
    notes: list[str],
    dropped: bool,
) -> tuple[list[Known], str | None]:
    """The inputs and then the target, and the group's column. A table that we read is `dropped`."""
    for role, name in [("client", data.client), ("group", data.group)]:
        if same_column(name, data.target):
            raise FedweaveValueError(f"{quoted(str(name))} cannot be both {role} and target.")
    for role, name in [("target", data.target), ("group", data.group)]:
        if any(same_column(name, dropped) for dropped in data.drop):
            raise FedweaveValueError(f"{quoted(str(name))} is the {role}, so it cannot be dropped.")
    types = usable_columns(rows)
    names = Names(list(types), "The data")
    wanted = data.target or next(
        (n for n in ("y", "label") if n in types and not rows.schema), None
    )
    if wanted is None:
        raise FedweaveValueError(f"Name the target: the column to predict, of {listed(types)}.")
    target = names.names[names.find(wanted, "which is the target")]
    group = group_of(names, data)
    unusable = [n for n in getattr(rows.batch_type, "names", ()) if n not in {*types, *data.drop}]
    if unusable:
        notes.append(f"Left out {listed(map(str, unusable))}: neither numbers nor one label.")
    if not (dropped and rows.schema):
        for name in set(data.drop) - set(getattr(rows.batch_type, "names", ())):
            names.find(name, "to drop")
    gone = Names([*data.drop, *filter(None, [data.client])], "")

    def by_column(entries: Mapping[str, Any], why: str) -> dict[str, Any]:
        kept = {name: entry for name, entry in entries.items() if gone.get(name) is None}
        return {names.names[names.find(name, why)]: entry for name, entry in kept.items()}

    ranges = by_column(ranges_of(data), "which has a range")
    columns = by_column(declared.columns, "which the schema declares")
    if text := [name for name in ranges if types[name].dtype == TEXT]:
        raise FedweaveValueError(f"{listed(text)} holds text, so it has labels and no range.")
    read = rows.schema.columns if rows.schema else columns
    inputs = [n for n in types if n not in (target, group, unit) and gone.get(n) is None]
    shapes: dict[str, Any] = {name: type_.shape[1:] for name, type_ in types.items()}
    dates = {name for name, column in read.items() if column.kind == "date"}
    known = [
        Known(name, shapes[name], name in dates, columns.get(name), ranges.get(name), None)
        for name in [*inputs, target]
    ]
    return known, group


def group_of(names: Names, data: DataConfig) -> str | None:
    """The column whose rows are held out together, unless it is the clients' own."""
    if not data.group or same_column(data.group, data.client):
        return None
    return names.names[names.find(data.group, "to group by")]


def unit_column(rows: ClientData, unit: Unit | None) -> str | None:
    """The data's own spelling of the column that identifies a unit of privacy, if one does."""
    if unit is None or unit.column is None:
        return None
    names = Names(list(types := usable_columns(rows)), "The data")
    name = names.names[names.find(unit.column, "which is privacy.unit")]
    if shape := list(types[name].shape[1:]):
        raise FedweaveValueError(
            f"privacy.unit needs one id in each row, and {quoted(name)} has the shape {shape}."
        )
    require_exact_ids(name, types[name])
    return name


def agreed_schema(sample: ClientData, declared: Schema, columns: list[str]) -> Schema | None:
    """Each column's kind, and what was declared. Each site works out how its cells are spelled."""
    if (read := sample.schema) is None:
        return None
    names, given = Names(list(declared.columns), ""), [*declared.columns.values()]

    def column(name: str) -> Column:
        declaration = Column() if (k := names.get(name)) is None else given[k]
        return msgspec.structs.replace(declaration, kind=read.columns[name].kind)

    return Schema({name: column(name) for name in columns}, declared.header)
