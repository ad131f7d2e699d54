"""From the user's computation to an expression that passes can take, and back."""

from collections.abc import Callable
from typing import Any

from fedweave.ir.expressions import Expression
from fedweave.language.coercion import lift
from fedweave.language.computation import Computation
from fedweave.language.parameters import Packing
from fedweave.language.tracer import trace
from fedweave.language.value import Value
from fedweave.passes.normalise import normalise
from fedweave.types import Type


def named(name: str, program: Expression, packing: Packing | None = None) -> Computation:
    computation = Computation(program, packing)
    computation.__name__ = name
    return computation


def traced(name: str, parameter: Type | None, body: Callable[..., Any]) -> Computation:
    """The computation that `body` describes, on one `Value` or none, in call-dominant form."""
    return named(name, normalise(trace(parameter, lambda *x: lift(body(*map(Value, x))))))
