"""The types of the language. All are immutable and hashable."""

import enum
import operator
import reprlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import jax
import numpy as np

from fedweave.errors import FedweaveTypeError, ill_typed
from fedweave.types import containers, tensorflow
from fedweave.types.composites import COMPOSITES
from fedweave.types.containers import Container, Name

TEXT = np.dtype(str)
DTYPES = {
    name: np.dtype(jax.dtypes.bfloat16 if name == "bfloat16" else name)
    for name in [
        *("bool", "str", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    ]
}
PYTHON_DTYPES = {bool: "bool", int: "int32", float: "float32", complex: "complex64", str: "str"}
MAX_RANK = 64  # NumPy's own


class Placement(enum.Enum):
    """Where a value lives."""

    SERVER = "SERVER"
    CLIENTS = "CLIENTS"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


SERVER = Placement.SERVER
"""The placement of a value that the server holds, written `T@SERVER`."""
CLIENTS = Placement.CLIENTS
"""The placement of a value that each client holds, written `{T}@CLIENTS`."""


class Type:
    """The base of all types, which are immutable and hashable.

    `str` gives a type's compact notation, such as `{<x=float32[?,3],y=int32[?]>*}@CLIENTS`, and
    `to_type` reads that back.
    """

    def is_assignable_from(self, source: Any) -> bool:
        """Says whether a value of another type is accepted where this type is expected.

        A known size may stand for a `?`, an unnamed field for a named one, and an all-equal value
        for one that may differ between the clients.

        Args:
            source: The value's type, in any form that `to_type` takes.

        Returns:
            True if it is accepted.

        Examples:
            >>> fw.to_type("float32[?]").is_assignable_from("float32[3]")
            True
            >>> fw.to_type("float32[3]").is_assignable_from("float32[?]")
            False
        """
        from fedweave.types.assignability import mismatch

        return mismatch(self, _to_type(source)) is None

    def is_equivalent_to(self, other: Any) -> bool:
        """Compares two types as `==` does, but ignores their Python containers.

        Args:
            other: A type, in any form that `to_type` takes.

        Returns:
            True if each is assignable from the other.
        """
        return self.is_assignable_from(other) and _to_type(other).is_assignable_from(self)

    def formatted(self) -> str:
        """Writes the type over several lines, for large structs.

        Returns:
            Its notation, with an indented line for each field.
        """
        from fedweave.types.notation import write

        return write(self, indent="")

    def __str__(self) -> str:
        from fedweave.types.notation import write

        return write(self)

    def __bool__(self) -> Literal[True]:
        return True  # even for an empty struct, so that `parameter and ...` asks if there is one

    @property
    def children(self) -> tuple["Type", ...]:
        return ()

    @cached_property
    def leaves(self) -> tuple["Type", ...]:
        """What is left when structs are dissolved, inside placements too."""
        return (self,)

    @cached_property
    def kinds(self) -> frozenset[type]:
        """The classes of this type and of every type inside it, and `Ragged` or `Sparse`."""
        own = {type(self)}
        if isinstance(self, StructType):
            own.update(kind for kind in COMPOSITES if kind is self.container)
        return frozenset(own).union(*(child.kinds for child in self.children))

    def _set(self, **fields: Any) -> None:
        self.__dict__.update(fields)


@dataclass(frozen=True, init=False)
class TensorType(Type):
    """The type of an array or a scalar, written `float32[?,3]` or `int32`.

    Args:
        dtype: A NumPy or JAX dtype, or its name. Text is `"str"`. Python's `int` means `int32`,
            and `float` means `float32`.
        shape: The size of each axis. None, written `?`, is a size known only at run time.

    Examples:
        >>> print(fw.TensorType(np.float32, [None, 3]))
        float32[?,3]
    """

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]

    def __init__(self, dtype: Any, shape: Iterable[int | None] = ()) -> None:
        self._set(dtype=_dtype(dtype), shape=_shape(shape))

    @property
    def dtype_name(self) -> str:
        return "str" if self.dtype == TEXT else self.dtype.name

    def __repr__(self) -> str:
        return f"TensorType({self.dtype_name!r}" + (f", {self.shape})" if self.shape else ")")


