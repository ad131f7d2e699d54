"""Splits a computation around its calls of chosen operators, each aligned into one call."""

from collections.abc import Iterable, Sequence
from typing import Any

from fedweave.compiler.forms.halves import Halves, joined
from fedweave.compiler.forms.rewriting import AGGREGATIONS, SECURE, Flat, expression_of
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.ir.aggregations import AGGREGATE, COLLECT, MEAN
from fedweave.ir.expressions import Call, Expression, Lambda, Struct, select, signature
from fedweave.ir.intrinsics import OPERATORS
from fedweave.ir.operator import function_of
from fedweave.ir.placements import BROADCAST, VALUE, ZIP
from fedweave.language.coercion import lift
from fedweave.language.computation import Computation
from fedweave.language.operators import sequence_map
from fedweave.language.process import require_computation
from fedweave.language.tracer import bind
from fedweave.language.value import Value
from fedweave.types import CLIENTS, SERVER, StructType, Type

_ALIGNABLE = [BROADCAST.name, *AGGREGATIONS]
_PARAMETER, _RESULT = "_param", "_result"


def split_by_intrinsics(
    computation: Computation, intrinsics: Iterable[str]
) -> tuple[Computation, Computation]:
    """Cuts a computation into `before` and `after` the named operators, which neither calls.

    `before` maps the original argument to `<NAME_param, ...>`: the argument of one call of each.
    `after` takes `<original_arg, intrinsic_results=<NAME_result, ...>>`. Several calls of one
    operator become one call on a tuple, and none becomes a call on the empty tuple.
    """
    names = list(dict.fromkeys([intrinsics] if isinstance(intrinsics, str) else intrinsics))
    if unknown := [name for name in names if name not in _ALIGNABLE]:
        raise FedweaveValueError(f"Cannot split by {unknown}. Choose from {_ALIGNABLE}.")
    flat = Flat.of(expression_of(computation))
    flat.require_independent(flat.calls(names), "so the two cannot be made side by side.")
    groups = {name: flat.calls([name]) for name in names}
    aligned = {name: _aligned(name, [call for _, call in groups[name]]) for name in names}
    answers = StructType((n + _RESULT, OPERATORS[n].rule(aligned[n].type)) for n in names)
    layout = StructType((name + _PARAMETER, aligned[name].type) for name in names)

    def results(given: Value, _: Any) -> list[Value]:
        return [
            _share(name, given[name + _RESULT], index) if len(calls) > 1 else given[name + _RESULT]
            for name, calls in groups.items()
            for index in range(len(calls))
        ]

    halves, cut = Halves(flat, sharded=False), [v for calls in groups.values() for v, _ in calls]
    before = halves.first("before", Struct(tuple(aligned.values()), layout))
    return before, halves.second("after", ("intrinsic_results", answers), cut, results)


def join_split(before: Computation, after: Computation) -> Computation:
    """The way back from `split_by_intrinsics`."""
    asked = require_computation("before", before).type_signature.result
    names = [(name or "").removesuffix(_PARAMETER) for name in getattr(asked, "names", [""])]
    if not set(names) <= set(_ALIGNABLE):
        raise FedweaveTypeError(f"before must give <NAME{_PARAMETER}, ...>, found {asked}.")

    def between(arguments: Value) -> Any:
        calls = (OPERATORS[name](lift(own)) for name, own in zip(names, arguments, strict=True))
        return tuple(Value(bind(call)) for call in calls)

    return joined("joined", before, between, require_computation("after", after))


def _aligned(name: str, calls: Sequence[Call]) -> Expression:
    """The argument of one call that does the work of all of `calls`."""
    arguments = [call.argument for call in calls if call.argument]
    types: list[Any] = [signature(call.function).parameter for call in calls]
    if len(calls) == 1:
        return Call(Lambda(None, arguments[0], types[0]))

    def column(index: int) -> list[Expression]:
        return [select(argument, index) for argument in arguments]

    if name in SECURE:
        return Struct((_zipped(column(0)), Struct(tuple(column(1)))))
    if name == AGGREGATE.name:
        carry = StructType(type_[2].parameter[0] for type_ in types)
        member = StructType(type_[0].member for type_ in types)
        accumulate = _side_by_side(column(2), carry, member)
        merge, report = _side_by_side(column(3), carry, carry), _side_by_side(column(4), carry)
        return Struct((_zipped(column(0)), Struct(tuple(column(1))), accumulate, merge, report))
    if name == MEAN.name and any(isinstance(type_, StructType) for type_ in types):
        weights = {select(a, 1) if isinstance(a.type, StructType) else None for a in arguments}
        if len(weights) > 1:
            raise FedweaveTypeError(
                "Means with different weights cannot be aligned into one federated_mean. "
                "Write them with federated_sum, or use to_map_reduce_form.",
                calls[1].location,
            )
        return Struct((_zipped(column(0)), column(1)[0]))
    return _zipped(arguments, SERVER if name == BROADCAST.name else CLIENTS)


def _zipped(values: Sequence[Expression], placement: Any = CLIENTS) -> Expression:
    return ZIP(Struct(tuple(values))) if values else VALUE(Struct(()), options=[placement])


def _side_by_side(functions: Sequence[Expression], *tuples: Type) -> Lambda:
    """The function of `tuples` that gives the i-th of each to the i-th of `functions`."""

    def body(argument: Expression) -> Expression:
        def own(index: int) -> Expression:
            if len(tuples) == 1:
                return select(argument, index)
            return Struct(tuple(select(select(argument, side), index) for side in (0, 1)))

        return Struct(tuple(Call(fn, own(index)) for index, fn in enumerate(functions)))

    return function_of(tuples[0] if len(tuples) == 1 else StructType(tuples), body)


def _share(name: str, whole: Value, index: int) -> Value:
    if name != COLLECT.name:
        return whole[index]
    element = whole.type_signature.children[0].children[0]
    return sequence_map(Value(function_of(element, lambda x: select(x, index))), whole)
