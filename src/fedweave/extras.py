"""Imports what only some features need."""

import importlib
from typing import Any

from fedweave.errors import adopted


def require(module: str, feature: str) -> Any:
    """The module. If its package is absent, the error gives the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        command = f"pip install {_DISTRIBUTIONS.get(package, package)}"
        raise adopted(error, f"{feature} needs {package}. Run: {command}", None) from None


_DISTRIBUTIONS = {"grpc": "grpcio"}
