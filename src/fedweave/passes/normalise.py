"""Call-dominant form: one flat block of calls to kernels and intrinsics.

The program is evaluated symbolically, so every lambda that is called is inlined, and every
selection from a struct is resolved. What is left are the functions handed to intrinsics, each in
the same form. Equal calls merge, before they are inlined, so the time is linear in the result.

Draws of entropy are never merged, and stay even if unused: a draw is known by its position.
"""

from collections.abc import Callable, Hashable
from typing import Any

from fedweave.errors import Location
from fedweave.ir.evaluator import Closure, Evaluator, Steps
from fedweave.ir.expressions import (
    Binding,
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
    block,
    signature,
)
from fedweave.ir.placements import ENTROPY
from fedweave.passes.routines import needed
from fedweave.types import FederatedType, FunctionType, StructType, Type

_COMPARED_ITEMS = 64

Sources = Callable[[Kernel | Intrinsic], Lambda | None]


def normalise(program: Expression, sources: Sources = lambda callee: None) -> Lambda:
    """A kernel or an intrinsic for which `sources` gives a closed function is replaced by that."""
    normaliser = _Normaliser(sources)
    return normaliser.function(normaliser.evaluate(program), signature(program), None)


def contents(function: Lambda) -> tuple[list[Binding], Expression]:
    """The calls and the result of a function in call-dominant form."""
    body: Any = function.body if isinstance(function.body, Block) else Block((), function.body)
    return [Binding(*pair) for pair in body.bindings], body.result


class _Normaliser(Evaluator):
    """Its values are variables, literals, selections and closures, each built only once."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.atoms: dict[Hashable, Any] = {}
        self.bindings: list[Binding] = []
        self.known: dict[Hashable, Any] = {}
        self.impure_calls = 0

    def callee(self, callee: Kernel | Intrinsic) -> Any:
        if callee not in self.atoms:
            source = self.sources(callee)
            self.atoms[callee] = self.close(source, ()) if source else callee
        return self.atoms[callee]

    def literal(self, literal: Literal) -> Expression:
        value = literal.value
        small = value.size <= _COMPARED_ITEMS and value.dtype != object
        return self.atoms.setdefault((literal.type, value.tobytes()) if small else literal, literal)

    def select(self, source: Any, index: int) -> Any:
        if isinstance(source, tuple):
            return source[index]
        return self.atoms.setdefault((source, index), Selection(source, index))

    def close(self, function: Lambda, captured: tuple[Any, ...]) -> Closure:
        return self.atoms.setdefault((function, captured), Closure(function, captured))

    def enter(self, closure: Closure, argument: Any, location: Location | None) -> Steps:
        if (closure, argument) in self.known:
            return self.known[closure, argument]
        before = self.impure_calls
        result = yield super().enter(closure, argument, location)
        if self.impure_calls == before:
            self.known[closure, argument] = result
        return result

    def call(self, function: Expression, argument: Any, location: Location | None) -> Variable:
        key = _identity(function), argument
        if key in self.known:
            return self.known[key]
        parameter = signature(function).parameter
        call = Call(function, parameter and self.written(argument, parameter, location), location)
        variable = Variable(call.type)
        self.bindings.append(Binding(variable, call))
        if _is_impure(function):
            self.impure_calls += 1
        else:
            self.known[key] = variable
        return variable

    def written(self, value: Any, type_: Type, location: Location | None) -> Expression:
        if isinstance(value, tuple):
            assert isinstance(type_, StructType)
            pairs = zip(value, type_, strict=True)
            return Tuple(tuple(self.written(part, t, location) for part, t in pairs), type_)
        if isinstance(value, Closure):
            if value not in self.known:
                self.known[value] = self.function(value, signature(value.function), location)
            return self.known[value]
        return value

    def function(self, value: Any, type_: FunctionType, location: Location | None) -> Lambda:
        outer = self.bindings, self.known, self.impure_calls
        self.bindings, self.known = [], {}
        parameter = type_.parameter and Variable(type_.parameter)
        result = self.written(self.apply(value, parameter, location), type_.result, location)
        placed = FederatedType in type_.kinds
        draws = [var for var, call in self.bindings if placed and _is_impure(call.function)]
        live = needed(self.bindings, [*result.free, *draws])
        self.bindings, self.known, self.impure_calls = outer
        return Lambda(parameter, block(live, result), type_.result)


def _identity(function: Expression) -> Hashable:
    if isinstance(function, Intrinsic):
        return function.name, function.declared, function.options
    return function.function if isinstance(function, Kernel) else function


def _is_impure(function: Expression) -> bool:
    """Whether it draws entropy, or may: nothing is known of a function that is a parameter."""
    if isinstance(function, Intrinsic):
        return function.name == ENTROPY.name
    return not isinstance(function, Kernel) and FederatedType in function.type.kinds