@dataclass(frozen=True, init=False)
class StructType(Type):
    """The type of ordered fields, named or not, written `<x=float32,bool>`.

    `len`, iteration, and indexing by name or position give the fields' types. Its values reach
    Python as a `Struct`.

    Args:
        elements: A list in which each item is a type or a pair `(name, type)`, or a mapping from
            names to types. A plain dict is sorted by name.

    Examples:
        >>> point = fw.StructType([("x", "float32"), "bool"])
        >>> print(point, point["x"], point.names)
        <x=float32,bool> float32 ('x', None)
    """

    elements: tuple[tuple[Name, Type], ...]
    container: Container

    def __init__(self, elements: Any) -> None:
        if isinstance(elements, Mapping):
            _, keys, specs = containers.unpack(elements)  # type: ignore[misc]
            elements = zip(keys, specs, strict=True)
        elif isinstance(elements, StructType):
            elements = elements.elements
        elif isinstance(elements, str) or not isinstance(elements, Iterable):
            raise FedweaveTypeError(f"A struct must have a list of elements, got {elements!r}.")
        pairs = tuple(map(_element, elements))
        named = [name for name, _ in pairs if name is not None]
        if len(set(named)) < len(named):
            [(name, _)] = Counter(named).most_common(1)
            raise ill_typed(ValueError)(f"A struct's names must all differ, but {name!r} recurs.")
        self._set(elements=pairs, container=None)

    @cached_property
    def names(self) -> tuple[Name, ...]:
        """The name of each field, or None for one that has no name."""
        return tuple(name for name, _ in self.elements)

    @cached_property
    def children(self) -> tuple[Type, ...]:
        return tuple(child for _, child in self.elements)

    @cached_property
    def leaves(self) -> tuple[Type, ...]:
        return tuple(leaf for child in self.children for leaf in child.leaves)

    @property
    def is_mapping(self) -> bool:
        return issubclass(containers.python_class(self.container), Mapping)

    def with_children(self, children: Iterable[Type]) -> "StructType":
        """The same names and container around other types."""
        return struct_of(self.container, self.names, children)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.elements)  # kept, since selecting any field hashes the whole struct

    def __getstate__(self) -> dict[str, Any]:
        """With nothing that is cached: text has another hash in another process."""
        return {"elements": self.elements, "container": self.container}

    def __len__(self) -> int:
        return len(self.elements)

    def __iter__(self) -> Iterator[Type]:
        return iter(self.children)

    def __getitem__(self, key: int | str) -> Type:
        return self.children[self.index(key)]

    def index(self, key: int | str) -> int:
        """The position of a field, given by name or by a position that may be negative."""
        if isinstance(key, str):
            if key not in self.names:
                raise ill_typed(KeyError)(f"No field of {self} is named {key!r}.")
            return self.names.index(key)
        if not hasattr(key, "__index__"):
            raise FedweaveTypeError(f"A field is chosen by name or position, not {key!r}.")
        if not -len(self) <= (key := operator.index(key)) < len(self):
            raise ill_typed(IndexError)(f"There is no field {key} in {self}.")
        return key % len(self)

    def __repr__(self) -> str:
        return f"StructType({[t if name is None else (name, t) for name, t in self.elements]})"


class StructWithPythonType(StructType):
    """A struct type whose values reach Python in a container of your choice.

    `to_type` and `infer_type` give one for any container. The container is not part of the
    notation, and is not saved with a program.

    Args:
        elements: The fields, as for `StructType`.
        container: `tuple`, `list`, `dict`, `OrderedDict`, a namedtuple, a dataclass or an attrs
            class.

    Raises:
        FedweaveError: The fields do not fit the container, as named ones do not fit a tuple.
    """

    def __init__(self, elements: Any, container: Container) -> None:
        super().__init__(elements)
        if not isinstance(container, type | jax.tree_util.PyTreeDef):
            raise FedweaveTypeError(f"container must be a class such as dict, got {container!r}.")
        self._set(container=container)
        own = containers.field_names(container)
        if container in (tuple, list) and any(name is not None for name in self.names):
            fault = "it would drop the names. Use a dict or a namedtuple"
        elif isinstance(container, type) and self.is_mapping and None in self.names:
            fault = "a mapping needs a name for every element"
        elif own is not None and (
            len(own) != len(self)
            or {name or field for name, field in zip(self.names, own, strict=True)} != set(own)
        ):
            fault = f"its fields are {list(own)}"
        else:
            return
        raise FedweaveTypeError(f"{self} does not fit in a {container.__name__}: {fault}.")

    def __repr__(self) -> str:
        return f"{super().__repr__()} as {containers.python_class(self.container).__name__}"


@dataclass(frozen=True, init=False)
class SequenceType(Type):
    """The type of any number of elements that are read in order, written `int32*`.

    A client's batches are a sequence. In a call, one is a list, or anything else that can be
    iterated more than once.

    Args:
        element: The type of every element. It holds no placed value and no function.
    """

    element: Type

    def __init__(self, element: Any) -> None:
        self._set(element=_plain(element, "A sequence"))

    @property
    def children(self) -> tuple[Type, ...]:
        return (self.element,)


@dataclass(frozen=True, init=False)
class FunctionType(Type):
    """The type of a computation, written `(int32 -> bool)`, or `( -> bool)` with no parameter.

    Args:
        parameter: The type of its one parameter, or None. Several Python parameters are the fields
            of one struct.
        result: The type of its result.
    """

    parameter: Type | None
    result: Type

    def __init__(self, parameter: Any, result: Any) -> None:
        parameter = None if parameter is None else _to_type(parameter)
        self._set(parameter=parameter, result=_to_type(result))

    @property
    def children(self) -> tuple[Type, ...]:
        return (self.result,) if self.parameter is None else (self.parameter, self.result)


