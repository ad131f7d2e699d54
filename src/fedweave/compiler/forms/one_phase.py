"""Reads the MapReduce form off a process's plan."""

from collections.abc import Sequence
from typing import Any

from fedweave.compiler.forms import draws, unflatten
from fedweave.compiler.forms.map_reduce import (
    SECURE_FIELDS,
    MapReduceForm,
    has_output,
    only_at,
    state_and_data,
)
from fedweave.compiler.forms.rewriting import dependence, expression_of, named
from fedweave.compiler.forms.unflatten import Shaped, listed, together
from fedweave.compiler.simplify import fused
from fedweave.compiler.transfers import broadcast_for
from fedweave.errors import FedweaveTypeError
from fedweave.ir.intrinsics import OPERATORS
from fedweave.language.computation import Computation
from fedweave.language.process import IterativeProcess, fits
from fedweave.passes.flatten import Graph
from fedweave.passes.pipeline import plan_of
from fedweave.passes.routines import Aggregation, Step, Var, needed, routine, unique
from fedweave.passes.split import Plan, aggregation, is_collection, levels
from fedweave.types import CLIENTS, SERVER, FederatedType, StructType, Type, transform_type


def to_map_reduce_form(process: IterativeProcess) -> MapReduceForm:
    """The form of a process whose round is one phase, and leaves nothing at the clients."""
    if not isinstance(process, IterativeProcess):
        raise FedweaveTypeError(
            f"Expected a process, found {process!r}. Make one with fw.IterativeProcess."
        )
    plan = plan_of(expression_of(process.next))
    _require_one_round(plan)
    graph, type_ = plan.graph, plan.graph.type
    state_type, data_type = state_and_data(type_)
    width = len(state_type.leaves)
    state = Shaped(_unplaced(state_type), graph.parameters[:width])
    data = Shaped(_unplaced(data_type or StructType([])), graph.parameters[width:])
    result = Shaped(_unplaced(type_.result), graph.results)
    result = result if has_output(type_) else together(result, together())

    steps = [step for phase in plan.phases for step in phase.aggregations]
    plain = [step for step in steps if not hasattr(_operator(step), "parameter")]
    secure = {
        field: folds
        for field in SECURE_FIELDS
        if (
            folds := [
                aggregation(s) for s in steps if getattr(_operator(s), "parameter", "") == field
            ]
        )
    }
    sent = together(
        _each([aggregation(step) for step in plain], "sent"),
        together(**{field: _each(folds, "sent") for field, folds in secure.items()}),
    )
    received = listed([v for v in broadcast_for(graph, sent.leaves) if v not in data.leaves])
    defined = {var for step in graph.steps for var in step.outputs}
    reported = listed(unique(v for s in plain for v in aggregation(s).reported if v in defined))
    summed = together(**{field: _each(folds, "reported") for field, folds in secure.items()})

    labels = type_.parameter.names if data_type else ("server_state", None)  # type: ignore[union-attr]
    return MapReduceForm(
        initialize=_initialize(process.initialize),
        prepare=_part("prepare", graph, {"state": state}, received),
        work=_part("work", graph, {"data": data, "broadcast": received}, sent),
        **_folding(graph, plain, reported),
        update=_part(
            "update", graph, {"state": state, "aggregates": together(reported, summed)}, result
        ),
        **{
            SECURE_FIELDS[f][0]: _part(f, graph, {}, _parameters(folds))
            for f, folds in secure.items()
        },
        server_state_label=labels[0],
        client_data_label=labels[1],
        _signature=type_,
    )


