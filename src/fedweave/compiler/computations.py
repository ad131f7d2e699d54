"""From the user's computation to an expression that passes can take, and back."""

from collections.abc import Callable
from typing import Any

from fedweave.errors import FedweaveTypeError
from fedweave.ir.expressions import Expression
from fedweave.language.coercion import lift
from fedweave.language.computation import Computation
from fedweave.language.parameters import Packing
from fedweave.language.process import require_computation
from fedweave.language.tracer import require_in_scope, trace
from fedweave.language.value import Value
from fedweave.passes.normalise import normalise
from fedweave.types import FunctionType, Type


def expression_of(computation: Any, first_order: bool = True) -> Expression:
    program = require_computation("The argument", computation)._expression
    require_in_scope(program)
    if first_order and any(FunctionType in side.kinds for side in program.type.children):
        raise FedweaveTypeError(
            f"{computation.__name__} takes or returns a function: {program.type}. "
            "Call it from a computation that takes and returns only data, and use that one."
        )
    return program


def named(name: str, program: Expression, packing: Packing | None = None) -> Computation:
    computation = Computation(program, packing)
    computation.__name__ = name
    return computation


def traced(name: str, parameter: Type | None, body: Callable[..., Any]) -> Computation:
    """The computation that `body` describes, on one `Value` or none, in call-dominant form."""
    return named(name, normalise(trace(parameter, lambda *x: lift(body(*map(Value, x))))))
