"""Takes Python containers apart, one level at a time, and puts them back together.

A container is remembered as its class or, where the class alone cannot rebuild it (a registered
pytree, a dict whose keys are not text), as a JAX tree definition one level deep.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax import tree_util

from fedweave.errors import (
    FedweaveAttributeError,
    FedweaveIndexError,
    FedweaveKeyError,
    FedweaveTypeError,
)
from fedweave.types.composites import COMPOSITES

Name = str | None
Container = Any


@tree_util.register_pytree_with_keys_class
class Struct:
    """The value of a struct type that has no Python container, such as one written in notation.

    Its fields are read by position, name, attribute or slice. It is a JAX pytree.

    Args:
        elements: The first fields, as pairs `(name, value)`. A name may be None.
        **named: Further fields, by name.

    Examples:
        >>> pair = fw.Struct([(None, 1)], b=2)
        >>> pair[0], pair["b"], pair.b
        (1, 2, 2)
    """

    __slots__ = ("_names", "_values")

    def __init__(self, elements: Iterable[tuple[Name, Any]] = (), /, **named: Any) -> None:
        pairs = [*elements, *named.items()]
        self._names = tuple(name for name, _ in pairs)
        self._values = tuple(value for _, value in pairs)

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return Struct(zip(self._names[key], self._values[key], strict=True))
        if isinstance(key, str):
            if key not in self._names:
                raise FedweaveKeyError(f"No field is named {key!r}. The names are {dir(self)}.")
            return self._values[self._names.index(key)]
        if not hasattr(key, "__index__"):
            raise FedweaveTypeError(f"A field is chosen by name, position or slice, not {key!r}.")
        if not -len(self) <= key < len(self):
            raise FedweaveIndexError(f"There is no field {key} in a struct of {len(self)}.")
        return self._values[key]

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__ or name.startswith("__"):
            raise AttributeError(name)
        if name not in self._names:
            raise FedweaveAttributeError(f"No field is named {name!r}. The names are {dir(self)}.")
        return self[name]

    def __dir__(self) -> list[str]:
        return [name for name in self._names if name is not None]

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Struct):
            return NotImplemented
        return (self._names, self._values) == (other._names, other._values)

    def __hash__(self) -> int:
        return hash((self._names, self._values))

    def __repr__(self) -> str:
        return f"Struct({list(zip(self._names, self._values, strict=True))})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Name, ...]]:
        keys = [
            tree_util.SequenceKey(index) if name is None else tree_util.GetAttrKey(name)
            for index, name in enumerate(self._names)
        ]
        return list(zip(keys, self._values, strict=True)), self._names

    @classmethod
    def tree_unflatten(cls, names: tuple[Name, ...], values: Iterable[Any]) -> "Struct":
        return cls(zip(names, values, strict=True))

    def __tf_flatten__(self) -> tuple[tuple[Name, ...], tuple[Any, ...]]:
        return self._names, self._values  # for tf.nest, tf.function and tf.data

    __tf_unflatten__ = tree_unflatten


def unpack(value: Any) -> tuple[Container, Sequence[Name], Sequence[Any]] | None:
    """The container, names and children of `value`, or None if it is not a container."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind, (None,) * len(value), value
    if kind is Struct:
        return None, value._names, value._values
    if value is None:
        return kind, (), ()
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return kind, kind._fields, value
    registered = tree_util.is_tree_node(kind)
    if kind is dict or kind is OrderedDict or (isinstance(value, Mapping) and not registered):
        if not all(isinstance(key, str) for key in value):
            if any(isinstance(key, str) for key in value):
                raise FedweaveTypeError(f"A mapping mixes text and other keys: {[*value]}.")
            return _unpack_pytree(value if registered else dict(value))
        kept = isinstance(value, OrderedDict)
        keys = list(value) if kept else sorted(value)
        return OrderedDict if kept else dict, keys, [value[key] for key in keys]
    if registered and kind not in COMPOSITES:
        return _unpack_pytree(value)
    if (names := field_names(kind)) is not None:
        return kind, names, [getattr(value, name) for name in names]
    return None


def contents(value: Any) -> Iterator[Any]:
    """Everything in `value` that is not a container."""
    pending, seen = [value], {}
    while pending:
        if (parts := unpack(item := pending.pop())) is None:
            yield item
        elif id(item) not in seen:  # a container that holds itself is refused later, by name
            seen[id(item)] = item
            pending += parts[2]


def _unpack_pytree(value: Any) -> tuple[Container, Sequence[Name], Sequence[Any]]:
    keyed, treedef = tree_util.tree_flatten_with_path(value, lambda node: node is not value)
    return treedef, [_key_name(key) for (key,), _ in keyed], [child for _, child in keyed]


def _key_name(key: Any) -> Name:
    if isinstance(key, tree_util.GetAttrKey):
        return key.name
    return str(key.key) if isinstance(key, tree_util.DictKey) else None


def pack(container: Container, names: Sequence[Name], children: Sequence[Any]) -> Any:
    """The inverse of `unpack`. Unnamed children fill a container's own fields by position."""
    if container is None:
        return Struct(zip(names, children, strict=True))
    if container is tuple or container is list:
        return container(children)
    if isinstance(container, tree_util.PyTreeDef):
        return container.unflatten(children)
    if container is dict or issubclass(container, Mapping):
        return container(zip(names, children, strict=True))
    if getattr(container, "_fields", None) == names:
        return container(*children)
    if (own := field_names(container)) is None:
        return container(*children)
    given = {name or field: c for name, field, c in zip(names, own, children, strict=True)}
    if issubclass(container, tuple):
        return container(**given)
    # As in unpickling, __init__ is skipped: its checks and converters have run once already,
    # and would fail on the stand-ins that tracing passes.
    instance = object.__new__(container)
    for name, child in given.items():
        object.__setattr__(instance, name, child)
    return instance


def field_names(container: Container) -> Sequence[str] | None:
    """The fields of a namedtuple, dataclass or attrs class."""
    if dataclasses.is_dataclass(container):
        return [field.name for field in dataclasses.fields(container)]
    if hasattr(container, "__attrs_attrs__"):
        return [field.name for field in container.__attrs_attrs__]
    return getattr(container, "_fields", None)


def python_class(container: Container) -> type:
    """The class of the values that `container` builds."""
    if isinstance(container, tree_util.PyTreeDef):
        return container.node_data()[0]
    return container or Struct
