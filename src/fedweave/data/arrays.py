"""Reads the arrays that a user hands over: the columns, and the client of each row."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.types import Array, TensorType, Type, containers, field_path, struct_of


def client_ids(clients: Any) -> tuple[Array, Array]:
    """The ids, as sorted text, and the position among them of each row's."""
    owners = np.asarray(clients, object if isinstance(clients, list | tuple) else None)
    if owners.ndim != 1:
        raise FedweaveValueError(f"clients must name one client for each row, found {clients!r}.")
    if owners.dtype.kind in "Of":
        missing = [k for k, owner in enumerate(owners.tolist()) if owner is None or owner != owner]
        if missing:
            raise FedweaveValueError(f"clients[{missing[0]}] is missing: every row needs a client.")
    if owners.dtype == object:
        owners = owners.astype(np.dtypes.StringDType())
    distinct, inverse = np.unique(owners, return_inverse=True)
    ids, rank = np.unique(distinct.astype(np.dtypes.StringDType()), return_inverse=True)
    return ids.astype(object), rank[inverse]


def columns_of(arrays: Any, rows: int, dtypes: Mapping[str, Any]) -> tuple[Type, list[Array]]:
    """The type of a batch, and the source of each of its leaves."""
    sources: list[Array] = []
    unused = set(dtypes)

    def visit(value: Any, path: str, dtype: Any) -> Type:
        parts = containers.unpack(value)
        if parts is None or (isinstance(value, list) and not _holds_columns(value, rows, path)):
            sources.append(source := _source(value, rows, path))
            return TensorType(dtype or _usual_dtype(source, path), (None, *source.shape[1:]))
        container, names, children = parts
        unused.difference_update(names)
        types = [
            visit(child, field_path(path, name, index), dtypes.get(name or "", dtype))
            for index, (name, child) in enumerate(zip(names, children, strict=True))
        ]
        return struct_of(container, names, types)

    batch_type = visit(arrays, "arrays", None)
    if unused:
        raise FedweaveValueError(
            f"dtypes names {sorted(unused)}, but the columns are {batch_type}."
        )
    if not sources:
        raise FedweaveValueError("There are no columns. Give a dict such as {'x': x, 'y': y}.")
    return batch_type, sources


def _holds_columns(value: list[Any], rows: int, path: str) -> bool:
    """A list is a column, unless it is the outermost container and holds whole arrays."""
    return path == "arrays" and all(
        np.ndim(x) and hasattr(x, "shape") and len(x) == rows for x in value
    )


def _source(value: Any, rows: int, path: str) -> Array:
    try:
        source = np.asarray(value)
    except ValueError:
        raise FedweaveValueError(f"{path}: its rows differ in shape. Pad them to one.") from None
    if source.shape[:1] != (rows,):
        raise FedweaveValueError(
            f"{path} has the shape {source.shape}, but clients names the owners of {rows} rows."
        )
    return source


def _usual_dtype(source: Array, path: str) -> Any:
    if source.dtype.kind in "iu":
        low, high = (int(source.min()), int(source.max())) if source.size else (0, 0)
        return "int32" if low >= -(2**31) and high < 2**31 else source.dtype
    if jnp.issubdtype(source.dtype, np.floating):
        return "float32"
    if source.dtype.kind in "bcUT":
        return source.dtype
    if source.dtype == object and all(isinstance(item, str) for item in source.flat):
        return "str"
    raise FedweaveTypeError(
        f"{path}: expected numbers, booleans or text, found {source.dtype}. "
        "Convert the column, and fill in what is missing."
    )
