"""The decorators that make computations of Python functions."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from fedweave.errors import FedweaveTypeError, Location
from fedweave.ir.expressions import Expression, Kernel
from fedweave.kernels.host import HostFunction
from fedweave.kernels.jax.function import JaxFunction
from fedweave.language.coercion import lift, name_of
from fedweave.language.computation import Computation, Polymorphic
from fedweave.language.parameters import Packing, packing_for, signature_of
from fedweave.language.tracer import CLOSED_OVER, trace
from fedweave.language.value import Value
from fedweave.types import (
    AbstractType,
    FunctionType,
    PlacementType,
    SequenceType,
    Type,
    to_type,
    values,
)

Function = Callable[..., Any]


def federated_computation(*args: Any) -> Any:
    """Traces a function of `Value`s, which calls the federated operators and other computations.

    Use it as `@federated_computation(*types)` or as `federated_computation(fn, *types)`. With no
    types, a function that has parameters is polymorphic.
    """
    return decorate(args, _federated)


def jax_computation(*args: Any) -> Any:
    """Makes a local computation of a pure JAX function. Use it like `federated_computation`."""
    return decorate(args, _jax, inlines=True)


def python_computation(*args: Any, result: Any = None, name: str | None = None) -> Any:
    """Makes a local computation of plain Python, on NumPy values, text and lists of elements.

    The function is not traced, so the type of its `result` is declared, and checked at each call.
    A saved program knows it by `name`, by default the function's own.
    """
    if result is None:
        raise FedweaveTypeError(
            "A python_computation is not traced, so nothing shows the type of its result. "
            "Declare it, as in result='float32'."
        )
    if name is not None and not (isinstance(name, str) and name):
        raise FedweaveTypeError(f"A python_computation's name is text, found {name!r}.")
    return decorate(args, functools.partial(_host, to_type(result), name))


def specialised(fn: Function, parameter: Type | None) -> Computation:
    """A polymorphic computation or a plain function, traced for `parameter`."""
    types = [] if parameter is None else [parameter]
    if isinstance(fn, Polymorphic):
        return fn.for_types(*types)
    looping = parameter is not None and SequenceType in parameter.kinds
    return _computation(fn, _federated if looping else _jax, packing_for(fn, types))


def decorate(
    args: Sequence[Any], build: Callable[[Function, Packing], Expression], inlines: bool = False
) -> Any:
    if not args or isinstance(args[0], type) or not callable(args[0]):
        types = [to_type(spec) for spec in args]
        return lambda fn: _define(fn, types, build, inlines)
    return _define(args[0], [to_type(spec) for spec in args[1:]], build, inlines)


def _define(fn: Function, types: list[Type], build: Any, inlines: bool) -> Any:
    if not types and signature_of(fn).parameters:
        return Polymorphic(fn, functools.partial(_computation, fn, build), inlines)
    return _computation(fn, build, packing_for(fn, types))


def _computation(fn: Function, build: Any, packing: Packing) -> Computation:
    if packing.parameter and packing.parameter.kinds & {AbstractType, PlacementType}:
        raise FedweaveTypeError(
            f"{name_of(fn)} cannot take {packing.parameter}, since no value has that type. "
            "For a polymorphic computation, leave the types out."
        )
    computation = Computation(build(fn, packing), packing)
    functools.update_wrapper(computation, fn, updated=())
    computation.__name__ = name_of(fn)
    return computation


def _federated(fn: Function, packing: Packing) -> Expression:
    def body(*parameter: Expression) -> Expression:
        result = packing.invoke(fn, iter, *map(Value, parameter))
        if result is None:
            raise FedweaveTypeError(
                f"{name_of(fn)} returns nothing. Return its result, or () if it has none.",
                Location.of(fn),
            )
        return lift(result, f"the result of {name_of(fn)}")

    return trace(packing.parameter, body)


def on_data(fn: Function, packing: Packing) -> Function:
    """`fn` as a function of one argument, in its containers, or of none."""

    def fields(argument: Any) -> Sequence[Any]:
        return values.fields(argument, packing.parameter, "argument")  # type: ignore[arg-type]

    return functools.partial(packing.invoke, fn, fields)


def _jax(fn: Function, packing: Packing) -> Expression:
    try:
        return Kernel(JaxFunction(on_data(fn, packing), packing.parameter, name_of(fn)))
    except FedweaveTypeError as error:
        # JAX refuses a Value in many ways, and in some the Value has no say.
        if CLOSED_OVER not in error.message and _closes_over_a_value(fn):
            error.add_context(CLOSED_OVER)
        raise


def _host(result: Type, name: str | None, fn: Function, packing: Packing) -> Expression:
    if _closes_over_a_value(fn):  # asked now, since nothing runs it until there is data
        raise FedweaveTypeError(CLOSED_OVER)
    type_ = FunctionType(packing.parameter, result)
    return Kernel(HostFunction(on_data(fn, packing), type_, name or name_of(fn), fn))


def _closes_over_a_value(fn: Function) -> bool:
    for cell in getattr(fn, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # an empty cell
            if isinstance(cell.cell_contents, Value):
                return True
    return False
