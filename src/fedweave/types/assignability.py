"""When one type is accepted in place of another, and what to say when it is not."""

from typing import NamedTuple

from fedweave.errors import FedweaveTypeError
from fedweave.types.classes import (
    CLIENTS,
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
)
from fedweave.types.containers import Name
from fedweave.types.notation import quoted


class Mismatch(NamedTuple):
    path: str
    expected: Type
    found: Type


def field_path(path: str, name: Name, index: int) -> str:
    return f"{path}[{index}]" if name is None else f"{path}.{quoted(name)}"


def leaf_paths(type_: Type, path: str = "") -> list[str]:
    """The path of each of `type_.leaves`."""
    if isinstance(type_, FederatedType):
        return leaf_paths(type_.member, path)
    if not isinstance(type_, StructType):
        return [path]
    return [
        leaf
        for index, (name, child) in enumerate(type_.elements)
        for leaf in leaf_paths(child, field_path(path, name, index))
    ]


def shape_fits(target: tuple[int | None, ...], source: tuple[int | None, ...]) -> bool:
    return len(target) == len(source) and all(
        want is None or want == got for want, got in zip(target, source, strict=True)
    )


def mismatch(target: Type, source: Type, path: str = "") -> Mismatch | None:
    """The first place at which `source` cannot stand for `target`, if there is one."""
    if target is source:
        return None
    match target, source:
        case TensorType() as want, TensorType() as got:
            if want.dtype == got.dtype and shape_fits(want.shape, got.shape):
                return None
        case StructType(wanted), StructType(given) if len(wanted) == len(given):
            pairs = list(zip(wanted, given, strict=True))
            if all(other is None or other == name for (name, _), (other, _) in pairs):
                faults = (
                    mismatch(field, other, field_path(path, name, index))
                    for index, ((name, field), (_, other)) in enumerate(pairs)
                )
                return next(filter(None, faults), None)
        case SequenceType(element), SequenceType(other):
            return mismatch(element, other, f"{path}[*]")
        case FederatedType(member, here, equal), FederatedType(other, there, is_equal):
            if here is there and (is_equal or not equal):
                return mismatch(member, other, path)
        case FunctionType(None, result), FunctionType(None, other):
            return mismatch(result, other, f"{path}()")
        case FunctionType(Type() as parameter, result), FunctionType(Type() as takes, other):
            if mismatch(takes, parameter) is None:
                return mismatch(result, other, f"{path}(...)")
        case _ if target == source:
            return None
    return Mismatch(path, target, source)


def difference(expected: Type, found: Type) -> str:
    """The first part in which two types differ, in words. A model's whole type fills a screen."""
    pairs = [("", expected, found)]
    if isinstance(expected, FunctionType) and isinstance(found, FunctionType):
        sides = zip(expected.children[::-1], found.children[::-1], strict=False)
        pairs = [(name, *side) for name, side in zip(["result", "argument"], sides, strict=False)]
    for path, ours, theirs in pairs[::-1]:
        if part := mismatch(ours, theirs, path):
            return f"{part.path.lstrip('.') or 'it'} must be {part.expected}, and is {part.found}"
        if part := mismatch(theirs, ours, path):
            return f"{part.path.lstrip('.') or 'it'} must be {part.found}, and is {part.expected}"
    return f"it must be {expected}, and is {found}"


def require_assignable(target: Type, source: Type, path: str) -> None:
    """Raises unless `source` can stand for `target`. `path` says whose type that is."""
    if (fault := mismatch(target, source, path)) is not None:
        where, expected, found = fault
        fix = suggested_fix(expected, found)
        raise FedweaveTypeError(f"{where}: expected {expected}, found {found}. {fix}")


def suggested_fix(expected: Type, found: Type) -> str:
    """The likely way from `found` to `expected`."""
    match expected, found:
        case FederatedType(placement=here), FederatedType(placement=there) if here is not there:
            if here is CLIENTS:
                return "Send it to the clients with federated_broadcast."
            return "Bring it to the server with an aggregation, such as federated_sum."
        case FederatedType(), FederatedType():
            return "It must be the same everywhere, as a broadcast is."
        case FederatedType(placement=here), _:
            return f"Place it with federated_value(value, fw.{here})."
        case _, FederatedType():
            return "Apply functions to placed values with federated_map."
        case TensorType(dtype), TensorType(other) if dtype != other:
            return f"Convert it with .astype({expected.dtype_name!r}), or change the declared type."
        case TensorType(), TensorType():
            return "Reshape it, or declare a size that varies as `?`."
        case StructType() as want, StructType() as got if len(want) == len(got):
            if not any(want.names):
                return "Names are never dropped silently: pass the fields as a tuple."
            return "Give the same names: in the same order, or in a dict in any order."
        case StructType() as want, _:
            return f"Give a struct of those {len(want)} fields."
        case _, SequenceType():
            return "Work on a sequence with sequence_map or sequence_reduce."
    return "Change the value, or the declared type."
