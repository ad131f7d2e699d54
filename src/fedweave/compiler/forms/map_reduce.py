"""The MapReduce form: a round of one phase, as unplaced parts that any system can schedule."""

import dataclasses
from typing import Any

from fedweave.compiler.computations import named
from fedweave.compiler.forms import draws
from fedweave.errors import FedweaveTypeError
from fedweave.ir.secure import SECURE_MODULAR_SUM, SECURE_SUM, SECURE_SUM_BITWIDTH
from fedweave.language import operators
from fedweave.language.coercion import fit, function, lift, mapped, zipped
from fedweave.language.computation import Computation
from fedweave.language.decorators import federated_computation
from fedweave.language.process import IterativeProcess, expression_of, fits, require_computation
from fedweave.language.tracer import trace
from fedweave.language.value import Value
from fedweave.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    Struct,
    StructType,
    Type,
    at_clients,
    at_server,
    containers,
)

# For each field that `secure` may have: the part that gives its parameters, and its operator.
SECURE_FIELDS = {
    SECURE_SUM.parameter: ("secure_sum_max_input", operators.federated_secure_sum),
    SECURE_SUM_BITWIDTH.parameter: ("secure_sum_bitwidth", operators.federated_secure_sum_bitwidth),
    SECURE_MODULAR_SUM.parameter: (
        "secure_modular_sum_modulus",
        operators.federated_secure_modular_sum,
    ),
}

_NOTHING = federated_computation(lambda: ())


@dataclasses.dataclass(frozen=True)
class MapReduceForm:
    """A round of one phase, as unplaced parts that any system can schedule.

    Each client computes `plain, secure = work(data, prepare(state))`. The `plain` values are
    folded with `zero`, `accumulate` and `merge`, in any grouping, and the `secure` ones are summed.
    Then `state, output = update(state, (report(folded), summed))`.

    `to_map_reduce_form` gives one. One that is built by hand checks that its parts fit. A part
    that needs entropy or the client index takes one more argument, a struct such as
    `<entropy_0=uint32[2],client_index=int32>`.

    Args:
        initialize: Gives the initial state.
        prepare: From the state to what is broadcast.
        work: From a client's data and the broadcast to the pair `plain, secure`. `secure` has a
            field `max_input`, `bitwidth` or `modulus` for each kind of secure sum in use.
        zero: Gives the accumulator of no clients.
        accumulate: Adds one client's `plain` value to an accumulator.
        merge: Joins two accumulators.
        report: From the final accumulator to what `update` receives.
        update: From the state and the pair of aggregates to the next state and the output.
        secure_sum_max_input: Gives the bound of each tensor in the field `max_input`.
        secure_sum_bitwidth: Gives the bit width of each tensor in the field `bitwidth`.
        secure_modular_sum_modulus: Gives the modulus of each tensor in the field `modulus`.
        server_state_label: The name of the first parameter of the process's `next`.
        client_data_label: The name of its second.

    Raises:
        TypeError: If a part has placements, or the parts do not fit together.
    """

    initialize: Computation
    prepare: Computation
    work: Computation
    zero: Computation
    accumulate: Computation
    merge: Computation
    report: Computation
    update: Computation
    secure_sum_max_input: Computation = _NOTHING
    secure_sum_bitwidth: Computation = _NOTHING
    secure_modular_sum_modulus: Computation = _NOTHING
    server_state_label: str | None = "server_state"
    client_data_label: str | None = "client_data"
    _signature: FunctionType | None = dataclasses.field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        for name in (field.name for field in dataclasses.fields(self) if field.type is Computation):
            type_ = expression_of(require_computation(name, getattr(self, name))).type
            if FederatedType in type_.kinds:
                raise FedweaveTypeError(f"{name} must be unplaced, found {type_}.")
            if name.startswith(("zero", "secure_")) and len(type_.children) > 1:
                raise FedweaveTypeError(f"{name} must take no argument, found {type_}.")
        self.as_process()  # Tracing it checks that the parts fit together.

    def as_process(self) -> IterativeProcess:
        """Joins the parts again.

        Returns:
            A process whose `next` is `(state, data) -> (state, output)`. If the form was cut from
                a process, `next` has the signature that it had there.
        """
        type_ = self._signature
        if type_ is None or type_.parameter is None:
            state, data = _arguments("update", self.update)[0], _arguments("work", self.work)[0]
            labels = self.server_state_label, self.client_data_label
            parameter: Type = StructType(
                zip(labels, [at_server(state), at_clients(data)], strict=True)
            )
            step = trace(parameter, lambda both: lift(self._round(*Value(both))))
        else:
            step = trace(type_.parameter, lambda given: lift(self._as_written(Value(given), type_)))
        start = trace(None, lambda: lift(self._start(type_)))
        return IterativeProcess(named("initialize", start), named("next", step))

    def _start(self, type_: FunctionType | None) -> Any:
        taken = self.initialize.type_signature.parameter
        if taken is None:
            state = operators.federated_eval(self.initialize, SERVER)
        elif isinstance(taken, StructType) and draws.is_draws(taken):
            [[drawn]] = draws.draw(draws.placed(taken, at_clients=False))
            state = operators.federated_map(self.initialize, drawn)
        else:
            raise FedweaveTypeError(f"initialize must take no argument, found {taken}.")
        return state if type_ is None else _unzipped(state, state_and_data(type_)[0])

    def _as_written(self, given: Value, type_: FunctionType) -> Any:
        """A round with the signature of the process that this form came from."""
        state, data = state_and_data(type_)
        if data is None:
            both = (
                _zipped(given if state is type_.parameter else given[0], SERVER),
                _zipped((), CLIENTS),
            )
        else:
            both = _zipped(given[0], SERVER), _zipped(given[1], CLIENTS)
        result = self._round(*both)
        return _unzipped(result if has_output(type_) else result[0], type_.result)

    def _round(self, state: Value, data: Value) -> tuple[Value, Value]:
        for_prepare, for_work, for_update = draws.draw(*(
            draws.placed(draws.taken_by(part.type_signature.parameter, usual), part is self.work)
            for part, usual in ((self.prepare, 1), (self.work, 2), (self.update, 2))
        ))  # fmt: skip
        prepared = _map("prepare", self.prepare, (state, *for_prepare) if for_prepare else state)
        received = operators.federated_broadcast(prepared)
        plain, secure = _pair("work", _map("work", self.work, (data, received, *for_work)))
        folded = operators.federated_aggregate(
            plain, self.zero(), self.accumulate, self.merge, self.report
        )
        member = secure.type_signature.children[0]
        fields: Any = member.names if isinstance(member, StructType) else [None]
        if not set(fields) <= set(SECURE_FIELDS):
            raise FedweaveTypeError(
                f"work's secure result may have only the fields {[*SECURE_FIELDS]}, "
                f"found {secure.type_signature}."
            )
        summed = Struct(
            (name, SECURE_FIELDS[name][1](secure[name], getattr(self, SECURE_FIELDS[name][0])()))
            for name in fields
        )
        new, output = _pair(
            "update", _map("update", self.update, (state, (folded, summed), *for_update))
        )
        return Value(fit(new, state.type_signature, "update's state")), output


