"""The operators, as users call them while a federated computation is traced.

Each turns its Python arguments into expressions, and leaves the typing rule to the intrinsic.
A struct of placed values is zipped wherever one placed value is expected.
"""

from collections.abc import Callable, Sequence
from typing import Any

from fedweave.errors import FedweaveTypeError
from fedweave.ir import aggregations, placements, secure, sequences
from fedweave.ir.expressions import Expression, Struct, select, signature
from fedweave.ir.operator import Operator
from fedweave.language.coercion import adapted, fit, function, lift, name_of, symbols_in, zipped
from fedweave.language.tracer import Symbolic, bind, require_tracing, trace
from fedweave.language.value import Value
from fedweave.types import (
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    StructType,
    TensorType,
    Type,
    containers,
    values,
)


def federated_value(value: Any, placement: Placement) -> Value:
    """Places an unplaced value at the server, or at every client."""
    return _call(placements.VALUE, _operand(value), options=[placement])


def federated_eval(fn: Any, placement: Placement) -> Value:
    """Calls a function of no argument at the server, or at each client."""
    return _call(placements.EVAL, function(fn, None, "federated_eval: fn"), options=[placement])


def federated_broadcast(value: Any) -> Value:
    """Sends a value from the server to every client."""
    return _call(placements.BROADCAST, _placed(value))


def federated_map(fn: Any, value: Any) -> Value:
    """Applies `fn` where `value` is: at the server, or at each client."""
    return _map(placements.MAP, fn, _placed(value))


def federated_map_all_equal(fn: Any, value: Any) -> Value:
    """Applies `fn` to a value that is the same at every client, as the result then is."""
    return _map(placements.MAP_ALL_EQUAL, fn, zipped(_operand(value), all_equal=True))


def federated_zip(value: Any) -> Value:
    """Turns a struct of values at one placement into one placed struct."""
    return _call(placements.ZIP, _operand(value))


def federated_client_index() -> Value:
    """Each client's position in the cohort, from 0."""
    return _call(placements.CLIENT_INDEX)


def federated_entropy(placement: Placement, shape: Sequence[int] = (2,)) -> Value:
    """Fresh random `uint32` bits. The default shape is what `jax.random.wrap_key_data` takes."""
    return _call(placements.ENTROPY, options=[placement, TensorType("uint32", shape).shape])


def federated_sum(value: Any) -> Value:
    """The total over the clients: zero if there are none. An integer overflow raises."""
    return _call(aggregations.SUM, _placed(value))


def federated_mean(value: Any, weight: Any = None) -> Value:
    """The mean over the clients, by `weight` if it is given. With no total weight, it raises."""
    if weight is None:
        placed = _placed(value)
        aggregations.MEAN.member("value", placed.type)  # or a pair would pass for value and weight
        return _call(aggregations.MEAN, placed)
    return _call(aggregations.MEAN, _placed(value), _placed(weight))


def federated_min(value: Any) -> Value:
    """The elementwise minimum over the clients. With none, it raises."""
    return _call(aggregations.MIN, _placed(value))


def federated_max(value: Any) -> Value:
    """The elementwise maximum over the clients. With none, it raises."""
    return _call(aggregations.MAX, _placed(value))


def federated_aggregate(value: Any, zero: Any, accumulate: Any, merge: Any, report: Any) -> Value:
    """Folds the clients' values: `accumulate` in groups from `zero`, then `merge`, then `report`.

    The backend chooses the groups, so `merge` must be associative, with `zero` as its identity.
    """
    operator, placed = aggregations.AGGREGATE, _placed(value)
    member, name = operator.member("value", placed.type), operator.name
    start, step, carry = _fold(name, zero, "accumulate", accumulate, member)
    join = function(merge, StructType([carry, carry]), f"{name}: merge", carry)
    return _call(operator, placed, start, step, join, function(report, carry, f"{name}: report"))


def federated_collect(value: Any) -> Value:
    """Gives the server every client's raw value, as a sequence in the cohort's order."""
    return _call(aggregations.COLLECT, _placed(value))


def federated_secure_sum(value: Any, max_input: Any) -> Value:
    """A sum that hides its terms: integers in `[0, max_input]`. Any other raises."""
    return _secure(secure.SECURE_SUM, value, max_input)


def federated_secure_sum_bitwidth(value: Any, bitwidth: Any) -> Value:
    """A sum that hides its terms: integers in `[0, 2**bitwidth - 1]`. Any other raises."""
    return _secure(secure.SECURE_SUM_BITWIDTH, value, bitwidth)


def federated_secure_modular_sum(value: Any, modulus: Any) -> Value:
    """A sum of integers that hides its terms, and wraps into `[0, modulus)`."""
    return _secure(secure.SECURE_MODULAR_SUM, value, modulus)


