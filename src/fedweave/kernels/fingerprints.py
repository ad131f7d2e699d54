"""What decides a host kernel's result, so that a resumed run or a site can tell if it differs.

A fingerprint is the same in every process that runs the same code. It is in no saved program.
"""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any


@dataclass(frozen=True)
class Fingerprint:
    """Digests by name. The result surely depends on `parts`, and perhaps on `settings`."""

    parts: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    software: str = ""  # under which the parts can be compared

    def changes_from(self, first: "Fingerprint") -> list[str]:
        """A part that only one of the two could work out is passed over."""
        both = self.parts.keys() & first.parts.keys() if self.software == first.software else ()
        return [name for name in both if self.parts[name] != first.parts[name]]

    def doubts_about(self, first: "Fingerprint") -> list[str]:
        return [name for name, old in first.settings.items() if self.settings.get(name) != old]


class Fingerprinted(functools.partial[Any]):
    """A function for `python_computation` that can give its own fingerprint."""

    fingerprint: Callable[[], Fingerprint]


def digest(plain: Any) -> str:
    """Of anything whose `repr` says all, and holds no address."""
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:16]


def settings_of(function: Callable[..., Any]) -> dict[str, str]:
    """The floats that a Python function is written with or can name, such as a learning rate.

    Integers are left out, since they are as often counters.
    """
    named: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        named |= {f"argument {k}": x for k, x in enumerate(function.args)} | function.keywords
        function = function.func
    function = inspect.unwrap(function)
    if not inspect.isroutine(function):
        function = function.__call__
    if not isinstance(code := getattr(function, "__code__", None), CodeType):
        return {}
    parameters = inspect.signature(function).parameters.items()
    named = {name: parameter.default for name, parameter in parameters} | named
    named["self"] = getattr(function, "__self__", None)
    with contextlib.suppress(ValueError):  # a cell that is still empty
        outer = inspect.getclosurevars(function)
        named |= {**outer.globals, **outer.nonlocals}
    words = _words(code)
    for name, holder in [*named.items()]:  # as in args.lr and config["lr"]
        inside = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        named |= {f"{name}.{x}": inside[x] for x in words if isinstance(x, str) and x in inside}
    found = {name: float(x) for name, x in named.items() if isinstance(x, float)}
    literals = {"the literals": sorted(x for x in words if isinstance(x, float))}
    return {f"{name} in {code.co_name}": digest(x) for name, x in (found | literals).items()}


def _words(code: CodeType) -> list[Any]:
    """Its names and constants, with those of the functions inside it."""
    inner = (_words(x) if isinstance(x, CodeType) else [x] for x in code.co_consts)
    return [*code.co_names, *(word for words in inner for word in words)]
