"""The way back from steps over leaves to a function.

If the function has placements, each step runs where its inputs are. Values move in one direction
only: from unplaced, to the server, to all the clients alike, to each client.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fedweave.ir.aggregations import AGGREGATE
from fedweave.ir.expressions import (
    Call,
    Expression,
    Kernel,
    Lambda,
    Literal,
    Tuple,
    Variable,
    block,
    select,
)
from fedweave.ir.intrinsics import OPERATORS
from fedweave.ir.operator import function_of
from fedweave.ir.placements import BROADCAST, VALUE, ZIP, map_of
from fedweave.ir.private.unit_reduce import PRIVATE_REDUCE, UNIT_ENTROPY
from fedweave.ir.sequences import SEQUENCE_MAP, SEQUENCE_REDUCE, STACK, UNSTACK
from fedweave.kernels.base import LocalFunction
from fedweave.passes.routines import (
    Aggregation,
    Map,
    Reduce,
    Routine,
    Stack,
    Step,
    UnitLoop,
    Var,
    Vars,
)
from fedweave.types import (
    CLIENTS,
    Array,
    FederatedType,
    StructType,
    TensorType,
    Type,
    at_clients,
    transform_type,
)


class Shaped(NamedTuple):
    """Variables, as the leaves of a type."""

    type: Type
    leaves: Vars


def listed(variables: Sequence[Var]) -> Shaped:
    return Shaped(StructType(var.type for var in variables), tuple(variables))


def together(*unnamed: Shaped, **named: Shaped) -> Shaped:
    fields = [*((None, part) for part in unnamed), *named.items()]
    type_ = StructType((name, part.type) for name, part in fields)
    return Shaped(type_, tuple(var for _, part in fields for var in part.leaves))


def secure_parameters(fold: Aggregation) -> Shaped:
    """One for each tensor, in the structure of what is summed."""
    own = (var.type for var in fold.parameters)
    type_ = transform_type(fold.sent_type, lambda t: next(own) if isinstance(t, TensorType) else t)
    return Shaped(type_, fold.parameters)


def fold_arguments(body: Routine, operand: Type) -> tuple[Shaped, Shaped]:
    """The carry and the operand that the body of a fold takes, before what it captures."""
    width = len(body.outputs)
    return listed(body.inputs[:width]), Shaped(operand, body.inputs[width:][: len(operand.leaves)])


def function(
    parameter: Shaped | None,
    steps: Sequence[Step],
    result: Shaped,
    constants: Mapping[Var, Array] = {},
    outer: Mapping[Var, Expression] = {},
) -> Lambda:
    """One with placements is left for `normalise` to bind its calls, and to drop the unused."""
    variable = None if parameter is None else Variable(parameter.type)
    scope = dict(outer)
    if parameter is not None and variable is not None:
        scope.update(zip(parameter.leaves, _leaves(variable), strict=True))

    def read(var: Var) -> Expression:
        if var not in scope:
            assert isinstance(var.type, TensorType)
            scope[var] = Literal(constants[var], var.type)
        return scope[var]

    bindings, placed = [], FederatedType in result.type.kinds
    for step in steps:
        if isinstance(step.op, Aggregation):
            call = _aggregation(step.op, read)
        else:
            call = (_placed_call if placed else _call)(step, list(map(read, step.inputs)))
        bindings.append((Variable(call.type), Call(call.function, call.argument, step.location)))
        scope.update(zip(step.outputs, _leaves(bindings[-1][0]), strict=True))
    body = block(bindings, _nested(result.type, map(read, result.leaves)))
    return Lambda(variable, body, result.type)


def _call(step: Step, inputs: list[Expression]) -> Call:
    match step.op:
        case LocalFunction(type=type_):
            return Call(Kernel(step.op), type_.parameter and _nested(type_.parameter, iter(inputs)))
        case Reduce(body):
            width = len(step.outputs)
            op = _fold_body(body, step.inputs[0].type.children[0], inputs[1 + width :])
            return SEQUENCE_REDUCE(inputs[0], Tuple(tuple(inputs[1 : 1 + width])), op)
        case Map(body):
            element = step.inputs[0].type.children[0]
            own = Shaped(element, body.inputs[: len(element.leaves)])
            each = _body(body, own, step.outputs[0].type.children[0], inputs[1:])
            return SEQUENCE_MAP(each, inputs[0])
        case UnitLoop():
            return _unit_loop(step.op, step.inputs[0].type.children[0], inputs)
    return (STACK if isinstance(step.op, Stack) else UNSTACK)(inputs[0])


def _unit_loop(loop: UnitLoop, batch: Type, inputs: list[Expression]) -> Call:
    width, body = len(loop.update.outputs), loop.contribution
    (*given, zero), captured = (*inputs[:3], Tuple(tuple(inputs[3:][:width]))), inputs[3 + width :]
    *rows, entropy = body.inputs[width:][: len(batch.leaves) + 1]
    unit = Shaped(PRIVATE_REDUCE.unit_type(batch, loop.mechanism), tuple(rows))
    taken = together(listed(body.inputs[:width]), unit, Shaped(UNIT_ENTROPY, (entropy,)))
    contribution = _body(body, taken, listed(body.outputs).type, captured)
    total = listed(loop.update.inputs[width:][: len(body.outputs)]).type
    update = _fold_body(loop.update, total, captured)
    return PRIVATE_REDUCE(*given, zero, contribution, update, options=[loop.mechanism])


def _aggregation(fold: Aggregation, read: Callable[[Var], Expression]) -> Call:
    """A fold, up to its final carry. A secure sum stays secure, and its total is folded alone."""
    value = _nested(at_clients(fold.sent_type), map(read, fold.sent))
    zero, captured = Tuple(tuple(map(read, fold.zero))), list(map(read, fold.captured))
    accumulate = _fold_body(fold.accumulate, fold.sent_type, captured)
    if (operator := OPERATORS[fold.operator]).secure:
        total = operator(value, _nested(secure_parameters(fold).type, map(read, fold.parameters)))
        alone = function_of(fold.sent_type, lambda own: Call(accumulate, Tuple((zero, own))))
        return map_of(alone, total)
    carry = accumulate.type.children[1]
    merge = _fold_body(fold.merge, carry, captured)
    return AGGREGATE(value, zero, accumulate, merge, function_of(carry, lambda final: final))


def _fold_body(body: Routine, element: Type, captured: list[Expression]) -> Lambda:
    carry, operand = fold_arguments(body, element)
    return _body(body, together(carry, operand), carry.type, captured)


def _body(body: Routine, parameter: Shaped, result: Type, captured: list[Expression]) -> Lambda:
    outer = dict(zip(body.inputs[len(parameter.leaves) :], captured, strict=True))
    return function(parameter, body.steps, Shaped(result, body.outputs), outer=outer)


def _placed_call(step: Step, inputs: list[Expression]) -> Call:
    places = [x.type for x in inputs if isinstance(x.type, FederatedType)]
    places += [at_clients(())] if step.outputs[0].per_client else []
    if not places:
        return _call(step, inputs)
    last = max(places, key=lambda place: (place.placement is CLIENTS, place.per_client))
    return _at(last, inputs, lambda own: _call(step, list(own)))


def _at(
    place: FederatedType,
    inputs: Sequence[Expression],
    local: Callable[[Iterator[Expression]], Expression],
) -> Call:
    """What `local` makes of `inputs`, once they are moved to where a value of type `place` is."""

    def moved(value: Expression) -> Expression:
        if not isinstance(value.type, FederatedType):
            return VALUE(value, options=[place.placement])
        return value if value.type.placement is place.placement else BROADCAST(value)

    fields = tuple(map(moved, inputs or [Tuple(())]))
    zipped = ZIP(Tuple(fields), options=[True] if place.all_equal else [])
    return map_of(function_of(zipped.type.children[0], lambda own: local(_leaves(own))), zipped)


def _leaves(whole: Expression) -> Iterator[Expression]:
    if isinstance(whole.type, FederatedType):
        member = Variable(whole.type.member)
        yield from (map_of(Lambda(member, leaf), whole) for leaf in _leaves(member))
    elif isinstance(whole.type, StructType):
        for index in range(len(whole.type)):
            yield from _leaves(select(whole, index))
    else:
        yield whole


def _nested(type_: Type, leaves: Iterator[Expression]) -> Expression:
    if isinstance(type_, FederatedType):
        member = type_.member
        return _at(type_, [next(leaves) for _ in member.leaves], lambda own: _nested(member, own))
    if isinstance(type_, StructType):
        return Tuple(tuple([_nested(child, leaves) for child in type_]), type_)
    return next(leaves)
