"""Reads a table into a store: gathers its cells, settles the schema, and converts each column."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedweave.data import store
from fedweave.data.arrays import distinct_texts
from fedweave.data.schema import Column, Schema
from fedweave.data.store import Coded, Store
from fedweave.data.tables import conversion
from fedweave.data.tables.cells import scratch_cells
from fedweave.data.tables.collector import Gathered
from fedweave.data.tables.footers import refuse_footers
from fedweave.data.tables.headers import Hints
from fedweave.data.tables.inference import CellEvidence
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.names import Names, printable, quoted
from fedweave.types import TEXT, Array, TensorType, to_type


def read(
    source: Any,
    client: str | None,
    schema: Schema,
    hints: Hints,
    keep: Sequence[str] | None,
    drop: Sequence[str],
    dtypes: Any,
) -> tuple[Store, Schema]:
    """The rows, and the whole schema that they were read with."""
    asked = list(dtypes) if isinstance(dtypes, Mapping) else []
    seen: list[Names] = []
    where = printable(source) if isinstance(source, Path) else "The table"

    def choose(names: Names) -> list[str]:
        seen.append(names)
        chosen = _chosen(names, client, [*(keep or ()), *schema.columns, *asked], keep, drop)
        if len(chosen) == (client is not None):
            beside = "" if client is None else ", beside the client's"
            raise FedweaveValueError(f"{where} has no column to read{beside}.")
        return chosen

    with scratch_cells() as cells:
        table = Gathered(cells, source, hints, choose)
        for names, why in [(drop, "to drop"), (asked, "which dtypes= names")]:
            for name in names:
                next((s for s in seen if s.get(name) is not None), seen[0]).find(name, why)
        for name in schema.columns if keep is None else ():
            if Names(drop, "").get(name) is None:
                seen[0].find(name, "which the schema declares")
        if not cells.rows:
            raise FedweaveValueError(f"{where} has no rows.")
        width = len(table.names) - (client is not None)
        names = list(table.names[:width])
        declared = _by_position(names, schema.columns, Column())
        wanted = _by_position(names, dtypes, None) if asked else [dtypes or None] * width
        refuse_footers(table)
        if client is None:
            ids, owners = _files(table)
        else:
            as_typed = Names(list(schema.columns), "").get(client) is not None
            ids, owners = conversion.owners(table, width, as_typed)
        return _converted(table, declared, wanted, bool(asked), ids, owners, hints)


def _chosen(
    names: Names,
    client: str | None,
    spellings: Sequence[str],
    keep: Sequence[str] | None,
    drop: Collection[str],
) -> list[str]:
    """The columns to read, with the client's last. A name keeps the user's spelling."""
    owner = [] if client is None else [names.find(client, "to name the clients")]
    respelled = {names.get(name): name for name in reversed(spellings)}
    if keep is None:
        positions = [k for k, name in enumerate(names.names) if name]
    else:
        positions = [names.find(name, "which is needed") for name in keep]
    left_out = {*owner, *map(names.get, drop)}
    positions = [k for k in dict.fromkeys(positions) if k not in left_out]
    return [respelled.get(k, names.names[k]) for k in positions + owner]


def _by_position(names: list[str], entries: Mapping[str, Any], default: Any) -> list[Any]:
    keys = Names(list(entries), "")
    taken = {name for name in names if name in entries}  # `x` says nothing about a second `X`
    found = [None if (k := keys.get(name)) is None else keys.names[k] for name in names]
    return [
        entries[key] if key is not None and (key == name or key not in taken) else default
        for name, key in zip(names, found, strict=True)
    ]


def _files(table: Gathered) -> tuple[Array, Array]:
    """Each file is a client."""
    ids, positions = distinct_texts([part.name for part in table.parts])
    if len(ids) < len(positions):
        twice = np.bincount(positions).argmax()
        first, second = (table.parts[k] for k in np.flatnonzero(positions == twice)[:2])
        raise FedweaveValueError(
            f"{first.where} and {second.where} would both be the client {quoted(first.name)}. "
            "Rename or remove one."
        )
    return ids, np.repeat(positions, table.sizes())


def _converted(
    table: Gathered,
    declared: list[Column],
    dtypes: list[Any],
    by_name: bool,
    ids: Array,
    owners: Array,
    hints: Hints,
) -> tuple[Store, Schema]:
    """One column is in memory at a time."""
    dtypes = [None if dtype is None else TensorType(dtype).dtype for dtype in dtypes]
    for k, dtype in enumerate(dtypes):
        if dtype is not None and dtype == TEXT and not declared[k].kind:
            declared[k] = Column("category", declared[k].missing)
    surveys = [CellEvidence(table, k, column) for k, column in enumerate(declared)]
    sizes, order = np.bincount(owners, minlength=len(ids)), np.argsort(owners, kind="stable")
    spilled = 4 * len(owners) * len(surveys) > store.MEMORY_BYTES
    columns, arrays, types = {}, {}, {}
    for name, survey, dtype in zip(table.names, surveys, dtypes, strict=False):
        column = survey.settled(surveys)
        is_text = column.kind == "category"
        if dtype is not None and is_text != (dtype == TEXT) and (by_name or not is_text):
            raise FedweaveTypeError(
                f"The column {quoted(name)} is a {column.kind}, so its dtype cannot be "
                f"{TensorType(dtype)}."
            )
        if is_text:
            text, column = conversion.categories(table, survey.position, column)
            arrays[name] = Coded(store.stored(text.codes[order], sizes, spilled), text.labels)
        else:
            values = conversion.numbers(table, survey, column)
            values = conversion.narrowed(table, survey.position, values, dtype)
            arrays[name] = store.stored(values[order], sizes, spilled)
        columns[name], types[name] = column, TensorType(TEXT if is_text else values.dtype, [None])
    leaves = [arrays[name] for name in sorted(arrays)]
    header = tuple(hints.columns) if table.headerless else ()
    return Store(to_type(types), ids, sizes, leaves), Schema(columns, header)
