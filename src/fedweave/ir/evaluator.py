"""The evaluation order that the reference backend and the passes share.

A struct is a tuple and a function is a `Closure`, a Kernel or an Intrinsic. Subclasses say what
any other value is: data, an expression, or a variable of the plan. Since all of them meet calls
in the same order, the n-th draw of entropy is the same draw in each.

The methods that descend are generators, which yield the generator whose value they need. `_drive`
keeps those on a list, so computations may nest deeper than Python's own stack.
"""

import abc
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from fedweave.errors import Location
from fedweave.ir.expressions import (
    Block,
    Call,
    Expression,
    Intrinsic,
    Kernel,
    Lambda,
    Literal,
    Selection,
    Tuple,
    Variable,
)
from fedweave.types import FederatedType, StructType, Type

Steps = Generator["Steps", Any, Any]


@dataclass(frozen=True, eq=False)
class Closure:
    """A lambda, with a value for each of its free variables in turn."""

    function: Lambda
    captured: tuple[Any, ...]


class Evaluator(abc.ABC):
    @abc.abstractmethod
    def literal(self, literal: Literal) -> Any: ...

    @abc.abstractmethod
    def call(self, function: Any, argument: Any, location: Location | None) -> Any:
        """The result of calling anything but a closure."""

    def select(self, source: Any, index: int) -> Any:
        return source[index]

    def callee(self, callee: Kernel | Intrinsic) -> Any:
        return callee

    def close(self, function: Lambda, captured: tuple[Any, ...]) -> Closure:
        return Closure(function, captured)

    def evaluate(self, expression: Expression) -> Any:
        """The value of an expression that has no free variables."""
        return _drive(self._evaluate(expression, {}, None))

    def apply(self, function: Any, argument: Any, location: Location | None) -> Any:
        if isinstance(function, Closure):
            return _drive(self.enter(function, argument, location))
        return self.call(function, argument, location)

    def enter(self, closure: Closure, argument: Any, location: Location | None) -> Steps:
        function = closure.function
        scope = dict(zip(function.free, closure.captured, strict=True))
        if function.parameter:
            scope[function.parameter] = argument
        return self._evaluate(function.body, scope, location)

    def _evaluate(
        self, expression: Expression, scope: dict[Variable, Any], location: Location | None
    ) -> Steps:
        match expression:
            case Variable():
                return scope[expression]
            case Selection(source, index):
                return self.select((yield self._evaluate(source, scope, location)), index)
            case Tuple(elements):
                values = []
                for element in elements:
                    values.append((yield self._evaluate(element, scope, location)))
                return tuple(values)
            case Call(callee, given, own):
                function = yield self._evaluate(callee, scope, location)
                argument = given and (yield self._evaluate(given, scope, location))
                if isinstance(function, Closure):
                    return (yield self.enter(function, argument, own or location))
                return self.call(function, argument, own or location)
            case Block(bindings, result):
                for variable, value in bindings:
                    scope[variable] = yield self._evaluate(value, scope, location)
                return (yield self._evaluate(result, scope, location))
            case Lambda():
                return self.close(expression, tuple(scope[var] for var in expression.free))
            case Literal():
                return self.literal(expression)
        assert isinstance(expression, Kernel | Intrinsic)
        return self.callee(expression)


def _drive(steps: Steps) -> Any:
    stack, value = [steps], None
    while stack:
        try:
            stack.append(stack[-1].send(value))
            value = None
        except StopIteration as finished:
            stack.pop()
            value = finished.value
    return value


def leaves_of(value: Any) -> list[Any]:
    """The leaves of nested tuples. None, the argument of a call that has none, has no leaves."""
    if isinstance(value, tuple):
        return [leaf for element in value for leaf in leaves_of(element)]
    return [] if value is None else [value]


def nest(type_: Type, leaves: Iterable[Any]) -> Any:
    """`leaves` in nested tuples, as the structs of `type_` are, inside placements too."""
    remaining: Iterator[Any] = iter(leaves)
    if isinstance(type_, FederatedType):
        return nest(type_.member, remaining)
    if isinstance(type_, StructType):
        return tuple([nest(child, remaining) for child in type_])
    return next(remaining)
