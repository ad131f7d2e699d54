"""Keeps a function's free variables as they were when it was first traced.

A kernel's Python runs again: for each new shape, for saving, and at every call on the reference
backend. By then a loop's variable has moved on, and `lambda x: x + i` would mean something else.
Only names are pinned, in the function and in those of its module that it refers to. An object that
is changed in place is not, and nor is a name that those functions assign.
"""

import contextlib
import dis
import functools
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

_Bindings = dict[FunctionType, dict[str, Any]]


def pinned(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, unaffected by later assignments to the variables that it reads."""
    if not isinstance(fn, FunctionType):
        return fn
    then: _Bindings = {}
    pending = [fn]
    while pending:
        if (each := pending.pop()) not in then and each.__globals__ is fn.__globals__:
            then[each] = _read_by(each)
            pending += [value for value in then[each].values() if isinstance(value, FunctionType)]
    for name in {name for each in then for name in _names(each.__code__)[1]}:
        for bindings in then.values():
            bindings.pop(name, None)

    def call(*args: Any, **kwargs: Any) -> Any:
        unchanged = all(_holds(each, bindings) for each, bindings in then.items())
        return (fn if unchanged else _restored(then)[fn])(*args, **kwargs)

    return call


def _holds(fn: FunctionType, then: dict[str, Any]) -> bool:
    now = _read_by(fn)
    return all(name in now and now[name] is value for name, value in then.items())


def _read_by(fn: FunctionType) -> dict[str, Any]:
    found = {n: fn.__globals__[n] for n in _names(fn.__code__)[0] if n in fn.__globals__}
    for name, cell in _cells(fn).items():
        with contextlib.suppress(ValueError):  # an empty cell
            found[name] = cell.cell_contents
    return found


def _restored(then: _Bindings) -> dict[FunctionType, FunctionType]:
    """Copies of the functions, which see these bindings and refer to each other."""
    copies = {}
    for fn, bindings in then.items():
        cells = tuple(CellType() if name in bindings else cell for name, cell in _cells(fn).items())
        copy = FunctionType(fn.__code__, dict(fn.__globals__), None, fn.__defaults__, cells)
        copy.__kwdefaults__, copy.__dict__ = fn.__kwdefaults__, fn.__dict__
        copies[fn] = copy
    for fn, copy in copies.items():
        own = _cells(copy)
        for name, value in then[fn].items():
            value = copies.get(value, value) if isinstance(value, FunctionType) else value
            if name in own:
                own[name].cell_contents = value
            else:
                copy.__globals__[name] = value
    return copies


def _cells(fn: FunctionType) -> dict[str, CellType]:
    return dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that `code` reads, and the outer names that it assigns."""
    read, assigned = set(), set()
    for op, name in _instructions(code):
        if op == "LOAD_GLOBAL":
            read.add(name)
        elif op == "STORE_GLOBAL" or (op == "STORE_DEREF" and name in code.co_freevars):
            assigned.add(name)
    return read, assigned


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    yield from ((each.opname, each.argval) for each in dis.get_instructions(code))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)
