"""Reads a table into a store: gathers its cells, settles the schema, and converts each column."""

import functools
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from fedweave.data import store
from fedweave.data.arrays import distinct_texts
from fedweave.data.schema import Column, Kind, Schema
from fedweave.data.store import Coded, Store
from fedweave.data.tables import conversion
from fedweave.data.tables.blocks import Hints
from fedweave.data.tables.cells import TextCells
from fedweave.data.tables.collector import Gathered
from fedweave.data.tables.inference import CellEvidence
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.files import writing_temporary_files
from fedweave.names import Names, folded, quoted
from fedweave.types import TEXT, Array, TensorType, to_type


def read_table(source: Any, hints: Hints) -> tuple[Store, Schema]:
    """The rows, and the whole schema that they were read with."""
    with writing_temporary_files(), tempfile.TemporaryFile() as file:
        table = Gathered(TextCells(file), source, hints)
        seen, dropped = [Names(e.names, e.where) for e in table.outlines], Names(hints.drop, "")
        asked = hints.dtypes if isinstance(hints.dtypes, dict) else ()
        for names, why in [(hints.drop, "to drop"), (asked, "which dtypes= names")]:
            for name in names:
                next((s for s in seen if s.get(name) is not None), seen[0]).find(name, why)
        for name in hints.schema.columns if hints.keep is None else ():
            if dropped.get(name) is None:
                seen[0].find(name, "which the schema declares")
        if not table.cells.rows:
            raise FedweaveValueError(f"{seen[0].holder} has no rows.")
        if hints.client is None:
            return _converted(table, table.names, hints, *_files(table))
        as_typed = Names(list(hints.schema.columns), "").get(hints.client) is not None
        ids, owners = conversion.owners(table, len(table.names) - 1, as_typed)
        return _converted(table, table.names[:-1], hints, ids, owners)


def _by_position(names: Sequence[str], entries: Mapping[str, Any], default: Any) -> list[Any]:
    keys = Names(list(entries), "")
    taken = {name for name in names if name in entries}  # `x` says nothing about a second `X`
    found = [None if (k := keys.get(name)) is None else keys.names[k] for name in names]
    return [
        entries[key] if key is not None and (key == name or key not in taken) else default
        for name, key in zip(names, found, strict=True)
    ]


def _files(table: Gathered) -> tuple[Array, Array]:
    """Each file, or each partition of a folder, is a client."""
    ids, positions = distinct_texts([part.client for part in table.parts])
    key = table.parts[0].key
    for part, outline in zip(table.parts, table.outlines, strict=True) if key else ():
        if folded(part.key) != folded(key) or not part.client:
            problem = f"{outline.where} is not under a first folder that names its {quoted(key)}"
            raise FedweaveValueError(f"{problem}, so it has no client. Move or remove it.")
    if len(ids) < len(positions) and not key:
        twice = np.bincount(positions).argmax()
        first, second = (table.outlines[k].where for k in np.flatnonzero(positions == twice)[:2])
        problem = f"{first} and {second} would both be the client {quoted(ids[twice])}"
        raise FedweaveValueError(f"{problem}. Rename or remove one.")
    return ids, np.repeat(positions, table.sizes)


def _converted(
    table: Gathered, names: Sequence[str], hints: Hints, ids: Array, owners: Array
) -> tuple[Store, Schema]:
    """One column is in memory at a time."""
    declared = _by_position(names, hints.schema.columns, Column())
    by_name = isinstance(hints.dtypes, dict)
    dtypes = _by_position(names, hints.dtypes, None) if by_name else [hints.dtypes] * len(names)
    dtypes = [None if dtype is None else TensorType(dtype).dtype for dtype in dtypes]
    labelled = Names([name for each in table.outlines for name in each.labelled], "")
    for k, (name, dtype) in enumerate(zip(names, dtypes, strict=True)):
        is_text = (dtype is not None and dtype == TEXT) or labelled.get(name) is not None
        if is_text and not declared[k].kind:
            declared[k] = msgspec.structs.replace(declared[k], kind="category")

    @functools.cache
    def styles(kind: Kind | None) -> set[str]:
        every = (CellEvidence(table, k, column) for k, column in enumerate(declared))
        return {style for each in every if each.kind == kind for style in each.shown}

    sizes, order = np.bincount(owners, minlength=len(ids)), np.argsort(owners, kind="stable")
    spilled = 4 * len(owners) * len(declared) > store.MEMORY_BYTES
    columns, arrays, types = {}, {}, {}
    for k, (name, dtype) in enumerate(zip(names, dtypes, strict=True)):
        evidence = CellEvidence(table, k, declared[k])
        is_text = evidence.kind == "category"
        if dtype is not None and is_text != (dtype == TEXT) and (by_name or not is_text):
            problem = f"The column {quoted(name)} is a {evidence.kind}"
            raise FedweaveTypeError(f"{problem}, so its dtype cannot be {TensorType(dtype)}.")
        if is_text:
            text, column = conversion.categories(table, k, declared[k])
            arrays[name] = Coded(store.stored(text.codes[order], sizes, spilled), text.labels)
        else:
            values, column = evidence.numbers(styles)
            values = conversion.narrowed(table, k, values, dtype)
            arrays[name] = store.stored(values[order], sizes, spilled)
        columns[name], types[name] = column, TensorType(TEXT if is_text else values.dtype, [None])
    headerless = any(not (each.typed or each.header) for each in table.outlines)
    schema = Schema(columns, tuple(hints.columns) if headerless else ())
    return Store(to_type(types), ids, sizes, [arrays[name] for name in sorted(arrays)]), schema