def federated_select(keys: Any, max_key: Any, table: Any, fn: Any) -> Value:
    """Gives each client the sequence of `fn(table, key)` for its keys, each below `max_key`."""
    operator, placed = sequences.SELECT, _placed(table)
    lookup = StructType([operator.member("table", placed.type, SERVER), "int32"])
    find = function(fn, lookup, "federated_select: fn")
    return _call(operator, _placed(keys), _placed(max_key), placed, find)


def sequence_map(fn: Any, value: Any) -> Value:
    """Applies `fn` to each element of a sequence, placed or not."""

    def local(sequence: Expression) -> Expression:
        element = sequences.SEQUENCE_MAP.element(sequence.type)
        return bind(sequences.SEQUENCE_MAP(function(fn, element, "sequence_map: fn"), sequence))

    return _wherever(local, _operand(value))


def sequence_reduce(value: Any, zero: Any, op: Any) -> Value:
    """Folds a sequence, placed or not, with `op(carry, element)` from `zero`."""

    def local(sequence: Expression, start: Any = zero) -> Expression:
        operator = sequences.SEQUENCE_REDUCE
        start, step, _ = _fold(operator.name, start, "op", op, operator.element(sequence.type))
        return bind(operator(sequence, start, step))

    sequence = _operand(value)
    if isinstance(sequence.type, FederatedType) and _is_placed(zero):
        both = zipped(Struct((sequence, lift(zero, "zero"))))
        return _wherever(lambda pair: local(select(pair, 0), Value(select(pair, 1))), both)
    return _wherever(local, sequence)


def sequence_sum(value: Any) -> Value:
    """The total of a sequence's elements, placed or not."""
    return _wherever(lambda sequence: bind(sequences.SEQUENCE_SUM(sequence)), _operand(value))


def sequence_stack(value: Any) -> Value:
    """A sequence's elements, placed or not, as arrays with a leading `?`: a row for each."""
    return _wherever(lambda sequence: bind(sequences.STACK(sequence)), _operand(value))


def _call(operator: Operator, *arguments: Expression, options: Sequence[Any] = ()) -> Value:
    return Value(bind(operator(*arguments, options=options)))


def _operand(value: Any) -> Expression:
    require_tracing()  # first, or data given by mistake would be blamed for its type
    if callable(value) and not isinstance(value, Value) and containers.unpack(value) is None:
        raise FedweaveTypeError(
            f"value: expected data, found the function {name_of(value)}. "
            "Check the order of the operator's arguments."
        )
    return lift(value)


def _placed(value: Any) -> Expression:
    return zipped(_operand(value))


def _is_placed(value: Any) -> bool:
    return any(FederatedType in part.type_signature.kinds for part in symbols_in(value))


def _map(operator: Operator, fn: Any, placed: Expression) -> Value:
    if not isinstance(placed.type, FederatedType):
        advice = "An unplaced value needs no map: call the function on it."
        operator.refuse("value", "a placed value", placed.type, advice)
    return _call(operator, function(fn, placed.type.member, f"{operator.name}: fn"), placed)


def _wherever(local: Callable[[Expression], Expression], value: Expression) -> Value:
    if isinstance(value.type, FederatedType):
        return _call(placements.MAP, trace(value.type.member, local), value)
    return Value(local(value))


def _fold(
    name: str, zero: Any, role: str, op: Any, element: Type
) -> tuple[Expression, Expression, Type]:
    """The zero, the step and the type that they carry."""
    path = f"{name}: {role}"
    declared = op.type_signature if isinstance(op, Symbolic) else None
    match declared:
        case FunctionType(StructType([(_, carry), _])):
            start, step = fit(zero, carry, f"{name}: zero"), lift(op)
        case _:
            start = lift(zero, f"{name}: zero")
            step = function(op, StructType([carry := start.type, element]), path)
            result = signature(step).result
            if result.is_assignable_from(carry) and not carry.is_assignable_from(result):
                step = function(op, StructType([carry := result, element]), path)
    return start, adapted(step, StructType([carry, element]), path, carry), carry


def _secure(operator: secure.SecureSum, value: Any, parameter: Any) -> Value:
    placed = _placed(value)
    member = operator.member("value", placed.type)
    return _call(operator, placed, _bounds(parameter, member, operator.parameter))


def _bounds(given: Any, member: Type, path: str) -> Expression:
    """A secure sum's parameter, in the order of the value's fields. Python's ints may be large."""
    if isinstance(given, int) and not isinstance(given, bool):
        return fit(given, TensorType("int64" if given < 2**63 else "uint64"), path)
    if isinstance(given, Value) and isinstance(own := given.type_signature, StructType):
        given = containers.pack(None, own.names, list(given))
    if isinstance(member, StructType) and containers.unpack(given) is not None:
        pairs = zip(values.fields(given, member, path), member, strict=True)
        return Struct(tuple(_bounds(part, child, path) for part, child in pairs))
    return lift(given, path)
