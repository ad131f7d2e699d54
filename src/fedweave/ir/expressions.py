"""The one intermediate representation.

Every expression knows its type and its free variables from the moment it is built. Expressions
compare by identity, so a variable needs no unique name, and a function may be shared by any
number of calls.
"""

import typing
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from fedweave.errors import Location
from fedweave.kernels.base import LocalFunction
from fedweave.types import Array, FunctionType, StructType, TensorType, Type

T = TypeVar("T")


@dataclass(frozen=True, eq=False, repr=False)
class Expression:
    type: Type = field(init=False)
    free: frozenset["Variable"] = field(init=False, default=frozenset())

    def _set(self, type_: Type, free: Iterable["Variable"] = ()) -> None:
        self.__dict__.update(type=type_, free=frozenset(free))

    def derived(self, make: Callable[["Expression"], T]) -> T:
        """`make(self)`, computed once. It is kept here, so that both are freed together."""
        kept = self.__dict__.setdefault("_derived", {})
        return kept[make] if make in kept else kept.setdefault(make, make(self))

    def __bool__(self) -> typing.Literal[True]:
        return True

    def __str__(self) -> str:
        from fedweave.ir.printer import show

        return show(self)


@dataclass(frozen=True, eq=False, repr=False)
class Variable(Expression):
    declared: Type

    def __post_init__(self) -> None:
        self._set(self.declared, [self])


@dataclass(frozen=True, eq=False, repr=False)
class Literal(Expression):
    value: Array
    declared: TensorType

    def __post_init__(self) -> None:
        self.value.setflags(write=False)  # it may be handed to the user as a result
        self._set(self.declared)


@dataclass(frozen=True, eq=False, repr=False)
class Tuple(Expression):
    """`layout` gives the names and the container; the elements give their own types."""

    elements: tuple[Expression, ...]
    layout: StructType | None = None

    def __post_init__(self) -> None:
        types = [element.type for element in self.elements]
        type_ = StructType(types) if self.layout is None else self.layout.with_children(types)
        self._set(type_, (variable for element in self.elements for variable in element.free))


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Expression):
    source: Expression
    index: int

    def __post_init__(self) -> None:
        assert isinstance(self.source.type, StructType)
        self._set(self.source.type[self.index], self.source.free)


@dataclass(frozen=True, eq=False, repr=False)
class Lambda(Expression):
    """Its result has the type `result`, which the body's must be assignable to, if given."""

    parameter: Variable | None
    body: Expression
    result: Type | None = None

    def __post_init__(self) -> None:
        type_ = FunctionType(self.parameter and self.parameter.type, self.result or self.body.type)
        self._set(type_, self.body.free - {self.parameter})


@dataclass(frozen=True, eq=False, repr=False)
class Call(Expression):
    """With no `location`, a call takes that of the call which it runs inside."""

    function: Expression
    argument: Expression | None = None
    location: Location | None = None

    def __post_init__(self) -> None:
        free = self.function.free | (self.argument.free if self.argument else frozenset())
        self._set(signature(self.function).result, free)


@dataclass(frozen=True, eq=False, repr=False)
class Block(Expression):
    bindings: tuple[tuple[Variable, Expression], ...]
    result: Expression

    def __post_init__(self) -> None:
        used = self.result.free.union(*(value.free for _, value in self.bindings))
        self._set(self.result.type, used.difference(variable for variable, _ in self.bindings))


@dataclass(frozen=True, eq=False, repr=False)
class Intrinsic(Expression):
    """An operator of the table at one type. `options` are its placement, shape or mechanism."""

    name: str
    declared: FunctionType
    options: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        self._set(self.declared)


@dataclass(frozen=True, eq=False, repr=False)
class Kernel(Expression):
    function: LocalFunction

    def __post_init__(self) -> None:
        self._set(self.function.type)


class Binding(NamedTuple):
    """One line of a function in call-dominant form. It reads as a step of a routine does."""

    variable: Variable
    call: Call

    @property
    def inputs(self) -> frozenset[Variable]:
        return self.call.free

    @property
    def outputs(self) -> tuple[Variable]:
        return (self.variable,)

    @property
    def operator(self) -> str | None:
        return self.call.function.name if isinstance(self.call.function, Intrinsic) else None

    @property
    def location(self) -> Location | None:
        return self.call.location


def signature(function: Expression) -> FunctionType:
    assert isinstance(function.type, FunctionType)
    return function.type


def block(bindings: Sequence[tuple[Variable, Expression]], result: Expression) -> Expression:
    return Block(tuple(bindings), result) if bindings else result


def select(source: Expression, index: int) -> Expression:
    return source.elements[index] if isinstance(source, Tuple) else Selection(source, index)


def parts(expression: Expression) -> Sequence[Expression]:
    """The expressions directly inside this one."""
    match expression:
        case Tuple(elements):
            return elements
        case Selection(source):
            return (source,)
        case Lambda(_, body):
            return (body,)
        case Call(function, argument):
            return (function, argument) if argument else (function,)
        case Block(bindings, result):
            return (*(value for _, value in bindings), result)
    return ()


def walk(root: Expression) -> list[Expression]:
    """Every expression in `root`, once, and each after its parts. It works at any depth."""
    done: dict[Expression, None] = {}
    stack = [(root, iter(parts(root)))]
    while stack:
        expression, remaining = stack[-1]
        part = next((part for part in remaining if part not in done), None)
        if part is None:
            done[expression] = None
            stack.pop()
        else:
            stack.append((part, iter(parts(part))))
    return list(done)
