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
from fedweave.experiment.storage.folder import MODEL
from fedweave.files import write_atomically
from fedweave.learning.weights import from_arrays, names_of, to_arrays

FORMAT = "1"
_FORMAT_KEY = "fedweave"


def save_weights(params: Any, path: Path, metadata: Mapping[str, str], model: Any = None) -> None:
    """A `model` gives the names that its own framework uses."""
    if model is None:
        arrays = to_arrays(params, names_of(type_ := fw.infer_type(params)), type_)
    else:
        arrays = model.to_arrays(params)
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_atomically(path, [safetensors.numpy.save(tensors, {**metadata, _FORMAT_KEY: FORMAT})])


def load_weights(path: str | os.PathLike[str], like: Any) -> Any:
    """Reads the trained weights of a run.

    Args:
        path: A run folder, or a safetensors file.
        like: A `Model`, or parameters with the same structure and shapes.

    Returns:
        The parameters, in that model's or those parameters' containers.

    Raises:
        FedweaveError: If the file cannot be read, or its names or shapes differ.
    """
    tensors, _ = read_weights(path)
    try:
        if isinstance(like, fw.learning.Model):
            return like.from_arrays(tensors)
        return from_arrays(tensors, names_of(type_ := fw.infer_type(like)), type_)
    except fw.FedweaveError as error:
        error.message = f"{path}: {error.message}"
        raise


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
