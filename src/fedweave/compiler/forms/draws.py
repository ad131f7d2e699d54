"""Entropy and the client index, as an argument of the parts of a form.

Two parts may both compute what both need, which is sound for all but a draw. So whoever runs the
parts makes the draws.

That argument is a struct. `entropy_N` is the program's N-th draw, and has the same bits in every
part that takes it; `client_index` is the position in the whole cohort. The names alone tell the
way back, so a form that was built by hand has one too.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from fedweave.compiler.computations import traced
from fedweave.errors import FedweaveTypeError
from fedweave.language.computation import Computation
from fedweave.language.operators import federated_client_index, federated_entropy
from fedweave.language.value import Value
from fedweave.types import CLIENTS, SERVER, FederatedType, Struct, StructType, TensorType, Type

ORIGINAL = "original_arg"
ARGUMENT = "draws"
CLIENT_INDEX = "client_index"

_ENTROPY = re.compile(r"entropy_(0|[1-9]\d{0,5})")


def entropy_name(number: int) -> str:
    return f"entropy_{number}"


def is_draws(type_: Type) -> bool:
    return (
        isinstance(type_, StructType)
        and len(type_) > 0
        and all(name == CLIENT_INDEX or _ENTROPY.fullmatch(name or "") for name in type_.names)
    )


def taken_by(parameter: Type | None, usual: int) -> StructType:
    """The draws that a part takes after its `usual` number of arguments, if it takes any."""
    if isinstance(parameter, StructType) and len(parameter) == usual + 1:
        last = parameter[usual]
        if isinstance(last, StructType) and is_draws(last):
            return last
    return StructType([])


def draw(*wanted: StructType) -> list[list[Struct]]:
    """Draws, in the current trace, what these structs of placed types name.

    For each it gives the arguments to add to a call: that struct, or none if it is empty.
    """
    types = dict(field for struct in wanted for field in struct.elements)
    found: dict[Any, Value] = {}
    numbers = [int(match[1]) for name in types if (match := _ENTROPY.fullmatch(name or ""))]
    for name in map(entropy_name, range(max(numbers, default=-1) + 1)):
        # One that the program drew and never used is drawn again, for the others' numbers.
        match types.get(name, FederatedType("uint32[0]", SERVER)):
            case FederatedType(TensorType(_, shape), placement):
                found[name] = federated_entropy(placement, shape)  # type: ignore[arg-type]
            case other:
                raise FedweaveTypeError(f"{name} must be a placed uint32 tensor, found {other}.")
    if CLIENT_INDEX in types:
        found[CLIENT_INDEX] = federated_client_index()
    return [[Struct((n, found[n]) for n in own.names)] if len(own) else [] for own in wanted]


def placed(type_: Type, at_clients: bool) -> Any:
    """The type of a draw, or of a struct of them, with its placement."""
    if isinstance(type_, StructType):
        return type_.with_children(placed(child, at_clients) for child in type_)
    return FederatedType(type_, CLIENTS if at_clients else SERVER)


def of_half(half: Computation) -> StructType:
    """The draws that a part with placements takes, which come last and are named."""
    parameter = half.type_signature.parameter
    if isinstance(parameter, StructType) and parameter.names[-1:] == (ARGUMENT,):
        return taken_by(parameter, len(parameter) - 1)
    return StructType([])


def original_of(first: Computation) -> Type | None:
    """The parameter of the program that `first` is the first half of."""
    parameter: Any = first.type_signature.parameter
    if not len(of_half(first)):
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
    """The way back from two halves: `second` of what `between` makes of `first`."""

    def whole(*original: Value) -> Value:
        before, after = draw(of_half(first), of_half(second))
        middle = between(call_first(first, original, before))
        return call_second(second, [*original, middle, *after])

    return traced(name, original_of(first), whole)
