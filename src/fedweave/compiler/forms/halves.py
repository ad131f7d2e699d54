"""Cuts a flat program in two around some of its calls. The forms that keep placements share this.

Either half may recompute what both need, which is sound for all but a draw of entropy. So draws
are made by whoever runs the halves, and are passed in.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fedweave.compiler.forms import draws
from fedweave.compiler.forms.rewriting import Flat, operator_of, traced
from fedweave.ir.expressions import Expression, Reference
from fedweave.ir.placements import CLIENT_INDEX, ENTROPY
from fedweave.language.computation import Computation
from fedweave.language.value import Value
from fedweave.types import StructType, Type

ORIGINAL = "original_arg"

Given = dict[Reference | None, Any]


class Halves:
    """With `sharded`, the client index is passed in too, since a shard's own would start at 0."""

    def __init__(self, flat: Flat, sharded: bool) -> None:
        self.flat = flat
        entropy = flat.calls([ENTROPY.name])
        self._names = {v: draws.entropy_name(number) for number, (v, _) in enumerate(entropy)}
        for variable, call in flat.bindings:
            if sharded and operator_of(call) == CLIENT_INDEX.name:
                self._names[variable] = draws.CLIENT_INDEX
        self._original = [] if flat.parameter is None else [(ORIGINAL, flat.parameter.type)]

    def first(self, name: str, wanted: Expression) -> Computation:
        """A function of the original argument or, with draws, of `<original_arg, draws>`."""
        own = self._draws([wanted], ())
        if not own:
            flat = self.flat
            return traced(
                name, flat.type.parameter, lambda x=None: flat.compute(wanted, {flat.parameter: x})
            )
        return self._part(name, [], own, lambda _, given: self.flat.compute(wanted, given))

    def second(
        self,
        name: str,
        field: tuple[str, Type],
        cut: Sequence[Reference],
        results: Callable[[Value, Given], Sequence[Any]],
        also: Iterable[Expression] = (),
    ) -> Computation:
        """The rest, as a function of `<original_arg, field, draws>`.

        `results` turns that field into a Value for each variable that was `cut`, and may compute
        what is in `also`.
        """

        def body(argument: Value, given: Given) -> Value:
            found = dict(zip(cut, results(argument[field[0]], given), strict=True))
            return self.flat.compute(self.flat.result, given | found, self.flat.type.result)

        return self._part(name, [field], self._draws([self.flat.result, *also], cut), body)

    def _draws(self, wanted: Iterable[Expression], known: Iterable[Reference]) -> list[Reference]:
        return [v for v, _ in self.flat.needed(wanted, known) if v in self._names]

    def _part(
        self, name: str, fields: list[tuple[str, Type]], own: list[Reference], body: Any
    ) -> Computation:
        def whole(argument: Value) -> Value:
            given: Given = {v: argument[draws.ARGUMENT][self._names[v]] for v in own}
            if self._original:
                given[self.flat.parameter] = argument[ORIGINAL]
            return body(argument, given)

        taken = StructType((self._names[variable], variable.type) for variable in own)
        return traced(name, draws.argument([*self._original, *fields], taken), whole)


def draws_of(half: Computation) -> StructType:
    parameter = half.type_signature.parameter
    if isinstance(parameter, StructType) and parameter.names[-1:] == (draws.ARGUMENT,):
        return draws.taken_by(parameter, len(parameter) - 1)
    return StructType([])


def original_of(first: Computation) -> Type | None:
    """The parameter of the program that `first` is the first half of."""
    parameter: Any = first.type_signature.parameter
    if not len(draws_of(first)):
        return parameter
    return parameter[0] if len(parameter) == 2 else None


def call_first(first: Computation, original: Sequence[Any], drawn: Sequence[Any]) -> Any:
    return first((*original, *drawn)) if drawn else first(*original)


def call_second(second: Computation, arguments: Sequence[Any]) -> Any:
    packed = isinstance(second.type_signature.parameter, StructType)
    return second(tuple(arguments)) if packed else second(*arguments)


def joined(
    name: str, first: Computation, between: Callable[[Value], Any], second: Computation
) -> Computation:
    """The way back: `second` of what `between` makes of `first`."""

    def whole(*original: Value) -> Value:
        before, after = draws.draw(draws_of(first), draws_of(second))
        return call_second(
            second, [*original, between(call_first(first, original, before)), *after]
        )

    return traced(name, original_of(first), whole)
