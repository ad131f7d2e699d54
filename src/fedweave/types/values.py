"""Python values against their types: to a flat list of leaves, and back."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedweave.errors import FedweaveError, FedweaveTypeError, FedweaveValueError
from fedweave.types import containers, tensorflow
from fedweave.types.assignability import field_path, shape_fits
from fedweave.types.classes import TEXT, StructType, StructWithPythonType, TensorType, Type
from fedweave.types.composites import COMPOSITES
from fedweave.types.containers import Name

Array = np.ndarray[Any, Any]
Leaves = Sequence[Any]


def fields(value: Any, type_: StructType, path: str) -> Sequence[Any]:
    """The children of the container `value`, in the order of `type_`."""
    if type(value) is type_.container:  # the usual case, which a host kernel meets for each batch
        if type(value) is dict and tuple(value) == type_.names:
            return [*value.values()]
        if isinstance(value, tuple) and getattr(value, "_fields", None) == type_.names:
            return value
    if (
        parts := containers.unpack(value) or containers.unpack(tensorflow.composite(value))
    ) is None:
        raise FedweaveTypeError(
            f"{path}: expected {type_}, found {describe(value)}. "
            "Give the fields in a tuple, a dict or another container."
        )
    container, names, children = parts
    order = field_order(names, type_)
    if order is None:
        found = [name or "_" for name in names] if any(names) else len(names)
        hint = "Give each field once, by name or by position."
        if any(names) and not any(type_.names):
            hint = "Names are never dropped silently: pass the fields as a tuple."
        raise FedweaveTypeError(f"{path}: expected {type_}, found the fields {found}. {hint}")
    if (
        isinstance(container, jax.tree_util.PyTreeDef)
        and isinstance(type_.container, jax.tree_util.PyTreeDef)
        and container != type_.container
        and not type_.is_mapping
    ):
        raise FedweaveTypeError(
            f"{path}: expected {type_.container}, found {container}. "
            "A pytree's static fields are part of its type: trace the computation for this one."
        )
    return [children[index] for index in order]


def field_order(names: Sequence[Name], type_: StructType) -> Sequence[int] | None:
    """Where each field of `type_` stands among `names`: by position, or else all by name."""
    if len(names) != len(type_):
        return None
    if all(name is None or name == own for name, own in zip(names, type_.names, strict=True)):
        return range(len(names))
    index = {name: position for position, name in enumerate(names) if name is not None}
    if len(index) == len(names) and index.keys() == set(type_.names):
        return [index[name] for name in type_.names]  # type: ignore[index]
    return None


def flatten(value: Any, type_: Type, path: str, leaf: Callable[[Any, Any, str], Any]) -> list[Any]:
    """What `leaf(value, type, path)` gives for each part of `value` that is not a struct.

    A `Ragged` or a `Sparse` is checked here, if that gives NumPy arrays.
    """
    if not isinstance(type_, StructType):
        return [leaf(value, type_, path)]
    leaves = []
    children = fields(value, type_, path)
    for child, own, step in zip(children, type_.children, _steps(type_.names), strict=True):
        if isinstance(own, StructType):
            leaves += flatten(child, own, path + step, leaf)
        else:
            leaves.append(leaf(child, own, path + step))
    for kind in COMPOSITES:
        concerned = type_.container is kind or type(value) is kind
        if concerned and all(isinstance(found, np.ndarray) for found in leaves):
            unflatten(StructWithPythonType(type_, kind), leaves)._check(path)
    return leaves


@lru_cache(maxsize=1024)
def _steps(names: tuple[Name, ...]) -> list[str]:
    return [field_path("", name, index) for index, name in enumerate(names)]


def build(type_: Type, leaf: Callable[[Any], Any]) -> Any:
    """The containers of `type_`, filled in order with what `leaf(type)` gives."""
    if not isinstance(type_, StructType):
        return leaf(type_)
    children = [build(t, leaf) if isinstance(t, StructType) else leaf(t) for t in type_.children]
    return containers.pack(type_.container, type_.names, children)


def unflatten(type_: Type, leaves: Iterable[Any]) -> Any:
    remaining: Iterator[Any] = iter(leaves)
    return build(type_, lambda _: next(remaining))


def to_tensor(value: Any, type_: TensorType, path: str) -> Array:
    """`value` as a NumPy array of `type_`. Numbers may round, but never wrap or overflow."""
    if type(value) is np.ndarray and value.dtype == type_.dtype and value.shape == type_.shape:
        return value
    try:
        text = type_.dtype == TEXT
        array = np.asarray(tensorflow.decoded(value), object) if text else np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        raise FedweaveTypeError(
            f"{path}: expected data, found a JAX tracer. Of the computations, only a "
            "jax_computation can be called under jax.jit, jax.grad and the like."
        ) from None
    except FedweaveError:  # a Value, which says why it is not an array
        raise
    except (TypeError, ValueError):
        array = None
    if array is not None and array.shape == (0,) and len(type_.shape) > 1:
        array = array.reshape(0, *(size or 0 for size in type_.shape[1:]))
    if array is None or not shape_fits(type_.shape, array.shape):
        found = describe(value if array is None or array.dtype == object else array)
        raise FedweaveTypeError(
            f"{path}: expected {type_}, found {found}. "
            "Give that shape, or declare a size that varies as `?`."
        )
    if array.dtype == type_.dtype:
        return array
    if type_.dtype == TEXT:
        if all(isinstance(item, str) for item in array.flat):
            return array
    else:
        if array.size and not isinstance(value, np.ndarray) and _kind(type_.dtype) == "integer":
            # NumPy reads a list as floats if it holds integers on both sides of int64's limit.
            array = np.asarray(value, object) if array.dtype == float else array
        if array.size == 0 or _kind(type_.dtype) in _CASTS[_kind_of(array)]:
            return _narrowed(array, type_, path)
    raise FedweaveTypeError(
        f"{path}: expected {type_}, found {describe(value)}. Convert it, or declare its own type."
    )


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        sizes = ",".join(map(str, value.shape))
        return f"{value.dtype}[{sizes}]" if sizes else str(value.dtype)
    return f"{type(value).__name__} {reprlib.repr(value)}"


_CASTS: dict[str | None, tuple[str, ...]] = {
    "bool": ("bool",),
    "integer": ("integer", "floating", "complexfloating"),
    "floating": ("floating", "complexfloating"),
    "complexfloating": ("complexfloating",),
    None: (),
}


@cache
def _kind(dtype: np.dtype[Any]) -> str | None:
    kinds = (kind for kind in _CASTS if kind and jnp.issubdtype(dtype, getattr(np, kind)))
    return next(kinds, None)


def _kind_of(array: Array) -> str | None:
    if array.dtype == object and all(isinstance(item, int | np.integer) for item in array.flat):
        return "integer"
    return _kind(array.dtype)


def _narrowed(array: Array, type_: TensorType, path: str) -> Array:
    if _kind(type_.dtype) == "integer" and array.size:
        limits = np.iinfo(type_.dtype)
        outside = [n for n in (array.min(), array.max()) if not limits.min <= int(n) <= limits.max]
        if not outside:
            return array.astype(type_.dtype)
    else:
        try:
            with np.errstate(over="raise"):
                return array.astype(type_.dtype)
        except (FloatingPointError, OverflowError):
            outside = [max((n for n in array.flat if abs(n) != np.inf and n == n), key=abs)]
    raise FedweaveValueError(
        f"{path}: {outside[0]} does not fit in {type_.dtype_name}. Declare a wider type."
    )
