"""Recognises the formats in which federated benchmarks are published, and loads one split."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedweave.data import leaf
from fedweave.data.client_data import ClientData
from fedweave.errors import FedweaveValueError

_FORMATS = (leaf,)


def reader_for(path: str | os.PathLike[str]) -> Callable[..., ClientData] | None:
    """`reader(path, split=None, client=None, dtypes=None)`, or None for any other kind of file."""
    format_ = next((format_ for format_ in _FORMATS if format_.holds(Path(path))), None)
    return format_ and functools.partial(_load, format_)


def _load(
    format_: Any,
    path: str | os.PathLike[str],
    split: str | None = None,
    client: str | None = None,
    dtypes: Mapping[str, Any] | None = None,
) -> ClientData:
    splits = format_.splits(Path(path), client)
    if split is None:
        split = next(iter(splits)) if len(splits) == 1 else "train"
    if split not in splits:
        raise FedweaveValueError(f"{path} has no split {split!r}, but {list(splits)}.")
    parts = list(splits[split]())
    columns = {k: np.concatenate([part.columns[k] for part in parts]) for k in parts[0].columns}
    owners = [
        np.broadcast_to(np.array(part.clients, object), len(next(iter(part.columns.values()))))
        for part in parts
    ]
    return ClientData.from_arrays(columns, np.concatenate(owners), dtypes)
