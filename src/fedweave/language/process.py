"""Processes: a state, and a computation that advances it by a round."""

from collections.abc import Callable
from typing import Any

from fedweave.errors import FedweaveTypeError
from fedweave.language.coercion import convert
from fedweave.language.computation import Computation
from fedweave.language.tracer import trace
from fedweave.types import StructType, Type


class IterativeProcess:
    """`state = initialize()`, and then `next(state, ...)` gives the next state, alone or first."""

    initialize_client: Computation | None = None
    # For the training loop to evaluate, and to account for. Neither is saved.
    model: Any = None
    aggregator: Any = None

    def __init__(self, initialize: Computation, next: Computation) -> None:
        self.initialize = require_computation("initialize", initialize)
        self.next = require_computation("next", next)
        first, step = initialize.type_signature, next.type_signature
        if first.parameter is not None:
            raise FedweaveTypeError(f"initialize must take no argument, found {first}.")
        if step.parameter is None:
            raise FedweaveTypeError(f"next must take the state, found {step}.")
        taken = _whole_or_first(step.parameter, first.result, lambda part: fits(part, first.result))
        require_fit(taken, first.result, "next's state, as initialize gives it")
        given = _whole_or_first(step.result, taken, lambda part: fits(taken, part))
        require_fit(taken, given, "next's state, as next gives it")
        self.state_type = taken

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.next.type_signature}>"


def require_computation(role: str, given: Any) -> Computation:
    if not isinstance(given, Computation):
        raise FedweaveTypeError(
            f"{role} must be a computation with declared types, found {given!r}. "
            "Decorate it, as in @fw.federated_computation(state_type, data_type)."
        )
    return given


def require_fit(target: Type, source: Type, path: str) -> None:
    """Raises unless a result of type `source` can be passed for `target`."""
    trace(source, lambda value: convert(value, target, path))


def fits(target: Type, source: Type) -> bool:
    try:
        require_fit(target, source, "")
    except FedweaveTypeError:
        return False
    return True


def _whole_or_first(type_: Type, state: Type, is_state: Callable[[Type], bool]) -> Type:
    """The part of `type_` that is the state or, if neither is, that was more likely meant to be."""
    choices = [type_, *(type_.children[:1] if isinstance(type_, StructType) else ())]
    nearest = min(choices[::-1], key=lambda part: abs(len(part.leaves) - len(state.leaves)))
    return next(filter(is_state, choices), nearest)
