"""The line of the user's code that an equation of a jaxpr came from."""

import sys
from types import ModuleType

from jax.extend.core import JaxprEqn

from fedweave.errors import _LIBRARIES, Location


def line_of(eqn: JaxprEqn) -> Location | None:
    """The innermost line outside our libraries, chosen as `errors.user_line` chooses it."""
    libraries = {
        vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in _LIBRARIES and type(module) is ModuleType
    }
    traceback = eqn.source_info.traceback
    lines = [
        Location(frame.file_name, frame.line_num)
        for frame in (traceback.frames if traceback else ())
        if frame.file_name not in libraries and not frame.file_name.startswith("<frozen")
    ]
    return min(lines, key=lambda line: "-packages" in line.file, default=None)
