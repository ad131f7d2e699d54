"""Which of the code that a jaxpr came from is the user's."""

import sys
from types import ModuleType
from typing import Any

from jax.extend.core import JaxprEqn

from fedweave.errors import LIBRARIES, Location


def is_library(module: str) -> bool:
    return module.partition(".")[0] in LIBRARIES


def library_files() -> set[str | None]:
    return {
        vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and is_library(name)
    }


def line_of(eqn: JaxprEqn) -> Location | None:
    """The innermost line outside our libraries, chosen as `errors.user_line` chooses it."""
    libraries, traceback = library_files(), eqn.source_info.traceback
    frames: list[Any] = traceback.frames if traceback else []
    lines = [
        Location(frame.file_name, frame.line_num)
        for frame in frames
        if frame.file_name not in libraries and not frame.file_name.startswith("<frozen")
    ]
    return min(lines, key=lambda line: "-packages" in line.file, default=None)
