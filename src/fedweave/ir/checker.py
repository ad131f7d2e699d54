"""Verifies an expression that did not come straight from tracing."""

from fedweave.errors import FedweaveError, FedweaveTypeError
from fedweave.ir.expressions import (
    Block,
    Call,
    Expression,
    Intrinsic,
    Lambda,
    Literal,
    Variable,
    signature,
    walk,
)
from fedweave.ir.intrinsics import OPERATORS
from fedweave.ir.placements import CLIENT_INDEX, ENTROPY
from fedweave.types import infer_type, require_assignable


def check(root: Expression) -> None:
    """Raises unless `root` is closed and well typed, and binds each variable once, before use."""
    if root.free:
        raise FedweaveTypeError("The program uses a variable that nothing binds.")
    bound: list[Variable] = []
    for expression in walk(root):
        match expression:
            case Lambda(parameter, body):
                bound += [parameter] if parameter else []
                require_assignable(signature(expression).result, body.type, "a function's result")
            case Block(bindings):
                bound += [variable for variable, _ in bindings]
                _check_bindings(expression)
            case Call():
                _check_call(expression)
            case Literal():
                require_assignable(expression.type, infer_type(expression.value), "a constant")
            case Intrinsic():
                _check_intrinsic(expression)
    if len(set(bound)) < len(bound):
        raise FedweaveTypeError("The program binds a variable twice.")


def _check_bindings(block: Block) -> None:
    later = {variable for variable, _ in block.bindings}
    for variable, value in block.bindings:
        if value.free & later:
            raise FedweaveTypeError("The program uses a variable before it is bound.")
        require_assignable(variable.type, value.type, "a variable")
        later.discard(variable)


def _check_call(call: Call) -> None:
    parameter = signature(call.function).parameter
    if parameter is not None and call.argument is not None:
        require_assignable(parameter, call.argument.type, "a call's argument")
    elif parameter or call.argument:
        found = call.argument.type if call.argument else "no argument"
        raise FedweaveTypeError(f"A function of type {call.function.type} is called with {found}.")


def _check_intrinsic(intrinsic: Intrinsic) -> None:
    name, parameter, options = intrinsic.name, intrinsic.declared.parameter, intrinsic.options
    if name not in OPERATORS:
        raise FedweaveTypeError(f"The program calls {name!r}, which is no operator.")
    if parameter and OPERATORS[name] in (CLIENT_INDEX, ENTROPY):
        raise FedweaveTypeError(f"{name} takes no argument, found {parameter}.")
    try:
        expected = OPERATORS[name].at(parameter, *options)
    except FedweaveError:
        raise
    except TypeError as error:
        raise FedweaveTypeError(f"{name} cannot have the options {options}.") from error
    if not expected.type.is_equivalent_to(intrinsic.type):
        raise FedweaveTypeError(f"{name} has type {expected.type}, not {intrinsic.type}.")
