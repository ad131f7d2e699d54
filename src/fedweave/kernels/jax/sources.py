"""Which of the code that a jaxpr came from is the user's."""

import sys
from types import ModuleType

from jax.extend.core import JaxprEqn

from fedweave.errors import LIBRARIES, Location
from fedweave.kernels.jax import internals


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
    libraries, stack = library_files(), internals.stack_of(eqn)
    lines = [at for at in stack if at.file not in libraries and not at.file.startswith("<frozen")]
    return min(lines, key=lambda line: "-packages" in line.file, default=None)
