"""What the forms share: a program as a flat list of calls, from which parts can be cut."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from fedweave.errors import FedweaveTypeError, Location
from fedweave.ir.aggregations import AGGREGATE, COLLECT, MAX, MEAN, MIN, SUM
from fedweave.ir.expressions import (
    Block,
    Call,
    Expression,
    Intrinsic,
    Lambda,
    Reference,
    Selection,
    Struct,
    block,
    parts,
    signature,
    walk,
)
from fedweave.ir.intrinsics import OPERATORS
from fedweave.ir.secure import SecureSum
from fedweave.language.coercion import lift
from fedweave.language.computation import Computation
from fedweave.language.parameters import Packing
from fedweave.language.process import require_computation
from fedweave.language.tracer import bind, require_in_scope, trace
from fedweave.language.value import Value
from fedweave.passes.normalise import normalise
from fedweave.types import FunctionType, Type

Binding = tuple[Reference, Call]

SECURE = [name for name, operator in OPERATORS.items() if isinstance(operator, SecureSum)]
AGGREGATIONS = [*(op.name for op in (AGGREGATE, SUM, MEAN, MIN, MAX, COLLECT)), *SECURE]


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


def replaced(root: Expression, replace: Callable[[Expression], Expression | None]) -> Expression:
    """`root`, with some kernels or intrinsics replaced by closed functions of the same type."""
    new: dict[Expression, Expression] = {}
    for old in walk(root):
        inner = [new[part] for part in parts(old)]
        if not inner:
            new[old] = replace(old) or old
        elif all(a is b for a, b in zip(inner, parts(old), strict=True)):
            new[old] = old
        else:
            new[old] = _rebuilt(old, inner)
    return new[root]


def _rebuilt(old: Expression, inner: list[Expression]) -> Expression:
    match old:
        case Struct(_, layout):
            return Struct(tuple(inner), layout)
        case Selection(_, index):
            return Selection(inner[0], index)
        case Lambda(parameter):
            return Lambda(parameter, inner[0], signature(old).result)
        case Call(_, argument, location):
            return Call(inner[0], argument and inner[1], location)
    assert isinstance(old, Block)
    return Block(tuple(zip((v for v, _ in old.bindings), inner, strict=False)), inner[-1])


@dataclasses.dataclass(frozen=True)
class Flat:
    """A program in call-dominant form."""

    type: FunctionType
    parameter: Reference | None
    bindings: tuple[Binding, ...]
    result: Expression

    @classmethod
    def of(cls, program: Expression) -> "Flat":
        function = normalise(program)
        body = function.body if isinstance(function.body, Block) else Block((), function.body)
        return cls(signature(function), function.parameter, cast(Any, body.bindings), body.result)

    def calls(self, names: Iterable[str]) -> list[Binding]:
        wanted = set(names)
        return [binding for binding in self.bindings if operator_of(binding[1]) in wanted]

    def needed(
        self, wanted: Iterable[Expression], known: Iterable[Reference] = ()
    ) -> list[Binding]:
        """The bindings that `wanted` takes. Those of `known` are included, but not followed."""
        missing, stop, kept = {v for part in wanted for v in part.free}, set(known), []
        for variable, call in reversed(self.bindings):
            if variable in missing:
                kept.append((variable, call))
                missing |= frozenset() if variable in stop else call.free
        return kept[::-1]

    def compute(
        self, wanted: Expression, given: Mapping[Reference | None, Any], type_: Type | None = None
    ) -> Value:
        """Adds `wanted` to the current trace, with these Values for some of the variables."""
        known = [(v, lift(value)) for v, value in given.items() if v is not None]
        rest = [b for b in self.needed([wanted], (v for v, _ in known)) if b[0] not in given]
        return Value(bind(Call(Lambda(None, block([*known, *rest], wanted), type_))))

    def require_independent(self, calls: list[Binding], consequence: str) -> None:
        """Raises if the argument of one of `calls` depends on the result of another."""
        source: dict[Reference, Call] = {}
        chosen = dict(calls)
        for variable, call in self.bindings:
            earlier = next((source[v] for v in call.free if v in source), None)
            if variable in chosen and earlier:
                raise dependence(
                    operator_of(call),
                    call.location,
                    operator_of(earlier),
                    earlier.location,
                    consequence,
                )
            if earlier or variable in chosen:
                source[variable] = earlier or call


def operator_of(call: Call) -> str:
    return call.function.name if isinstance(call.function, Intrinsic) else ""


def dependence(
    later: str, at: Location | None, earlier: str, source: Location | None, consequence: str
) -> FedweaveTypeError:
    unknown = "an unknown line of a loaded program"
    return FedweaveTypeError(
        f"{later} depends on the result of {earlier}, {consequence}\n"
        f"  {earlier} is at {source or unknown}\n  {later} is at {at or unknown}"
    )
