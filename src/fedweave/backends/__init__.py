"""What runs computations. `Reference` defines their meaning, and `Compiled` is fast."""

import importlib
from typing import TYPE_CHECKING, Any

from fedweave.backends.base import Backend
from fedweave.backends.compiled import Compiled
from fedweave.backends.reference import Reference

if TYPE_CHECKING:
    from fedweave.cluster.backend import Ray

__all__ = ["Backend", "Compiled", "Ray", "Reference"]


def __getattr__(name: str) -> Any:
    if name != "Ray":
        raise AttributeError(f"module 'fedweave.backends' has no attribute {name!r}")
    return importlib.import_module("fedweave.cluster.backend").Ray  # It stands on the program file.
