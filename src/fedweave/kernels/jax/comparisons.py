"""Notices when the user's Python branches on a symbolic size.

JAX raises for `rows > 2`, but it answers `rows == 1` with False and `bool(rows % 2)` with True, so
the trace is silently wrong for some sizes. It has no setting or hook for this. So the comparisons
of its class are wrapped: they give the answers that they gave, and take notes during our traces.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
from jax.extend.core import InconclusiveDimensionOperation

from fedweave.errors import Location
from fedweave.kernels.jax import internals
from fedweave.kernels.jax.sources import is_library

_GUESSES = "__eq__", "__ne__", "__bool__"


@dataclass
class Comparisons:
    made: bool = False  # whether there were any. Their answers take each symbol to be at least 1.
    guess: Location | None = None  # the first whose answer is wrong for some sizes


_watching: ContextVar[Comparisons | None] = ContextVar("watching", default=None)


@contextlib.contextmanager
def watched() -> Iterator[Comparisons]:
    _wrap_comparisons()
    token = _watching.set(found := Comparisons())
    try:
        yield found
    finally:
        _watching.reset(token)


def inherit(inner: Comparisons) -> None:
    """Notes those of a trace that becomes part of the current one."""
    if outer := _watching.get():
        outer.made |= inner.made


@functools.cache
def _wrap_comparisons() -> None:
    for name in *_GUESSES, "__lt__", "__le__", "__gt__", "__ge__":
        internals.wrap_size_method(name, functools.partial(_noting, guesses=name in _GUESSES))


def _noting(compare: Callable[..., Any], guesses: bool) -> Callable[..., Any]:
    def noted(size: Any, *other: Any) -> Any:
        if found := _watching.get():
            caller = sys._getframe(1)
            if not is_library(caller.f_globals.get("__name__", "")):
                found.made = True
                if guesses and not found.guess and _may_equal(size, *other):
                    found.guess = Location(caller.f_code.co_filename, caller.f_lineno)
        return compare(size, *other)

    return noted


def _may_equal(size: Any, other: Any = 0) -> bool:
    """Whether they are equal for some sizes and not for others, as far as JAX can tell."""
    if not isinstance(other, Integral) and not internals.share_a_scope(size, other):
        return False
    gap = size - other
    for beyond in gap.__gt__, gap.__lt__:
        with contextlib.suppress(InconclusiveDimensionOperation):
            if beyond(0):
                return False
    return jax.export.is_symbolic_dim(gap)