def _require_one_round(plan: Plan) -> None:
    graph = plan.graph
    state, data = state_and_data(graph.type)
    if not (only_at(state, SERVER) and only_at(data or StructType([]), CLIENTS)):
        raise FedweaveTypeError(
            "A MapReduce round takes a state at the server and data at the clients, "
            f"but next takes {graph.type.parameter}. Put all of the clients' data in one struct. "
            "State at the clients has no place in it."
        )
    result = graph.type.result
    if not only_at(result, SERVER) or not (has_output(graph.type) or fits(state, result)):
        raise FedweaveTypeError(
            "A MapReduce round gives a state and one output, at the server, "
            f"but next gives {result}."
        )
    for step in (step for phase in plan.phases for step in phase.aggregations):
        if is_collection(step):
            raise FedweaveTypeError("A MapReduce round cannot federated_collect.", step.location)
    if len(plan.phases) > 1:
        level, later = levels(graph), plan.phases[1].aggregations
        reads = [var for step in later for var in step.inputs]
        var = next(v for v in broadcast_for(graph, reads) if level[v])
        source = next(s for s in needed(graph.steps, [var]) if isinstance(s.op, Aggregation))
        raise dependence(
            "federated_broadcast",
            graph.broadcasts[var].location,
            aggregation(source).operator,
            source.location,
            f"so a round takes {len(plan.phases)} phases, and the MapReduce form has one. "
            "Keep that result in the state, and broadcast it in the next round.",
        )


def _part(
    name: str,
    graph: Graph,
    arguments: dict[str, Shaped],
    result: Shaped,
    steps: Sequence[Step] = (),
) -> Computation:
    """The function from `arguments` to `result`, which first computes what `steps` read."""
    known = {var for argument in arguments.values() for var in argument.leaves}
    steps = needed([*graph.steps, *steps], result.leaves, known)
    read = set(routine(steps, result.leaves).inputs) - known
    names = {var: draws.entropy_name(number) for number, var in enumerate(graph.draws)}
    names[graph.client_index] = draws.CLIENT_INDEX
    if drawn := {own: Shaped(var.type, (var,)) for var, own in names.items() if var in read}:
        arguments = arguments | {draws.ARGUMENT: together(**drawn)}
    parameter = (
        together(**arguments) if len(arguments) > 1 else next(iter(arguments.values()), None)
    )
    return named(name, fused(unflatten.function(parameter, steps, result, graph.constants)))


def _initialize(initialize: Computation) -> Computation:
    plan = plan_of(expression_of(initialize))
    if plan.phases:
        raise FedweaveTypeError("In the MapReduce form, initialize cannot involve the clients.")
    state = Shaped(_unplaced(plan.graph.type.result), plan.graph.results)
    return _part("initialize", plan.graph, {}, state)


def _folding(graph: Graph, plain: list[Step], reported: Shaped) -> dict[str, Any]:
    """`zero`, `accumulate`, `merge` and `report`, for all the plain aggregations side by side."""
    folds = [aggregation(step) for step in plain]
    totals = listed([var for step in plain for var in step.outputs])

    def carried(variables: Any) -> Shaped:
        return Shaped(totals.type, tuple(variables))

    def step(name: str, other: str, type_: Type) -> Computation:
        bodies = [(getattr(fold, name), len(fold.zero), len(fold.captured)) for fold in folds]
        carry = carried(var for body, width, _ in bodies for var in body.inputs[:width])
        rest = (v for body, width, n in bodies for v in body.inputs[width : len(body.inputs) - n])
        result = carried(var for body, *_ in bodies for var in body.outputs)
        steps = [step for body, *_ in bodies for step in body.steps]
        return _part(
            name, graph, {"accumulator": carry, other: Shaped(type_, tuple(rest))}, result, steps
        )

    return {
        "zero": _part("zero", graph, {}, carried(var for fold in folds for var in fold.zero)),
        "accumulate": step("accumulate", "value", _each(folds, "sent").type),
        "merge": step("merge", "other", totals.type),
        "report": _part("report", graph, {"accumulator": totals}, reported),
    }


def _operator(step: Step) -> Any:
    return OPERATORS[aggregation(step).operator]


def _each(folds: Sequence[Aggregation], side: str) -> Shaped:
    return together(*(Shaped(fold.sent_type, getattr(fold, side)) for fold in folds))


def _parameters(folds: Sequence[Aggregation]) -> Shaped:
    """One for each tensor, in the structure of what is summed."""
    variables: list[Var] = [var for fold in folds for var in fold.parameters]
    types = (var.type for var in variables)
    summed = _each(folds, "sent").type
    type_ = transform_type(summed, lambda t: t if isinstance(t, StructType) else next(types))
    return Shaped(type_, tuple(variables))


def _unplaced(type_: Type) -> Type:
    return transform_type(type_, lambda t: t.member if isinstance(t, FederatedType) else t)
