"""`Value`: what a federated computation's function sees while it is traced."""

import functools
import operator
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from fedweave.errors import FedweaveTypeError, ill_typed
from fedweave.ir import totals
from fedweave.ir.expressions import Call, Expression, Kernel, Lambda, Tuple, select
from fedweave.ir.operator import function_of, kernel
from fedweave.kernels.base import inside_kernel
from fedweave.language.coercion import convert, fit, lift, mapped, zipped
from fedweave.language.parameters import Packing
from fedweave.language.tracer import CLOSED_OVER, Symbolic, bind
from fedweave.types import (
    COMPOSITES,
    FederatedType,
    FunctionType,
    StructType,
    TensorType,
    Type,
    struct_of,
    to_type,
    values,
)


class Value(Symbolic):
    """A stand-in for data while a federated computation is traced. It has a type and no contents.

    The fields of a struct, placed or not, are selected by attribute, name, position or slice, and
    `len` and unpacking work on it too. `+` adds numbers, and structs of them. All other
    arithmetic, and any `if` on the data, belongs in a `jax_computation`.

    Attributes:
        type_signature: The type of the data that it stands for.

    Examples:
        >>> @fw.federated_computation("{<x=float32,y=int32>}@CLIENTS")
        ... def total_y(points):
        ...     print(points.y.type_signature)
        ...     return fw.federated_sum(points.y)
        {int32}@CLIENTS
    """

    def __init__(self, expression: Expression) -> None:
        self._expression = expression

    def __getattr__(self, name: str) -> "Value":
        if name == "__jax_array__":  # JAX looks for this on whatever it is given
            self._compute()
        if name.startswith("__") or name == "_expression":
            raise AttributeError(name)
        if name not in dir(self):
            advice = CLOSED_OVER if inside_kernel.get() else "" if dir(self) else _LOCAL
            raise ill_typed(AttributeError)(
                f"A Value of type {self.type_signature} has no field {name!r}. {advice}".rstrip()
            )
        return self[name]

    def __getitem__(self, key: int | str | slice) -> "Value":
        struct = self._struct("indexed")
        chosen: Any
        if isinstance(key, slice):
            if any(isinstance(end, str | float) for end in (key.start, key.stop, key.step)):
                raise FedweaveTypeError(f"A slice goes by position, found {key}.")
            chosen = tuple(range(len(struct))[key])
        else:
            chosen = struct.index(key)
        if isinstance(self.type_signature, FederatedType):
            return Value(mapped(_chooser(id(struct), struct, chosen), self._expression))
        return Value(_choose(self._expression, chosen))

    def __len__(self) -> int:
        return len(self._struct("measured with len()"))

    def __iter__(self) -> Iterator["Value"]:
        return map(self.__getitem__, range(len(self._struct("iterated over"))))

    def __contains__(self, name: object) -> bool:
        return name in dir(self)

    def __dir__(self) -> list[str]:
        type_ = _member(self.type_signature)
        return [n for n in type_.names if n is not None] if isinstance(type_, StructType) else []

    def __call__(self, *args: Any, **kwargs: Any) -> "Value":
        if not isinstance(type_ := self.type_signature, FunctionType):
            raise FedweaveTypeError(f"A Value of type {type_} is not a function.")
        argument = Packing(type_.parameter).pack("The function", args, kwargs)
        return call(self._expression, argument, "argument")

    def __add__(self, other: Any) -> "Value":
        if inside_kernel.get():
            raise FedweaveTypeError(CLOSED_OVER)
        return Value(_add(self._expression, other))

    __radd__ = __add__

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> "Value":
        if (ufunc, method) != (np.add, "__call__") or options:
            self._compute()
        return self + operands[operands[0] is self]

    def __bool__(self) -> NoReturn:
        self._refuse(
            "Tracing has no data, so a Value is neither true nor false. "
            "Choose inside a jax_computation, with jnp.where or lax.cond."
        )

    def __eq__(self, other: object) -> bool:
        if self is not other and isinstance(other, Value | int | float | str | np.generic):
            self._compute()
        return self is other

    __hash__ = object.__hash__

    def _compute(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse(f"Tracing has no data, and a Value's only arithmetic is `+`. {_LOCAL}")

    __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __neg__ = _compute
    __pow__ = __rpow__ = __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = _compute
    __floordiv__ = __rfloordiv__ = __mod__ = __abs__ = __and__ = __or__ = __invert__ = _compute
    __float__ = __int__ = __index__ = __array__ = _compute

    def __repr__(self) -> str:
        return f"<Value of type {self.type_signature}>"

    def _refuse(self, message: str) -> NoReturn:
        raise FedweaveTypeError(CLOSED_OVER if inside_kernel.get() else message)

    def _struct(self, use: str) -> StructType:
        if not isinstance(type_ := _member(self.type_signature), StructType):
            self._refuse(f"Only a struct can be {use}, and this is {self.type_signature}. {_LOCAL}")
        return type_


_LOCAL = "Compute on data in a jax_computation, applied with federated_map if the value is placed."


def to_value(value: Any, type_spec: Any = None) -> Value:
    """Makes a `Value` of a constant, a computation or a container.

    The operators do this to their arguments. Call it to choose a constant's type, or to select
    from a container of `Value`s as one struct.

    Args:
        value: A number, text, an array, a `Value`, a computation, or a container of these.
        type_spec: The type to convert it to. By default, what `infer_type` gives.

    Returns:
        The `Value`.

    Examples:
        >>> fw.to_value(1, "float64")
        <Value of type float64>
    """
    return Value(lift(value) if type_spec is None else fit(value, to_type(type_spec), "value"))


def call(function: Expression, argument: Any, path: str) -> Value:
    assert isinstance(function.type, FunctionType)
    parameter = function.type.parameter
    return Value(bind(Call(function, parameter and fit(argument, parameter, path))))


def _member(type_: Type) -> Type:
    return type_.member if isinstance(type_, FederatedType) else type_


def _choose(source: Expression, chosen: int | tuple[int, ...]) -> Expression:
    if isinstance(chosen, int):
        return select(source, chosen)
    whole = source.type
    assert isinstance(whole, StructType)
    container = whole.container if whole.container in (tuple, list) else None
    layout = struct_of(container, [whole.names[i] for i in chosen], [whole[i] for i in chosen])
    return Tuple(tuple(select(source, index) for index in chosen), layout)


# These two are cached so that equal selections and sums are equal calls, which merge.
@functools.lru_cache(maxsize=1024)
def _chooser(identity: int, struct: StructType, chosen: int | tuple[int, ...]) -> Lambda:
    """Keyed by `identity` too, since checking a twin of a wide struct takes its whole width."""
    return function_of(struct, lambda source: _choose(source, chosen))


@functools.lru_cache(maxsize=1024)
def _adder(left: Type, right: Type) -> Kernel:
    def add(pair: Any) -> Any:
        leaves = map(operator.add, totals.flat(pair[0], left), totals.flat(pair[1], right))
        return values.unflatten(left, leaves)

    if (left.kinds | right.kinds) & COMPOSITES:
        raise FedweaveTypeError("`+` cannot add a Ragged or a Sparse. Make it dense first.")
    for leaf in left.leaves:
        if not isinstance(leaf, TensorType) or leaf.dtype.kind in "bU":
            raise FedweaveTypeError(f"`+` adds numbers, and structs of them, found {left}.")
    return kernel("add", add, StructType([left, right]))


def _add(left: Expression, other: Any) -> Expression:
    left, path = zipped(left), "the operand of +"
    type_, placed = _member(left.type), isinstance(left.type, FederatedType)
    if not placed and isinstance(other, Value) and isinstance(other.type_signature, FederatedType):
        return _add(other._expression, Value(left))
    if isinstance(type_, TensorType) and np.isscalar(other):
        right = fit(other, TensorType(type_.dtype), path)
    elif placed and FederatedType in lift(other, path).type.kinds:
        right = convert(zipped(lift(other)), FederatedType(type_, left.type.placement), path)  # type: ignore[attr-defined]
        same = not any(leaf.per_client for leaf in (*left.type.leaves, *right.type.leaves))  # type: ignore[attr-defined]
        return mapped(_adder(type_, _member(right.type)), zipped(Tuple((left, right)), same))
    else:
        right = fit(other, type_, path)
    add = _adder(type_, right.type)
    if placed:
        return mapped(function_of(type_, lambda x: Call(add, Tuple((x, right)))), left)
    return bind(Call(add, Tuple((left, right))))
