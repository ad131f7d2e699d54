"""Records the calls that a Python function makes on symbolic values."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeGuard

from fedweave.errors import FedweaveTypeError, user_line
from fedweave.ir.expressions import Call, Expression, Lambda, Variable, block
from fedweave.kernels.base import inside_kernel
from fedweave.types import Type

CLOSED_OVER = (
    "A local computation cannot use a Value from the federated computation around it. "
    "Pass it in as an argument."
)


class Symbolic:
    """Anything that stands for an expression: a `Value` or a computation."""

    _expression: Expression
    _is_polymorphic = False  # If it is, it has no expression until its types are chosen.

    @property
    def type_signature(self) -> Type:
        """The type of what it stands for."""
        return self._expression.type

    def __str__(self) -> str:
        return str(self._expression)


def has_type(value: object) -> TypeGuard[Symbolic]:
    """Whether `value` is a `Value`, or a computation that is not polymorphic."""
    return isinstance(value, Symbolic) and not value._is_polymorphic


@dataclass
class _Frame:
    outer: "_Frame | None"
    variables: set[Variable]
    bindings: list[tuple[Variable, Expression]] = field(default_factory=list)

    def sees(self, variable: Variable) -> bool:
        return variable in self.variables or (self.outer is not None and self.outer.sees(variable))


_frame: ContextVar[_Frame | None] = ContextVar("frame", default=None)


def is_tracing() -> bool:
    return _frame.get() is not None


def trace(parameter: Type | None, body: Callable[..., Expression]) -> Lambda:
    """The function that `body` describes, given a variable of type `parameter`, or nothing."""
    variables = [] if parameter is None else [Variable(parameter)]
    frame = _Frame(_frame.get(), set(variables))
    tracing, local = _frame.set(frame), inside_kernel.set(False)
    try:
        result = body(*variables)
        require_in_scope(result)
    finally:
        _frame.reset(tracing)
        inside_kernel.reset(local)
    return Lambda(next(iter(variables), None), block(frame.bindings, result))


def bind(call: Call) -> Variable:
    """A new variable for the result of `call`, which is recorded with the user's line."""
    if inside_kernel.get() and call.free:
        raise FedweaveTypeError(CLOSED_OVER)
    require_in_scope(call)
    frame = require_tracing()
    variable = Variable(call.type)
    frame.variables.add(variable)
    frame.bindings.append((variable, Call(call.function, call.argument, user_line())))
    return variable


def require_tracing() -> _Frame:
    if inside_kernel.get():
        raise FedweaveTypeError(
            "Federated operators cannot run inside a local computation. Call them from a "
            "federated_computation, and pass their results in."
        )
    if (frame := _frame.get()) is None:
        raise FedweaveTypeError(
            "Federated operators work only while a computation is traced. "
            "Decorate the function that calls them with @fw.federated_computation."
        )
    return frame


def require_in_scope(expression: Expression) -> None:
    frame = _frame.get()
    if not all(frame and frame.sees(variable) for variable in expression.free):
        raise FedweaveTypeError(
            "A Value is used outside the federated computation that made it. "
            "Return it from that computation, or pass it in as an argument."
        )
