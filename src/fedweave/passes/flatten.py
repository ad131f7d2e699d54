"""Lowers a first-order program to a graph: one list of steps over leaves.

Structs, zips and broadcasts dissolve. A step runs at the clients if the program maps it there,
and otherwise at the server, which also holds whatever is unplaced or all-equal. Whatever a client
reads of the server's is thereby broadcast. A loop over a mapped sequence becomes one loop.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fedweave.errors import Location
from fedweave.ir import aggregations, placements, sequences
from fedweave.ir.evaluator import Evaluator, leaves_of, nest
from fedweave.ir.expressions import (
    Expression,
    Intrinsic,
    Kernel,
    Lambda,
    Literal,
    signature,
)
from fedweave.ir.intrinsics import OPERATORS
from fedweave.ir.operator import lowering
from fedweave.ir.private import clients, unit_reduce
from fedweave.ir.secure import SecureSum
from fedweave.passes.routines import (
    Aggregation,
    Disclosure,
    Map,
    Reduce,
    Routine,
    Stack,
    Step,
    UnitLoop,
    Unstack,
    Var,
    Vars,
    needed,
    routine,
    unique,
)
from fedweave.types import (
    CLIENTS,
    Array,
    FederatedType,
    FunctionType,
    StructType,
    TensorType,
    Type,
    leaf_paths,
)

_MAX_MAPS = 50  # in one loop: each map repeats those before it, so a chain takes quadratic time

_Functions = list[tuple[Any, Location | None]]


class Origin(NamedTuple):
    """The broadcast that first sent a variable, and the variable's path in what it sent."""

    location: Location | None
    path: str


@dataclass
class Graph:
    type: FunctionType
    parameters: Vars = ()
    constants: dict[Var, Array] = field(default_factory=dict)
    draws: list[Var] = field(default_factory=list)  # all of them, used or not, in order
    client_index: Var = field(default_factory=lambda: Var(TensorType("int32"), per_client=True))
    steps: list[Step] = field(default_factory=list)
    results: Vars = ()
    broadcasts: dict[Var, Origin] = field(default_factory=dict)


def flatten(program: Expression, to_verify: bool = False) -> Graph:
    """With `to_verify`, each private operator over clients stays one step, which cannot be run."""
    graph = Graph(signature(program))
    flattener, parameter = _Flattener(graph, to_verify), graph.type.parameter
    graph.parameters = tuple(map(variable, parameter.leaves if parameter else ()))
    argument = parameter and nest(parameter, graph.parameters)
    graph.results = tuple(leaves_of(flattener.apply(flattener.evaluate(program), argument, None)))
    graph.steps = needed(flattener.steps, graph.results)
    return graph


def variable(leaf: Type) -> Var:
    return Var(leaf.member, leaf.per_client) if isinstance(leaf, FederatedType) else Var(leaf)


