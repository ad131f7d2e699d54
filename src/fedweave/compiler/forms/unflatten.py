"""The way back from steps over leaves to an unplaced function."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fedweave.ir.expressions import (
    Call,
    Expression,
    Kernel,
    Lambda,
    Literal,
    Reference,
    Struct,
    block,
    select,
)
from fedweave.ir.sequences import SEQUENCE_MAP, SEQUENCE_REDUCE, STACK, UNSTACK
from fedweave.kernels.base import LocalFunction
from fedweave.passes.routines import Map, Reduce, Routine, Stack, Step, Var, Vars
from fedweave.types import Array, StructType, TensorType, Type


class Shaped(NamedTuple):
    """Variables, as the leaves of an unplaced type."""

    type: Type
    leaves: Vars


def listed(variables: Sequence[Var]) -> Shaped:
    return Shaped(StructType(var.type for var in variables), tuple(variables))


def together(*unnamed: Shaped, **named: Shaped) -> Shaped:
    fields = [*((None, part) for part in unnamed), *named.items()]
    type_ = StructType((name, part.type) for name, part in fields)
    return Shaped(type_, tuple(var for _, part in fields for var in part.leaves))


def function(
    parameter: Shaped | None,
    steps: Sequence[Step],
    result: Shaped,
    constants: Mapping[Var, Array] = {},
    outer: Mapping[Var, Expression] = {},
) -> Lambda:
    variable = None if parameter is None else Reference(parameter.type)
    scope = dict(outer)
    if parameter is not None and variable is not None:
        scope.update(zip(parameter.leaves, _leaves(variable), strict=True))

    def read(var: Var) -> Expression:
        if var not in scope:
            assert isinstance(var.type, TensorType)
            scope[var] = Literal(constants[var], var.type)
        return scope[var]

    bindings = []
    for step in steps:
        call = _call(step, list(map(read, step.inputs)))
        bindings.append((Reference(call.type), Call(call.function, call.argument, step.location)))
        scope.update(zip(step.outputs, _leaves(bindings[-1][0]), strict=True))
    body = block(bindings, _nested(result.type, map(read, result.leaves)))
    return Lambda(variable, body, result.type)


def _call(step: Step, inputs: list[Expression]) -> Call:
    match step.op:
        case LocalFunction(type=type_):
            return Call(Kernel(step.op), type_.parameter and _nested(type_.parameter, iter(inputs)))
        case Reduce(body):
            width, element = len(step.outputs), inputs[0].type.children[0]
            carry = listed(body.inputs[:width])
            own = Shaped(
                step.inputs[0].type.children[0], body.inputs[width:][: len(element.leaves)]
            )
            op = _body(body, together(carry, own), carry.type, inputs[1 + width :])
            return SEQUENCE_REDUCE(inputs[0], Struct(tuple(inputs[1 : 1 + width])), op)
        case Map(body):
            element = step.inputs[0].type.children[0]
            own = Shaped(element, body.inputs[: len(element.leaves)])
            each = _body(body, own, step.outputs[0].type.children[0], inputs[1:])
            return SEQUENCE_MAP(each, inputs[0])
    return (STACK if isinstance(step.op, Stack) else UNSTACK)(inputs[0])


def _body(body: Routine, parameter: Shaped, result: Type, captured: list[Expression]) -> Lambda:
    outer = dict(zip(body.inputs[len(parameter.leaves) :], captured, strict=True))
    return function(parameter, body.steps, Shaped(result, body.outputs), outer=outer)


def _leaves(whole: Expression) -> Iterator[Expression]:
    if isinstance(whole.type, StructType):
        for index in range(len(whole.type)):
            yield from _leaves(select(whole, index))
    else:
        yield whole


def _nested(type_: Type, leaves: Iterator[Expression]) -> Expression:
    if isinstance(type_, StructType):
        return Struct(tuple([_nested(child, leaves) for child in type_]), type_)
    return next(leaves)