@dataclass(frozen=True, init=False)
class FederatedType(Type):
    """The type of a value at the server or at the clients. See also `at_server` and `at_clients`.

    `float32@SERVER` is one value at the server, `{float32}@CLIENTS` a value for each client, and
    `float32@CLIENTS` the same value at every client.

    Args:
        member: The type of what each party holds. It has no placed value and no function in it.
        placement: `fw.SERVER` or `fw.CLIENTS`.
        all_equal: Whether all parties hold the same value. By default, true at the server and
            false at the clients.
    """

    member: Type
    placement: Placement
    all_equal: bool

    def __init__(self, member: Any, placement: Placement, all_equal: bool | None = None) -> None:
        if not isinstance(placement, Placement):
            raise FedweaveTypeError(
                f"placement must be fw.SERVER or fw.CLIENTS, got {placement!r}."
            )
        all_equal = placement is SERVER if all_equal is None else bool(all_equal)
        self._set(member=_plain(member, "A placed value"), placement=placement, all_equal=all_equal)

    @property
    def children(self) -> tuple[Type, ...]:
        return (self.member,)

    @property
    def per_client(self) -> bool:
        return self.placement is CLIENTS and not self.all_equal

    @cached_property
    def leaves(self) -> tuple[Type, ...]:
        return tuple(FederatedType(t, self.placement, self.all_equal) for t in self.member.leaves)


@dataclass(frozen=True)
class AbstractType(Type):
    """A type variable such as `T`, for writing generic signatures. No value has this type.

    Args:
        label: The variable's name.
    """

    label: str

    def __post_init__(self) -> None:
        if not isinstance(self.label, str):
            raise FedweaveTypeError(f"label must be a string such as 'T', got {self.label!r}.")


@dataclass(frozen=True)
class PlacementType(Type):
    """The type of `SERVER` and `CLIENTS` themselves, written `placement`."""


def at_server(member: Any) -> FederatedType:
    """Places a type at the server.

    Args:
        member: An unplaced type, in any form that `to_type` takes.

    Returns:
        The type `member@SERVER`.
    """
    return FederatedType(member, SERVER)


def at_clients(member: Any, all_equal: bool = False) -> FederatedType:
    """Places a type at the clients.

    Args:
        member: An unplaced type, in any form that `to_type` takes.
        all_equal: Whether every client holds the same value, as after a broadcast.

    Returns:
        The type `{member}@CLIENTS` or, if it is all-equal, `member@CLIENTS`.

    Examples:
        >>> print(fw.at_clients(fw.SequenceType({"x": "float32[?,3]", "y": "int32[?]"})))
        {<x=float32[?,3],y=int32[?]>*}@CLIENTS
    """
    return FederatedType(member, CLIENTS, all_equal)


def struct_of(container: Container, names: Iterable[Name], children: Iterable[Type]) -> StructType:
    elements = zip(names, children, strict=True)
    return StructType(elements) if container is None else StructWithPythonType(elements, container)


def is_static(type_: Type) -> bool:
    """Whether every leaf is an array that XLA can hold, with a known shape."""
    return all(
        isinstance(leaf, TensorType) and leaf.dtype != TEXT and None not in leaf.shape
        for leaf in type_.leaves
    )


def _to_type(spec: Any) -> Type:
    if isinstance(spec, Type):
        return spec
    from fedweave.types.inference import to_type

    return to_type(spec)


def _plain(spec: Any, holder: str) -> Type:
    type_ = _to_type(spec)
    if type_.kinds & {FederatedType, FunctionType}:
        raise FedweaveTypeError(f"{holder} cannot hold placed values or functions, found {type_}.")
    return type_


def _element(element: Any) -> tuple[Name, Type]:
    if type(element) is tuple and len(element) == 2 and isinstance(element[0], str | None):
        return element[0], _to_type(element[1])
    return None, _to_type(element)


def _dtype(spec: Any) -> np.dtype[Any]:
    if isinstance(spec, type):
        spec = PYTHON_DTYPES.get(spec, spec)
    if isinstance(spec, str):
        name = spec
    elif not isinstance(spec, np.dtype) and (theirs := tensorflow.dtype_name(spec)):
        name = theirs
    else:
        try:
            name = "str" if np.dtype(spec).kind in "UT" else np.dtype(spec).name
        except (TypeError, ValueError):
            name = ""
    if spec is None or name not in DTYPES:
        fix = " Pass a random key as jax.random.key_data(key)." if "key<" in str(spec) else ""
        raise ill_typed(ValueError)(f"{spec!r} is not one of the dtypes {', '.join(DTYPES)}.{fix}")
    return DTYPES[name]


def _shape(spec: Iterable[int | None]) -> tuple[int | None, ...]:
    try:
        shape = tuple(
            None if size is None or jax.export.is_symbolic_dim(size) else operator.index(size)
            for size in spec
        )
        if len(shape) <= MAX_RANK and all(size is None or 0 <= size < 2**63 for size in shape):
            return shape
    except (TypeError, ValueError):
        pass
    raise ill_typed(ValueError)(
        f"A shape must be a list of up to {MAX_RANK} sizes, with None for `?`, "
        f"got {reprlib.repr(spec)}."
    )
