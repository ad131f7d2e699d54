"""Types from specifications, from values and from other types."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol

import jax
import numpy as np

from fedweave.errors import FedweaveTypeError
from fedweave.types import containers, notation, tensorflow
from fedweave.types.assignability import field_path
from fedweave.types.classes import (
    DTYPES,
    PYTHON_DTYPES,
    FederatedType,
    FunctionType,
    Placement,
    PlacementType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    struct_of,
)
from fedweave.types.composites import Ragged, Sparse

_Parts = tuple[containers.Container, Sequence[containers.Name], Sequence[Any]]


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _TensorFlowSpec(Protocol):
    def is_compatible_with(self, other: Any, /) -> Any: ...


_Leaf = Type | type | np.dtype[Any] | jax.ShapeDtypeStruct | _TensorFlowSpec
Spec = _Leaf | Sequence[Any] | Mapping[Any, Any] | containers.Struct | _Dataclass
"""What a type checker knows `to_type` to take. At run time it takes any other pytree too."""


def to_type(spec: Any) -> Type:
    """Reads a type from any of the forms in which one may be written.

    Args:
        spec: Notation such as `"{float32[?,3]}@CLIENTS"`, a `Type`, a dtype, a pair
            `(dtype, shape)`, a `jax.ShapeDtypeStruct`, a list of pairs `(name, type)`, or a
            container of any of these.

    Returns:
        The type. A struct remembers the container that it was written in.

    Raises:
        FedweaveError: `spec` has none of these forms, or its notation cannot be read.

    Examples:
        >>> print(fw.to_type({"y": np.int32, "x": "float32[?,3]"}))
        <x=float32[?,3],y=int32>
        >>> print(fw.to_type([("y", np.int32), ("x", (np.float32, [None, 3]))]))
        <y=int32,x=float32[?,3]>
    """
    return _walk(spec, _specified, "type", 0)


def infer_type(value: Any) -> Type:
    """Finds the type of a value.

    Args:
        value: An array, a number, text, a cohort, a `Value`, a computation, or a container of
            these. A list counts as a struct, never as a sequence or a value at the clients.

    Returns:
        Its type. A Python `int` is `int32`, and a `float` is `float32`.

    Examples:
        >>> print(fw.infer_type((1, {"w": np.zeros((2, 3)), "name": "a"})))
        <int32,<name=str,w=float64[2,3]>>
    """
    return infer_at(value, "value")


def infer_at(value: Any, path: str) -> Type:
    return _walk(value, _inferred, path, 0)


def transform_type(type_: Any, transform: Callable[[Type], Any]) -> Type:
    """Rewrites a type, from its innermost parts outward.

    Args:
        type_: The type, in any form that `to_type` takes.
        transform: Called on every type inside it, and last on the whole. It returns the
            replacement, or None to keep what it was given.

    Returns:
        The rewritten type, with the same names and containers.

    Examples:
        >>> def widened(part):
        ...     return "float64" if part == fw.to_type("float32") else None
        >>> print(fw.transform_type("{<a=float32,b=int32>}@CLIENTS", widened))
        {<a=float64,b=int32>}@CLIENTS
    """
    match node := to_type(type_):
        case StructType():
            node = node.with_children(transform_type(child, transform) for child in node)
        case SequenceType(element):
            node = SequenceType(transform_type(element, transform))
        case FederatedType(member, placement, all_equal):
            node = FederatedType(transform_type(member, transform), placement, all_equal)
        case FunctionType(parameter, result):
            parameter = parameter and transform_type(parameter, transform)
            node = FunctionType(parameter, transform_type(result, transform))
    changed = transform(node)
    return node if changed is None else to_type(changed)


def _walk(value: Any, read: Callable[[Any, str], Type | _Parts], path: str, depth: int) -> Type:
    if isinstance(found := read(value, path), Type):
        return found
    if depth >= notation.MAX_DEPTH:
        raise FedweaveTypeError(f"Containers nest at most {notation.MAX_DEPTH} levels deep.")
    container, names, children = found
    types = [
        _walk(child, read, field_path(path, name, index), depth + 1)
        for index, (name, child) in enumerate(zip(names, children, strict=True))
    ]
    return struct_of(container, names, types)


def _specified(spec: Any, path: str) -> Type | _Parts:
    if isinstance(spec := tensorflow.translated(spec, path), Type):
        return spec
    if isinstance(spec, str):
        return notation.parse(spec)
    if isinstance(spec, jax.ShapeDtypeStruct):
        return TensorType(spec.dtype, spec.shape)
    if isinstance(spec, type | np.dtype):
        return TensorType(spec)
    if _is_pair(spec) and _is_dtype(spec[0]) and _is_shape(spec[1]):
        return TensorType(*spec)
    if type(spec) in (list, tuple) and any(map(_is_named, spec)):
        pairs = [item if _is_named(item) else (None, item) for item in spec]
        return None, [name for name, _ in pairs], [item for _, item in pairs]
    if (parts := containers.unpack(spec)) is not None:
        return parts
    raise FedweaveTypeError(
        f"{path}: expected notation such as 'float32[?,3]', a dtype or a container of them, "
        f"found {type(spec).__name__}. For the type of a value, use fw.infer_type."
    )


def _is_pair(spec: Any) -> bool:
    return type(spec) is tuple and len(spec) == 2


def _is_dtype(spec: Any) -> bool:
    return isinstance(spec, type | np.dtype) or bool(tensorflow.dtype_name(spec))


def _is_shape(spec: Any) -> bool:
    if (tf := tensorflow.owner(spec)) and isinstance(spec, tf.TensorShape):
        return True
    sizes = spec if type(spec) in (list, tuple) else ()
    return bool(sizes) and all(isinstance(size, int | None) for size in sizes)


def _is_named(spec: Any) -> bool:
    """Whether it is a pair `(name, type)`. What could be a pair of types is taken for one."""
    name = spec[0] if _is_pair(spec) else None
    return isinstance(name, str) and name.isidentifier() and name not in DTYPES


def _inferred(value: Any, path: str) -> Type | _Parts:
    if isinstance(value, Ragged | Sparse):
        value = value._mapped(lambda field, varies: _stand_in(field, varies, path))
    if (parts := containers.unpack(value)) is not None:
        return parts
    if isinstance(value, np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct):
        # An array of objects is how text is held. Its items are checked when it is passed.
        try:
            return TensorType(str if value.dtype == object else value.dtype, value.shape)
        except FedweaveTypeError as error:
            raise type(error)(f"{path}: {error.message}") from None
    for python, dtype in PYTHON_DTYPES.items():
        if isinstance(value, python):
            return TensorType(dtype)
    if jax.export.is_symbolic_dim(value):
        return TensorType(int)
    if isinstance(value, Placement):
        return PlacementType()
    # A `Value`, a computation, a cohort, a handle or a call's result states its own type.
    if isinstance(signature := getattr(value, "type_signature", None), Type):
        return signature
    if (spec := tensorflow.spec_of(value)) is not None:
        return _walk(spec, _specified, path, 0)
    raise FedweaveTypeError(
        f"{path}: cannot infer a type for {type(value).__name__}. Expected arrays, numbers, text "
        "or containers of them. For a sequence or a value at the clients, declare the type."
    )


def _stand_in(value: Any, varies: bool, path: str) -> Any:
    """Something that has the type of a composite's array. There, a list is an array too."""
    if isinstance(value, list | tuple):
        try:
            array = np.asarray(value)
        except ValueError:
            raise FedweaveTypeError(f"{path}: an array's rows must be equally long.") from None
        first = next(iter(array.flat), 0.0)
        dtype = type(first.item() if isinstance(first, np.generic) else first)
        type_: Type = TensorType(dtype, array.shape)
    else:
        type_ = infer_at(value, path)
    if varies and isinstance(type_, TensorType) and type_.shape:
        type_ = TensorType(type_.dtype, (None, *type_.shape[1:]))
    return SimpleNamespace(type_signature=type_)
