"""Runs a computation on Python data, on the current backend.

Backends take first-order programs, so a function that crosses the border of a call, as an argument
or as a result, is first built into one.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from fedweave.backends.arguments import Arguments, to_result
from fedweave.backends.base import Invocation
from fedweave.backends.columns import CohortColumn
from fedweave.backends.context import current
from fedweave.errors import FedweaveError, FedweaveTypeError, user_line
from fedweave.ir.expressions import Call, Expression, Lambda, select, signature
from fedweave.language.coercion import lift
from fedweave.language.tracer import Symbolic, bind, trace
from fedweave.language.value import Value, call
from fedweave.types import (
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    Type,
    containers,
    values,
)


def run(program: Expression, argument: Any, wrap: Callable[[Expression], Any]) -> Any:
    """`wrap` makes a computation of each function in the result."""
    type_ = signature(program)
    if FunctionType in type_.result.kinds:
        return _result(_applied(program, argument), (), type_.result, wrap)
    if type_.parameter is None or FunctionType not in type_.parameter.kinds:
        return _run(program, argument)
    parts = values.flatten(argument, type_.parameter, "argument", _part)
    functions = tuple(part for part, own in parts if isinstance(own, FunctionType))
    data = [(part, own) for part, own in parts if not isinstance(own, FunctionType)]
    # What a plain function reads may change between calls, so it is traced anew for each.
    settled = all(isinstance(fn, Symbolic) for fn in functions)
    specialise = _specialised if settled else _specialised.__wrapped__
    specialised = specialise(program, functions, StructType(own for _, own in data))
    return _run(specialised, [part for part, _ in data])


def _run(program: Expression, argument: Any) -> Any:
    context, type_ = current(), signature(program)
    given = Arguments(argument, type_.parameter)
    count = context.num_clients if given.num_clients is None else given.num_clients
    invocation = Invocation(context.next_entropy(), count, given.client_ids)
    try:
        with jax.core.eval_context():  # the caller may be under jax.jit, with data for arguments
            leaves = (_own_backend(given) or context.backend).run(program, given.leaves, invocation)
    except FedweaveError as error:
        error.location = error.location or user_line()  # a worker's thread has no user's line
        raise
    return to_result(type_.result, leaves, lambda: invocation.num_clients)


def _own_backend(given: Arguments) -> Any:
    cohorts = (leaf.cohort for leaf in given.leaves if isinstance(leaf, CohortColumn))
    return next((cohort.backend for cohort in cohorts if cohort.backend), None)


def _part(value: Any, type_: Type, path: str) -> tuple[Any, Type]:
    if isinstance(type_, FunctionType) and not callable(value):
        raise FedweaveTypeError(f"{path}: expected {type_}, found {values.describe(value)}.")
    return value, type_


@functools.lru_cache(maxsize=32)
def _specialised(program: Expression, functions: tuple[Any, ...], data: StructType) -> Lambda:
    """`program` with its functions filled in, as a function of the rest of its argument."""

    def body(rest: Expression) -> Expression:
        sources = iter(Value(rest)), iter(functions)
        parameter = program.type.children[0]
        whole = values.build(parameter, lambda own: next(sources[isinstance(own, FunctionType)]))
        return lift(call(program, whole, "argument"))

    return trace(data, body)


def _applied(program: Expression, argument: Any) -> Lambda:
    """`program` with its argument built in as constants, for the functions that it returns."""
    parameter = signature(program).parameter
    for leaf in parameter.leaves if parameter else ():
        if isinstance(leaf, FederatedType | SequenceType):
            raise FedweaveTypeError(
                f"A call that returns a function takes only tensors and functions, found {leaf}. "
                "Call both from a federated_computation."
            )
    return trace(None, lambda: lift(call(program, argument, "argument")))


def _result(applied: Lambda, path: tuple[int, ...], type_: Type, wrap: Any) -> Any:
    def found() -> Expression:
        whole: Expression = bind(Call(applied))
        return functools.reduce(select, path, whole)

    if isinstance(type_, FunctionType):
        return wrap(trace(type_.parameter, lambda *x: bind(Call(found(), *x))))
    if isinstance(type_, StructType) and FunctionType in type_.kinds:
        children = [_result(applied, (*path, i), child, wrap) for i, child in enumerate(type_)]
        return containers.pack(type_.container, type_.names, children)
    return _run(trace(None, found), None)
