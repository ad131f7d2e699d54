"""What a module holds on Python's side, so that it can be lent out and then put back as it was."""

import collections
import contextlib
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.Tensor)
_LISTS = (list, set, collections.deque)


def _holders(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Each dict, list or set that can be reached from the module's attributes, with its path.

    It goes into the objects that a layer holds, such as a schedule, but not into theirs.
    """
    seen, queue = set(), collections.deque([("module", module, True)])
    while queue:
        path, value, near = queue.popleft()
        if id(value) in seen or isinstance(value, _OPAQUE):
            continue
        seen.add(id(value))
        is_layer = isinstance(value, torch.nn.Module)
        if isinstance(value, (dict, *_LISTS)):
            yield path, value
        if isinstance(value, (dict, tuple, *_LISTS)):
            queue.extend((_path(path, key), x, near) for key, x in _items(value))
        elif is_layer or (near and hasattr(value, "__dict__")):
            queue.append((path, vars(value), is_layer))


def _items(holder: Any) -> list[tuple[Any, Any]]:
    return [*holder.items()] if isinstance(holder, dict) else [*enumerate(holder)]


def _path(path: str, key: Any) -> str:
    if key in ("_modules", "_buffers", "_parameters"):
        return path
    return f"{path}.{key}" if isinstance(key, str) else f"{path}[{key!r}]"


def attributes(module: torch.nn.Module) -> dict[str, Any]:
    """The numbers, strings and tensors that the module holds, and its lists' lengths, by path."""
    found: dict[str, Any] = {}
    for path, holder in _holders(module):
        found[f"{path}[:]"] = len(holder) if isinstance(holder, _LISTS) else None
        for key, value in _items(holder):
            if isinstance(value, int | float | str | torch.Tensor) or hasattr(value, "__array__"):
                found[_path(path, key)] = value
    return found


@contextlib.contextmanager
def lent(module: torch.nn.Module, stand_ins: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """The module itself, with a stand-in for each tensor whose `id` is given.

    No copy is made, so closures that reach the module find the stand-ins too. Whatever the block
    does to its attributes, its modes included, is undone.
    """
    before = [(holder, _items(holder)) for _, holder in _holders(module)]
    try:
        for holder, items in before:
            for key, value in items if isinstance(holder, dict | list) else ():
                if id(value) in stand_ins:
                    holder[key] = stand_ins[id(value)]
        yield
    finally:
        for holder, items in before:
            now = _items(holder)
            if [(key, id(x)) for key, x in now] != [(key, id(x)) for key, x in items]:
                holder.clear()
                refill = holder.update if isinstance(holder, dict | set) else holder.extend
                refill(items if isinstance(holder, dict) else [x for _, x in items])
