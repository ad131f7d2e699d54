"""Types from specifications, from values and from other types."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fedweave.errors import FedweaveTypeError
from fedweave.types import containers, notation
from fedweave.types.assignability import field_path
from fedweave.types.classes import (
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


def to_type(spec: Any) -> Type:
    """The type that `spec` writes: notation, a dtype, a ShapeDtypeStruct or a container of them.

    >>> print(to_type({"y": np.int32, "x": "float32[?,3]"}))
    <x=float32[?,3],y=int32>
    """
    return _walk(spec, _specified, "type", 0)


def infer_type(value: Any) -> Type:
    """The type of `value`. A Python int is `int32` and a float `float32`.

    >>> print(infer_type((1, {"w": np.zeros((2, 3)), "name": "a"})))
    <int32,<name=str,w=float64[2,3]>>
    """
    return infer_at(value, "value")


def infer_at(value: Any, path: str) -> Type:
    return _walk(value, _inferred, path, 0)


def transform_type(type_: Any, transform: Callable[[Type], Any]) -> Type:
    """Replaces every type inside `type_`, bottom-up, by what `transform` returns for it."""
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


def _walk(value: Any, leaf: Callable[[Any, str], Type], path: str, depth: int) -> Type:
    if isinstance(value, Type) or (parts := containers.unpack(value)) is None:
        return leaf(value, path)
    if depth >= notation.MAX_DEPTH:
        raise FedweaveTypeError(f"Containers nest at most {notation.MAX_DEPTH} levels deep.")
    container, names, children = parts
    types = [
        _walk(child, leaf, field_path(path, name, index), depth + 1)
        for index, (name, child) in enumerate(zip(names, children, strict=True))
    ]
    return struct_of(container, names, types)


def _specified(spec: Any, path: str) -> Type:
    if isinstance(spec, Type):
        return spec
    if isinstance(spec, str):
        return notation.parse(spec)
    if isinstance(spec, jax.ShapeDtypeStruct):
        return TensorType(spec.dtype, spec.shape)
    if isinstance(spec, type | np.dtype):
        return TensorType(spec)
    raise FedweaveTypeError(
        f"{path}: expected notation such as 'float32[?,3]', a dtype or a container of them, "
        f"found {type(spec).__name__}. For the type of a value, use fw.infer_type."
    )


def _inferred(value: Any, path: str) -> Type:
    if isinstance(value, np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct):
        # An array of objects is how text is held. Its items are checked when it is passed.
        return TensorType(str if value.dtype == object else value.dtype, value.shape)
    for python, dtype in PYTHON_DTYPES.items():
        if isinstance(value, python):
            return TensorType(dtype)
    if jax.export.is_symbolic_dim(value):
        return TensorType(int)
    if isinstance(value, Placement):
        return PlacementType()
    if isinstance(signature := getattr(value, "type_signature", None), Type):
        return signature
    raise FedweaveTypeError(
        f"{path}: cannot infer a type for {type(value).__name__}. Expected arrays, numbers, text "
        "or containers of them. For a sequence or a value at the clients, declare the type."
    )
