"""Tells Flax's two kinds of module apart."""

from typing import Any

from flax import linen, nnx

from fedweave.errors import FedweaveTypeError
from fedweave.learning.frameworks.flax_linen import Linen
from fedweave.learning.frameworks.flax_nnx import Nnx
from fedweave.learning.frameworks.traced import TracedModule
from fedweave.learning.functions import ModelFunctions


def adapted(module: Any, variables: Any, functions: ModelFunctions) -> TracedModule:
    if isinstance(module, linen.Module):
        return Linen(module, variables, functions)
    if not isinstance(module, nnx.Module):
        raise FedweaveTypeError(f"Expected an nnx.Module or a linen.Module, found {module!r}.")
    if variables is not None:
        raise FedweaveTypeError("variables= is for Linen. An NNX module holds its own.")
    return Nnx(module)
