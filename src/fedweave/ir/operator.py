"""What an entry in the table of intrinsics consists of, and what its three parts draw on."""

import abc
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Protocol

import jax

from fedweave.errors import FedweaveTypeError
from fedweave.ir.expressions import Call, Expression, Intrinsic, Kernel, Lambda, Tuple, Variable
from fedweave.kernels.jax.function import JaxFunction
from fedweave.types import (
    CLIENTS,
    Array,
    FederatedType,
    FunctionType,
    Placement,
    SequenceType,
    StructType,
    Type,
    require_assignable,
)
from fedweave.types.assignability import suggested_fix


@dataclass(frozen=True)
class PerClient:
    """A value for each client. Any other value stands for itself, wherever it is placed."""

    members: list[Any]


class World(Protocol):
    """What the meaning of one call may ask of the reference backend."""

    @property
    def intrinsic(self) -> Intrinsic: ...

    def apply(self, function: Any, argument: Any, client: int | None = None) -> Any: ...

    def lowered(self, argument: Any) -> Any:
        """What the operator's lowering gives."""

    def members(self, value: Any) -> list[Any]:
        """What each client holds of a value at the clients."""

    def draw(self, placement: Placement, shape: tuple[int, ...]) -> Array | PerClient: ...

    def fail(self, message: str) -> NoReturn: ...


@dataclass(frozen=True)
class Operator(abc.ABC):
    """An intrinsic's typing rule, meaning and lowering."""

    name: str
    secure: ClassVar[bool] = False  # whether it is a sum whose terms the server must not see
    mechanism: ClassVar[type | None] = None  # of a private operator, the class of its one option

    @abc.abstractmethod
    def rule(self, argument: Any, *options: Any) -> Type:
        """The type of the result, given that of the argument. Raises if it is ill-typed."""

    @abc.abstractmethod
    def meaning(self, world: World, argument: Any) -> Any:
        """The result, in plain Python and NumPy."""

    def lower(self, argument: Expression, *options: Any) -> Expression | None:
        """The same call in terms of other operators, or None for a primitive."""
        return None

    def at(self, parameter: Type | None, *options: Any) -> Intrinsic:
        type_ = FunctionType(parameter, self.rule(parameter, *options))
        return Intrinsic(self.name, type_, options)

    def __call__(self, *arguments: Expression, options: Sequence[Any] = ()) -> Call:
        argument = Tuple(arguments) if len(arguments) > 1 else next(iter(arguments), None)
        return Call(self.at(argument and argument.type, *options), argument)

    def refuse(self, role: str, expected: str, found: Any, advice: str = "") -> NoReturn:
        message = f"{self.name}: {role}: expected {expected}, found {found}. {advice}"
        raise FedweaveTypeError(message.rstrip())

    def arguments(self, argument: Type | None, count: int) -> tuple[Type, ...]:
        if not isinstance(argument, StructType) or len(argument) != count:
            self.refuse("arguments", str(count), argument)
        return argument.children

    def member(self, role: str, found: Type | None, placement: Placement = CLIENTS) -> Type:
        """The type of what is placed. At the server it must be all-equal."""
        if found is None or not isinstance(found, FederatedType):
            advice = f"Place it with federated_value(value, fw.{placement})."
            self.refuse(role, f"a value at {placement}", found, advice)
        expected = FederatedType(found.member, placement)
        if not expected.is_assignable_from(found):
            self.refuse(role, str(expected), found, suggested_fix(expected, found))
        return found.member

    def element(self, found: Type | None) -> Type:
        if not isinstance(found, SequenceType):
            self.refuse("sequence", "a sequence, such as int32*", found)
        return found.element

    def result_of(self, role: str, function: Type, argument: Type | None) -> Type:
        """What a local `function` gives for `argument`."""
        if not isinstance(function, FunctionType) or function.result.kinds & _NOT_LOCAL:
            self.refuse(role, "a function with an unplaced result", function)
        if function.parameter is None or argument is None:
            if function.parameter is not argument:
                self.refuse(role, f"a function of {argument or 'no argument'}", function)
        else:
            require_assignable(function.parameter, argument, f"{self.name}: {role}'s argument")
        return function.result

    def carry_of(self, role: str, function: Type, zero: Type, element: Type) -> Type:
        """The type that `function`, a step of a fold, carries from `zero` onward."""
        result = self.result_of(role, function, StructType([zero, element]))
        carry: Type = function.parameter[0]  # type: ignore[attr-defined]
        require_assignable(carry, result, f"{self.name}: {role}'s result")
        return result if result.is_assignable_from(zero) else carry


@functools.lru_cache(maxsize=256)
def lowering(operator: Operator, type_: FunctionType, options: tuple[Any, ...]) -> Lambda | None:
    parameter = type_.parameter and Variable(type_.parameter)
    body = parameter and operator.lower(parameter, *options)
    return body and Lambda(parameter, body)


_NOT_LOCAL = {FederatedType, FunctionType}


def kernel(
    name: str, function: Callable[..., Any], parameter: Type | None, checks: Sequence[str] = ()
) -> Kernel:
    """A kernel for a lowering, which may use 64-bit types whatever its parameter is."""

    def wide(*argument: Any) -> Any:
        with jax.enable_x64(True):
            return function(*argument)

    return Kernel(JaxFunction(wide, parameter, name, checks))


def function_of(parameter: Type, body: Callable[[Expression], Expression]) -> Lambda:
    variable = Variable(parameter)
    return Lambda(variable, body(variable))
