"""Entropy and the client index, as an argument of the parts of a form.

That argument is a struct. `entropy_N` is the program's N-th draw, and has the same bits in every
part that takes it; `client_index` is the position in the whole cohort. The names alone tell the
way back, so a form that was built by hand has one too.
"""

import re
from collections.abc import Iterable
from typing import Any

from fedweave.errors import FedweaveTypeError
from fedweave.language.operators import federated_client_index, federated_entropy
from fedweave.language.value import Value
from fedweave.types import CLIENTS, SERVER, FederatedType, Struct, StructType, TensorType, Type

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


def placed(draws: StructType, at_clients: bool) -> StructType:
    return draws.with_children(FederatedType(t, CLIENTS if at_clients else SERVER) for t in draws)


def argument(fields: Iterable[tuple[str, Type]], draws: StructType) -> StructType:
    """The parameter of a part: these fields, and then the draws if there are any."""
    return StructType([*fields, *([(ARGUMENT, draws)] if len(draws) else [])])
