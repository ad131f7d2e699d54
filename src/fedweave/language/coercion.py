"""Turns what users write into expressions, and fits those to the types that are expected.

Fitting adds what assignability leaves out: mappings match by name, at any depth and through
placements, sequences and functions; a struct of placed values is zipped; and a Python constant
takes the type that it is given to.
"""

from collections.abc import Callable
from typing import Any

import jax

from fedweave.errors import FedweaveTypeError
from fedweave.ir.expressions import Call, Expression, Literal, Tuple, select, signature
from fedweave.ir.placements import MAP, MAP_ALL_EQUAL, ZIP
from fedweave.ir.sequences import SEQUENCE_MAP
from fedweave.language.tracer import Symbolic, bind, has_type, trace
from fedweave.types import (
    CLIENTS,
    COMPOSITES,
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    containers,
    field_path,
    require_assignable,
    values,
)
from fedweave.types.inference import infer_at


def lift(value: Any, path: str = "value") -> Expression:
    """The expression for a Value, a computation, a constant or a container of them."""
    if has_type(value):
        return value._expression
    if callable(value) and containers.unpack(value) is None:
        raise FedweaveTypeError(
            f"{path}: nothing here shows the type of the argument of {name_of(value)}. "
            "Give it one, as in fw.jax_computation(fn, 'float32')."
        )
    type_ = infer_at(value, path)
    if not isinstance(type_, StructType | TensorType):
        raise FedweaveTypeError(
            f"{path}: data of type {type_} cannot be part of a program. Pass it as an argument."
        )
    return fit(value, type_, path)


def fit(value: Any, target: Type, path: str) -> Expression:
    """An expression for `value` that is assignable to `target`."""
    if isinstance(target, FunctionType) and callable(value):
        return function(value, target.parameter, path, target.result)
    if has_type(value):
        return convert(value._expression, target, path)
    if isinstance(target, StructType):
        children = values.fields(value, target, path)
        if type(value) in COMPOSITES and not symbols_in(value):
            values.flatten(value, target, path, values.to_tensor)
        return _struct(target, lambda index, type_, where: fit(children[index], type_, where), path)
    if isinstance(target, TensorType):
        array = values.to_tensor(value, target, path)
        array = array if isinstance(value, jax.Array) else array.copy()  # JAX's cannot change
        array.flags.writeable = False  # a result may be this very array
        return Literal(array, TensorType(target.dtype, array.shape))
    return convert(lift(value, path), target, path)


def symbols_in(value: Any) -> list[Symbolic]:
    return [part for part in containers.contents(value) if has_type(part)]


def convert(source: Expression, target: Type, path: str) -> Expression:
    if target.is_assignable_from(source.type):
        return source
    match target, source.type:
        case StructType() as want, StructType() as got:
            order = values.field_order(got.names, want)
            if isinstance(order, range) or (order and (want.is_mapping or got.is_mapping)):
                return _struct(want, lambda i, *to: convert(select(source, order[i]), *to), path)
        case FederatedType(all_equal=all_equal), StructType() as got if FederatedType in got.kinds:
            return convert(zipped(source, all_equal), target, path)
        case FederatedType(member, here, equal), FederatedType(other, there, is_equal):
            if here is there and (is_equal or not equal):
                return mapped(trace(other, lambda x: convert(x, member, path)), source)
        case SequenceType(element), SequenceType(other):
            each = trace(other, lambda x: convert(x, element, f"{path}[*]"))
            return bind(SEQUENCE_MAP(each, source))
        case FunctionType(parameter, result), FunctionType():
            return adapted(source, parameter, path, result)
    require_assignable(target, source.type, path)
    return source


def _struct(type_: StructType, field: Callable[[int, Type, str], Expression], path: str) -> Tuple:
    elements = enumerate(type_.elements)
    return Tuple(tuple(field(i, t, field_path(path, name, i)) for i, (name, t) in elements), type_)


def zipped(source: Expression, all_equal: bool = False) -> Expression:
    """`source`, zipped if it is a struct of placed values."""
    if isinstance(source.type, StructType) and FederatedType in source.type.kinds:
        return bind(ZIP(source, options=[True] if all_equal else []))
    return source


def mapped(local: Expression, placed: Expression) -> Expression:
    """`local` applied where `placed` is. What was all-equal stays so."""
    assert isinstance(placed.type, FederatedType)
    same = placed.type.all_equal and placed.type.placement is CLIENTS
    return bind((MAP_ALL_EQUAL if same else MAP)(local, placed))


def function(fn: Any, parameter: Type | None, path: str, result: Type | None = None) -> Expression:
    """`fn`, which may be polymorphic or plain Python, as a function that takes `parameter`."""
    if callable(fn) and not has_type(fn):
        from fedweave.language.decorators import specialised

        fn = specialised(fn, parameter)
    return adapted(lift(fn, path), parameter, path, result)


def adapted(fn: Expression, parameter: Type | None, path: str, result: Type | None) -> Expression:
    if not isinstance(fn.type, FunctionType):
        raise FedweaveTypeError(f"{path}: expected a function, found {fn.type}.")
    own = fn.type.parameter
    if FunctionType(parameter, result or fn.type.result).is_assignable_from(fn.type):
        return fn
    if (own is None) != (parameter is None):
        raise FedweaveTypeError(
            f"{path}: expected a function of {parameter or 'no argument'}, found {fn.type}."
        )

    def body(*argument: Expression) -> Expression:
        fitted = own and convert(argument[0], own, f"{path}'s argument")
        return convert(bind(Call(fn, fitted)), result or signature(fn).result, f"{path}'s result")

    return trace(parameter, body)


def name_of(fn: Any) -> str:
    return getattr(fn, "__name__", type(fn).__name__).strip("<>")