def state_and_data(type_: FunctionType) -> tuple[Type, Type | None]:
    """The types of the state and, if there is any, of the clients' data that `next` takes."""
    parameter: Any = type_.parameter
    if isinstance(parameter, StructType) and len(parameter) == 2 and not only_at(parameter, SERVER):
        return parameter[0], parameter[1]
    return parameter, None


def has_output(type_: FunctionType) -> bool:
    result, state = type_.result, state_and_data(type_)[0]
    return isinstance(result, StructType) and len(result) == 2 and not fits(state, result)


def only_at(type_: Type, placement: Placement) -> bool:
    if isinstance(type_, StructType):
        return all(only_at(child, placement) for child in type_)
    return isinstance(type_, FederatedType) and type_.placement is placement


def _arguments(name: str, part: Computation) -> StructType:
    parameter = part.type_signature.parameter
    if (
        not isinstance(parameter, StructType)
        or len(parameter) - bool(len(draws.taken_by(parameter, 2))) != 2
    ):
        raise FedweaveTypeError(f"{name} must take two arguments, found {part.type_signature}.")
    return parameter


def _map(name: str, part: Computation, argument: Any) -> Value:
    placed = zipped(lift(argument))
    return Value(mapped(function(part, placed.type.children[0], name), placed))


def _pair(name: str, result: Value) -> tuple[Value, Value]:
    member = result.type_signature.children[0]
    if not isinstance(member, StructType) or len(member) != 2:
        raise FedweaveTypeError(f"{name} must give a pair, found {member}.")
    return result[0], result[1]


def _zipped(value: Any, placement: Placement) -> Value:
    given = lift(value)
    if FederatedType not in given.type.kinds:
        return operators.federated_value(value, placement)
    return Value(zipped(given))


def _unzipped(value: Any, type_: Type) -> Any:
    """`value`, placed as a whole or in parts, as the structs of placed values that `type_` has."""
    if isinstance(type_, StructType):
        parts = [_unzipped(part, child) for part, child in zip(value, type_, strict=True)]
        return containers.pack(type_.container, type_.names, parts)
    return value
