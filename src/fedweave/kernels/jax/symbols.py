"""Sizes known only at run time, as JAX's symbolic dimensions.

A signature gives each leaf's shape, with a name in place of each unknown size. Leading sizes with
the same name are *tied*: the function relies on their being equal.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax

from fedweave.errors import FedweaveValueError, Location
from fedweave.kernels.base import Padded
from fedweave.kernels.jax.masking.padding import LiveRows, Unmaskable
from fedweave.kernels.jax.sizes import Shape, Size
from fedweave.types import Leaves, StructType, TensorType, Type, leaf_paths

Signature = tuple[tuple[int | str, ...], ...]


def tensors(type_: Type | None) -> tuple[TensorType, ...]:
    return () if type_ is None else type_.leaves  # type: ignore[return-value]


def candidates(parameter: Type | None) -> list[Signature]:
    """Signatures to try in turn: nothing tied, then the fields of each struct, then everything."""
    leaves = tensors(parameter)
    groupings = (range(len(leaves)), list(_parents(parameter, ())), [0] * len(leaves))
    return list(dict.fromkeys(_signature(leaves, groups) for groups in groupings))


def _parents(type_: Type | None, path: tuple[int, ...]) -> Iterator[Hashable]:
    if isinstance(type_, StructType):
        for index, child in enumerate(type_):
            yield from _parents(child, (*path, index))
    elif type_ is not None:
        yield path[:-1]


def _signature(leaves: Sequence[TensorType], groups: Sequence[Hashable]) -> Signature:
    names: dict[Hashable, str] = {}

    def name(leaf: int, axis: int) -> str:
        return f"d{leaf}_{axis}" if axis else names.setdefault(groups[leaf], f"n{len(names)}")

    return tuple(
        tuple(name(index, axis) if size is None else size for axis, size in enumerate(leaf.shape))
        for index, leaf in enumerate(leaves)
    )


def specs(shapes: Sequence[Sequence[Any]], parameter: Type | None) -> list[jax.ShapeDtypeStruct]:
    """Stand-ins for the leaves of `parameter`, with a symbol for each name in `shapes`."""
    return stand_ins(zip((leaf.dtype for leaf in tensors(parameter)), shapes, strict=True))


def stand_ins(arrays: Iterable[tuple[Any, Sequence[Any]]]) -> list[jax.ShapeDtypeStruct]:
    """For these dtypes and shapes. Sizes that are text become symbolic, all in one scope."""
    scope = jax.export.SymbolicScope()

    def size(given: Any) -> Any:
        return jax.export.symbolic_shape(given, scope=scope)[0] if isinstance(given, str) else given

    return [jax.ShapeDtypeStruct(tuple(map(size, shape)), dtype) for dtype, shape in arrays]


def solved(signature: Sequence[Shape], shapes: Sequence[Shape]) -> dict[str, Size]:
    """The size that each name in `signature` has in `shapes`."""
    pairs = zip(itertools.chain(*signature), itertools.chain(*shapes), strict=True)
    return {name: size for name, size in pairs if isinstance(name, str)}


def filled(parameter: Type | None, size: int) -> tuple[Shape, ...]:
    """The shapes of its leaves, with `size` for every `?`."""
    return tuple(tuple(size if n is None else n for n in leaf.shape) for leaf in tensors(parameter))


def shown(shapes: Sequence[Shape]) -> str:
    return ", ".join(str(list(shape)) for shape in dict.fromkeys(shapes) if shape)


def joined(a: Type, b: Type) -> Type:
    """`a`, with a `?` for each size that differs in `b`. Any other difference is left."""
    if isinstance(a, StructType) and isinstance(b, StructType) and len(a) == len(b):
        return a.with_children(map(joined, a, b))
    if isinstance(a, TensorType) and isinstance(b, TensorType) and len(a.shape) == len(b.shape):
        sizes = zip(a.shape, b.shape, strict=True)
        return TensorType(a.dtype, [m if m == n else None for m, n in sizes])
    return a


def unpad(leaves: Leaves) -> tuple[list[Any], list[tuple[Any, ...]], dict[str, LiveRows]]:
    """The arrays of `leaves`, their shapes with a name for each live count, and those counts."""
    arrays, shapes = [], []
    names: dict[int, str] = {}
    rows: dict[str, LiveRows] = {}
    for leaf in leaves:
        array = leaf.array if isinstance(leaf, Padded) else leaf
        arrays.append(array)
        shapes.append(array.shape)
        if isinstance(leaf, Padded):
            name = names.setdefault(id(leaf.live), f"n{len(names)}")
            rows[name] = LiveRows(array.shape[0], leaf.live)
            shapes[-1] = (name, *array.shape[1:])
    return arrays, shapes, rows


def repad(array: jax.Array, shape: Sequence[Any], rows: dict[str, LiveRows]) -> jax.Array | Padded:
    """A result of the symbolic `shape`, marked with its live count if it has one."""
    if not rows or all(isinstance(size, int) for size in shape):
        return array
    if str(shape[0]) in rows and all(isinstance(size, int) for size in shape[1:]):
        return Padded(array, rows[str(shape[0])].live)
    raise Unmaskable("a result whose rows are not its leading axis")


def require_ties(
    name: str,
    parameter: Type | None,
    signature: Signature,
    shapes: Sequence[Sequence[Any]],
    location: Location | None = None,
) -> None:
    """Raises if sizes that `signature` ties differ in `shapes`."""
    first: dict[str, int] = {}
    for index, declared in enumerate(signature):
        if not declared or not isinstance(declared[0], str):
            continue
        other = first.setdefault(declared[0], index)
        sizes = shapes[other][0], shapes[index][0]
        if sizes[0] == sizes[1]:
            continue
        if any(isinstance(size, str) for size in sizes):
            raise Unmaskable("rows that must match those of another array")
        paths = leaf_paths(parameter, "argument")  # type: ignore[arg-type]
        raise FedweaveValueError(
            f"{name} relies on equal leading sizes, but {paths[other]} has {sizes[0]} rows and "
            f"{paths[index]} has {sizes[1]}. Give them the same number of rows.",
            location,
        )
