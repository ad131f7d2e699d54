"""A model's parameters as a safetensors file, with each named by its path, as in `layers.0.w`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

import fedweave as fw
from fedweave.errors import FedweaveValueError
from fedweave.experiment.folder import MODEL
from fedweave.files import write_atomically
from fedweave.types import StructType, values
from fedweave.types.runtime import to_leaves

FORMAT = "1"
_FORMAT_KEY = "fedweave"


def names_of(type_: fw.Type, path: tuple[str, ...] = ()) -> list[str]:
    """The name of each leaf. A lone array is `value`."""
    if not isinstance(type_, StructType):
        return [".".join(path) or "value"]
    steps = (str(index) if name is None else name for index, name in enumerate(type_.names))
    return [n for step, t in zip(steps, type_, strict=True) for n in names_of(t, (*path, step))]


def save_weights(params: Any, path: Path, metadata: Mapping[str, str] = {}) -> None:
    type_ = fw.infer_type(params)
    arrays = (np.asarray(leaf, order="C") for leaf in to_leaves(params, type_, "params"))
    tensors = dict(zip(_distinct(type_), arrays, strict=True))
    write_atomically(path, [safetensors.numpy.save(tensors, {**metadata, _FORMAT_KEY: FORMAT})])


def load_weights(path: str | os.PathLike[str], like: Any) -> Any:
    """The weights in a run folder or a safetensors file, in the containers of the params `like`."""
    tensors, _ = read_weights(path)
    type_ = fw.infer_type(like)
    names = _distinct(type_)
    if set(names) != set(tensors):
        raise FedweaveValueError(
            f"The weights in {path} are another model's. They lack "
            f"{sorted({*names} - {*tensors})}, and have {sorted({*tensors} - {*names})} besides."
        )
    leaves: Any = zip(names, type_.leaves, strict=True)
    return values.unflatten(
        type_, [values.to_tensor(tensors[n], t, f"{path}: {n}") for n, t in leaves]
    )


def read_weights(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The arrays by name, and what was stored with them."""
    file = Path(path) / MODEL if Path(path).is_dir() else Path(path)
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            metadata = opened.metadata() or {}
            tensors = {name: opened.get_tensor(name) for name in opened.offset_keys()}
    except (OSError, safetensors.SafetensorError) as error:
        raise FedweaveValueError(f"Cannot read the weights in {file}: {error}.") from None
    if metadata.get(_FORMAT_KEY, FORMAT) != FORMAT:
        raise FedweaveValueError(f"{file} is from a later release. Upgrade Fedweave.")
    return tensors, metadata


def _distinct(type_: fw.Type) -> list[str]:
    names = names_of(type_)
    if len(set(names)) < len(names):
        raise FedweaveValueError(f"Two parameters of {type_} have one dotted name. Rename one.")
    return names