class _Flattener(Evaluator):
    def __init__(self, graph: Graph, to_verify: bool) -> None:
        self.graph, self.to_verify = graph, to_verify
        self.steps: list[Step] = []
        self.at_clients = False
        self.literals: dict[Literal, Var] = {}
        self.mapped: dict[Var, tuple[bool, Var, _Functions]] = {}
        self.lowered: tuple[str, Vars] | None = None  # the operator, and its secure parameters

    def literal(self, literal: Literal) -> Var:
        var = self.literals.setdefault(literal, Var(literal.type))
        self.graph.constants[var] = literal.value
        return var

    def call(self, function: Kernel | Intrinsic, argument: Any, location: Location | None) -> Any:
        type_ = signature(function)
        if isinstance(function, Kernel):
            return self.emit(function.function, leaves_of(argument), type_.result, location)
        operator = OPERATORS[function.name]
        if operator is unit_reduce.PRIVATE_REDUCE:
            return self.unit_loop(function, argument, location)
        if operator.mechanism and self.to_verify:
            return self.disclosure(function, argument, location)
        if lowered := lowering(operator, type_, function.options):
            return self.lower(function, lowered, argument, location)
        match operator:
            case placements.VALUE | placements.ZIP:
                return argument
            case placements.BROADCAST:
                for var, path in zip(leaves_of(argument), leaf_paths(type_.result), strict=True):
                    self.graph.broadcasts.setdefault(var, Origin(location, path))
                return argument
            case placements.EVAL:
                return self.place(argument, None, type_.result, location)
            case placements.MAP | placements.MAP_ALL_EQUAL:
                return self.place(argument[0], argument[1], type_.result, location)
            case placements.CLIENT_INDEX:
                return self.graph.client_index
            case placements.ENTROPY:
                self.graph.draws.append(variable(type_.result))
                return self.graph.draws[-1]
            case aggregations.AGGREGATE:
                return self.aggregate(type_, argument, location)
            case aggregations.COLLECT:
                return self.collect(type_, argument, location)
            case sequences.SEQUENCE_MAP:
                return self.map(argument[0], argument[1], type_.result, location)
            case sequences.SEQUENCE_REDUCE:
                return self.reduce(argument[0], argument[1], argument[2], type_.result, location)
            case sequences.STACK:
                return self.emit(Stack(), [argument], type_.result, location)
        assert function.name == sequences.UNSTACK.name
        return self.emit(Unstack(), [argument], type_.result, location)

    def emit(self, op: Any, inputs: Any, result: Type, location: Location | None) -> Any:
        outputs = tuple(Var(leaf, self.at_clients) for leaf in result.leaves)
        self.steps.append(Step(op, tuple(inputs), outputs, location))
        return nest(result, outputs)

    @contextlib.contextmanager
    def setting(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        yield
        vars(self).update(before)

    def lower(self, intrinsic: Intrinsic, lowered: Lambda, argument: Any, location: Any) -> Any:
        operator, parameters = OPERATORS[intrinsic.name], []
        if isinstance(operator, SecureSum):
            value, parameter = intrinsic.declared.parameter.children  # type: ignore[union-attr]
            parameters = operator.spread(parameter, value.children[0], leaves_of(argument[1]))
        with self.setting(lowered=(operator.name, tuple(parameters))):
            return self.apply(self.evaluate(lowered), argument, location)

    def place(self, function: Any, argument: Any, result: Any, location: Location | None) -> Any:
        with self.setting(at_clients=result.placement is CLIENTS and not result.all_equal):
            return self.apply(function, argument, location)

    def body(self, compute: Any, *types: Type) -> Routine:
        """The routine that `compute` makes of fresh values of `types`."""
        both = StructType(types)
        parameters = tuple(map(Var, both.leaves))
        with self.setting(steps=[]):
            outputs = leaves_of(compute(*nest(both, parameters)))
            return routine(needed(self.steps, outputs), outputs, parameters)

    def unmapped(self, sequence: Var) -> tuple[Var, Type, _Functions]:
        """The sequence to loop over, its element type, and the functions that give `sequence`."""
        # What the server mapped is not mapped anew at the clients: its source must not travel.
        here = sequence in self.mapped and self.mapped[sequence][0] == self.at_clients
        _, source, functions = self.mapped[sequence] if here else (None, sequence, [])
        return source, source.type.children[0], functions

    def through(self, functions: _Functions, element: Any) -> Any:
        for function, location in functions:
            element = self.apply(function, element, location)
        return element

    def map(self, function: Any, sequence: Var, result: Type, location: Location | None) -> Var:
        source, element, functions = self.unmapped(sequence)
        functions = [*functions, (function, location)]
        body = self.body(lambda x: self.through(functions, x), element)
        captured = body.inputs[len(element.leaves) :]
        mapped = self.emit(Map(body), [source, *captured], result, location)
        if len(functions) < _MAX_MAPS:
            self.mapped[mapped] = self.at_clients, source, functions
        return mapped

    def reduce(self, sequence: Var, zero: Any, op: Any, carry: Type, location: Any) -> Any:
        source, element, functions = self.unmapped(sequence)
        body = self.body(
            lambda c, x: self.apply(op, (c, self.through(functions, x)), location), carry, element
        )
        captured = body.inputs[len(carry.leaves) + len(element.leaves) :]
        return self.emit(Reduce(body), [source, *leaves_of(zero), *captured], carry, location)

    def unit_loop(self, intrinsic: Intrinsic, argument: Any, location: Location | None) -> Any:
        *given, contribution, update = argument
        types: Any = intrinsic.declared.parameter
        [mechanism], carry = intrinsic.options, types[3]
        rows = unit_reduce.PRIVATE_REDUCE.unit_type(types[0].element, mechanism)
        taken = (
            (carry, rows, unit_reduce.UNIT_ENTROPY),
            (carry, unit_reduce.total_type(types[4].result)),
        )
        bodies, captured = self.bodies([contribution, update], taken, location)
        inputs = [*leaves_of(tuple(given)), *captured]
        return self.emit(UnitLoop(mechanism, *bodies), inputs, carry, location)

    def bodies(self, functions: Any, taken: Any, location: Any) -> tuple[list[Routine], Vars]:
        """Routines of what each has `taken`, and then of all that any of them captures."""
        found = [
            self.body(lambda *own, f=function: self.apply(f, own, location), *types)
            for function, types in zip(functions, taken, strict=True)
        ]
        pairs = [(body, len(StructType(t).leaves)) for body, t in zip(found, taken, strict=True)]
        captured = unique(var for body, own in pairs for var in body.inputs[own:])
        return [
            routine(b.steps, b.outputs, b.inputs[:own] + captured) for b, own in pairs
        ], captured

    def disclosure(self, intrinsic: Intrinsic, argument: Any, location: Location | None) -> Any:
        parts, captured = [argument], Vars()
        if intrinsic.name == clients.NOISED.name:
            parts = argument
        elif intrinsic.name == clients.PRIVATE_SUM.name:
            message, decode, *others = argument
            parts, sent = [message, *others], intrinsic.declared.parameter[0].member  # type: ignore[index]
            if decode != ():
                body = self.body(lambda own: self.apply(decode, own, location), sent)
                captured = body.inputs[len(sent.leaves) :]
        roles = [tuple(leaves_of(part)) for part in parts]
        if captured:
            roles[1] += captured
        op = Disclosure(intrinsic.name, *intrinsic.options, *roles)
        return self.emit(op, sum(roles, ()), intrinsic.declared.result.children[0], location)

    def aggregate(self, type_: FunctionType, argument: Any, location: Location | None) -> Any:
        value, zero, accumulate, merge, report = argument
        placed, _, step, _, _ = type_.parameter.children  # type: ignore[union-attr]
        member, carry = placed.children[0], step.children[0].children[0]
        taken = (carry, member), (carry, carry)
        (adding, merging), captured = self.bodies([accumulate, merge], taken, location)
        sent = tuple(leaves_of(value))
        totals, reporting = tuple(map(Var, carry.leaves)), list[Step]()
        with self.setting(steps=reporting):
            result = self.apply(report, nest(carry, totals), location)
        name, parameters = self.lowered or (aggregations.AGGREGATE.name, ())
        op = Aggregation(
            name,
            member,
            sent,
            tuple(leaves_of(zero)),
            captured,
            adding,
            merging,
            tuple(leaves_of(result)),
            parameters,
        )
        self.steps += [Step(op, sent + op.zero + captured, totals, location), *reporting]
        return result

    def collect(self, type_: FunctionType, value: Any, location: Location | None) -> Var:
        sent, sequence = tuple(leaves_of(value)), variable(type_.result)
        name, member = aggregations.COLLECT.name, sequence.type.children[0]
        op = Aggregation(name, member, sent, (), (), Routine(), Routine(), (sequence,))
        self.steps.append(Step(op, sent, (sequence,), location))
        return sequence
