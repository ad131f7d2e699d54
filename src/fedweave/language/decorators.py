"""The decorators that make computations of Python functions."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from fedweave import extras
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
from fedweave.types.inference import Spec

Function = Callable[..., Any]
Decorator = Callable[[Function], Computation]
_Build = Callable[[Function, Packing], Expression]


# A dtype such as `np.float32` is callable too, so each decorator's first overload takes the types.
# Were those `Any`, both would match a function, and mypy would infer `Any` for one not fully typed.
@overload
def federated_computation(spec: Spec = ..., /, *types: Any) -> Decorator: ...  # type: ignore[overload-overlap]
@overload
def federated_computation(fn: Function, /, *types: Any) -> Computation: ...
def federated_computation(*args: Any) -> Computation | Decorator:
    """Traces a function that says what the server and the clients compute and exchange.

    The function runs once, on `Value`s, which have types and no data. The federated operators
    and computations that it calls are recorded as a typed program, which each later call runs on
    the current backend. The result keeps the function's name and docstring.

    Use it as `@federated_computation(*types)`, or call `federated_computation(fn, *types)`. With
    no types, a function that has parameters is polymorphic: it is traced once for each type of
    argument that it meets.

    Args:
        *args: The function, unless this is used as a decorator, and then a type for each of its
            parameters, in any form that `to_type` takes. One struct may stand for them all.

    Returns:
        The `Computation` or, given only types, a decorator that makes it.

    Raises:
        FedweaveError: The types do not fit the parameters, the program is ill-typed, or the
            function returns nothing.

    Examples:
        >>> @fw.federated_computation("{float32}@CLIENTS")
        ... def average(readings):
        ...     return fw.federated_mean(readings)
        >>> print(average.type_signature)
        ({float32}@CLIENTS -> float32@SERVER)
        >>> print(average([68.0, 70.0, 72.0]))
        70.0
    """
    return _decorate(args, _federated)


@overload
def jax_computation(spec: Spec = ..., /, *types: Any) -> Decorator: ...  # type: ignore[overload-overlap]
@overload
def jax_computation(fn: Function, /, *types: Any) -> Computation: ...
def jax_computation(*args: Any) -> Computation | Decorator:
    """Makes a local computation of a pure JAX function.

    A local computation runs in one place, and `federated_map` applies it at the server or at each
    client. It can also be called on arrays, and under `jax.jit` or `jax.grad`. It is traced when
    it is built, so later changes to the variables that it reads have no effect.

    Args:
        *args: The function and its parameters' types, as for `federated_computation`. A `?` in a
            shape is a size that may differ from call to call.

    Returns:
        The `Computation` or, given only types, a decorator that makes it.

    Raises:
        FedweaveError: The types do not fit the parameters, or the function uses a `Value` or a
            federated operator.

    Examples:
        >>> @fw.jax_computation("float32[?]", "float32")
        ... def count_over(readings, limit):
        ...     return jnp.sum(readings > limit)
        >>> print(count_over([68.0, 71.5, 70.2], limit=70.0))
        2
    """
    return _decorate(args, _jax, inlines=True)


@overload
def python_computation(
    spec: Spec = ..., /, *types: Any, result: Any, name: str | None = None
) -> Decorator: ...
@overload
def python_computation(
    fn: Function, /, *types: Any, result: Any, name: str | None = None
) -> Computation: ...
def python_computation(
    *args: Any, result: Any = None, name: str | None = None
) -> Computation | Decorator:
    """Makes a local computation of plain Python, for text and whatever else JAX cannot trace.

    The function receives read-only NumPy values, `str` for text, and a list for each sequence.
    It should be pure: equal calls may be merged, and unused ones dropped. A saved program holds
    only its name and type, so `fw.load` must be given the function again.

    Args:
        *args: The function and its parameters' types, as for `federated_computation`.
        result: The type of the result. It is required, since the function is not traced, and is
            checked at each call.
        name: The name by which a saved program knows it. By default, the function's own.

    Returns:
        The `Computation` or, given only types, a decorator that makes it.

    Raises:
        FedweaveError: `result` is missing, the types do not fit the parameters, or the function
            closes over a `Value`.

    Examples:
        >>> @fw.python_computation("str", result="int32")
        ... def count_words(line):
        ...     return len(line.split())
        >>> print(count_words("to be or not"))
        4
    """
    if result is None:
        raise FedweaveTypeError(
            "A python_computation is not traced, so nothing shows the type of its result. "
            "Declare it, as in result='float32'."
        )
    if name is not None and not (isinstance(name, str) and name):
        raise FedweaveTypeError(f"name must be a non-empty string, got {name!r}.")
    return _decorate(args, functools.partial(_host, to_type(result), name))


@overload
def tf_computation(spec: Spec = ..., /, *types: Any) -> Decorator: ...  # type: ignore[overload-overlap]
@overload
def tf_computation(fn: Function, /, *types: Any) -> Computation: ...
def tf_computation(*args: Any) -> Computation | Decorator:
    """Makes a local computation of a TensorFlow function. It needs the `tensorflow` extra.

    A sequence reaches the function as a `tf.data.Dataset`. It may make variables, which last for
    one call. It is compiled with XLA where that is possible, and otherwise TensorFlow runs it.

    Args:
        *args: The function and its parameters' types, as for `federated_computation`. TensorFlow's
            dtypes and specs, such as `tf.TensorSpec`, count as types.

    Returns:
        The `Computation` or, given only types, a decorator that makes it.
    """
    extras.require("tensorflow", "tf_computation")
    return _decorate(args, _tensorflow)


def specialised(fn: Function, parameter: Type | None) -> Computation:
    """A polymorphic computation or a plain function, traced for `parameter`."""
    types = [] if parameter is None else [parameter]
    if isinstance(fn, Computation):
        return fn.for_types(*types)
    looping = parameter is not None and SequenceType in parameter.kinds
    return _computation(fn, _federated if looping else _jax, packing_for(fn, types))


def _decorate(args: Sequence[Any], build: _Build, inlines: bool = False) -> Computation | Decorator:
    """The computation for `(fn, *types)`, or the decorator for `(*types)`."""
    has_function = bool(args) and callable(args[0]) and not isinstance(args[0], type)
    types = [to_type(spec) for spec in (args[1:] if has_function else args)]

    def define(fn: Function) -> Computation:
        if not types and signature_of(fn).parameters:
            return Polymorphic(fn, functools.partial(_computation, fn, build), inlines)
        return _computation(fn, build, packing_for(fn, types))

    return define(args[0]) if has_function else define


def _computation(fn: Function, build: _Build, packing: Packing) -> Computation:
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


def _tensorflow(fn: Function, packing: Packing) -> Expression:
    # Imported here, since they import TensorFlow.
    from fedweave.kernels.tensorflow.function import kernel_for
    from fedweave.kernels.tensorflow.graph import TensorFlowGraph, with_loops

    looping = packing.parameter is not None and SequenceType in packing.parameter.kinds
    function = on_data(with_loops(fn) if looping else fn, packing)
    return Kernel(kernel_for(TensorFlowGraph(function, packing.parameter, name_of(fn), fn)))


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
