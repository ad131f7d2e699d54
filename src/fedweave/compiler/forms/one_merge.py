"""Cuts a computation at its aggregations, into its mergeable form."""

from typing import Any

from fedweave.compiler.forms.halves import Given, Halves, draws_of
from fedweave.compiler.forms.mergeable import MergeableForm
from fedweave.compiler.forms.rewriting import (
    SECURE,
    Flat,
    expression_of,
    named,
    operator_of,
    replaced,
    traced,
)
from fedweave.compiler.simplify import fused
from fedweave.errors import FedweaveTypeError
from fedweave.ir.aggregations import AGGREGATE, COLLECT, MAX, MEAN, MIN, SUM
from fedweave.ir.expressions import Call, Expression, Intrinsic, Struct, select, signature
from fedweave.ir.intrinsics import OPERATORS
from fedweave.ir.operator import function_of
from fedweave.ir.placements import VALUE, ZIP
from fedweave.ir.secure import SecureSum
from fedweave.language.computation import Computation
from fedweave.language.operators import federated_map
from fedweave.language.value import Value
from fedweave.types import SERVER, StructType

_LOWERED = {operator.name for operator in (SUM, MEAN, MIN, MAX)}


def to_mergeable_form(computation: Computation) -> MergeableForm:
    """The form of a computation in which no aggregation depends on another."""
    program = expression_of(computation)
    written = Flat.of(program)
    written.require_independent(
        written.calls([AGGREGATE.name, *_LOWERED, *SECURE]),
        "but a mergeable form merges only once.",
    )
    for _, call in written.calls([COLLECT.name]):
        raise FedweaveTypeError("federated_collect has no partial result to merge.", call.location)
    flat = Flat.of(replaced(program, _lowered))
    calls = flat.calls([AGGREGATE.name, *SECURE])
    partials = Struct(tuple(_partial(call) for _, call in calls))
    halves = Halves(flat, sharded=True)
    first = halves.first(
        "up_to_merge", ZIP(partials) if calls else VALUE(partials, options=[SERVER])
    )
    merged = first.type_signature.result

    def merge(pair: Value) -> Any:
        return tuple(
            _merger(flat, call)(pair[0][i], pair[1][i]) for i, (_, call) in enumerate(calls)
        )

    reports = {
        v: select(call.argument, 4)
        for v, call in calls
        if operator_of(call) == AGGREGATE.name and call.argument
    }

    def report(given: Value, known: Given) -> list[Value]:
        return [
            federated_map(flat.compute(reports[v], known), given[i]) if v in reports else given[i]
            for i, (v, _) in enumerate(calls)
        ]

    cut = [variable for variable, _ in calls]
    second = halves.second("after_merge", ("merged", merged), cut, report, reports.values())
    if flat.parameter is None and not len(draws_of(second)):
        packed = second
        second = traced("after_merge", merged, lambda alone: packed((alone,)))
    joining = traced("merge", StructType([merged.children[0]] * 2), merge)
    return MergeableForm(
        first, named("merge", fused(joining._expression)), second, _packing=computation._packing
    )


def _lowered(part: Expression) -> Expression | None:
    if isinstance(part, Intrinsic) and part.name in _LOWERED:
        return function_of(part.type.children[0], OPERATORS[part.name].lower)  # type: ignore[arg-type]
    return None


def _partial(call: Call) -> Call:
    """An aggregate stops before its report. A secure sum stays secure, within each shard."""
    if operator_of(call) in SECURE or call.argument is None:
        return call
    declared: Any = signature(call.function).parameter
    unchanged = function_of(declared[2].parameter[0], lambda carry: carry)
    partial = AGGREGATE(*(select(call.argument, index) for index in range(4)), unchanged)
    return Call(partial.function, partial.argument, call.location)


def _merger(flat: Flat, call: Call) -> Value:
    operator, argument = OPERATORS[operator_of(call)], call.argument
    assert argument is not None
    if isinstance(operator, SecureSum):
        merge = operator.merger(call.type.children[0], select(argument, 1))
    else:
        merge = select(argument, 3)
    if flat.parameter in merge.free.union(*(own.free for _, own in flat.needed([merge]))):
        raise FedweaveTypeError(
            f"The merge of this {operator.name} depends on the computation's argument, "
            "which the form's merge does not get. Make that value a constant.",
            call.location,
        )
    return flat.compute(merge, {})
