"""The operators, as users call them while a federated computation is traced.

Each turns its Python arguments into expressions, and leaves the typing rule to the intrinsic.
A struct of placed values is zipped wherever one placed value is expected.
"""

from collections.abc import Callable, Sequence
from typing import Any

from fedweave.errors import FedweaveTypeError
from fedweave.ir import aggregations, placements, secure, sequences
from fedweave.ir.expressions import Expression, Tuple, select, signature
from fedweave.ir.operator import Operator
from fedweave.language.coercion import adapted, fit, function, lift, name_of, symbols_in, zipped
from fedweave.language.decorators import Function
from fedweave.language.tracer import bind, has_type, require_tracing, trace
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
    """Places an unplaced value at the server, or at every client.

    Type rule: `T -> T@SERVER`, or `T -> T@CLIENTS`.

    Args:
        value: A constant, an unplaced `Value`, or a container of them.
        placement: `fw.SERVER` or `fw.CLIENTS`.

    Returns:
        The placed value, which is the same at every client.

    Examples:
        >>> start = fw.federated_computation(lambda: fw.federated_value(0.0, fw.SERVER))
        >>> print(start.type_signature)
        ( -> float32@SERVER)
    """
    return _call(placements.VALUE, _operand(value), options=[placement])


def federated_eval(fn: Function, placement: Placement) -> Value:
    """Calls a function of no argument at the server, or at each client.

    Type rule: `( -> T) -> T@SERVER`, or `( -> T) -> {T}@CLIENTS`.

    Args:
        fn: A local computation, or a JAX function, of no argument.
        placement: `fw.SERVER` or `fw.CLIENTS`.

    Returns:
        The function's result, at that placement.
    """
    return _call(placements.EVAL, function(fn, None, "federated_eval: fn"), options=[placement])


def federated_broadcast(value: Any) -> Value:
    """Sends a value from the server to every client.

    Type rule: `T@SERVER -> T@CLIENTS`.

    Args:
        value: A value at the server, or a struct of them.

    Returns:
        The same value at every client.

    Examples:
        >>> @fw.federated_computation("int32@SERVER", "{int32}@CLIENTS")
        ... def shifted(offset, values):
        ...     return values + fw.federated_broadcast(offset)
        >>> print(*shifted(10, [1, 2, 3]))
        11 12 13
    """
    return _call(placements.BROADCAST, _placed(value))


def federated_map(fn: Function, value: Any) -> Value:
    """Applies a function where a value is: at the server, or at each client. Nothing is sent.

    Type rule: `<(T -> U),{T}@CLIENTS> -> {U}@CLIENTS`, or `<(T -> U),T@SERVER> -> U@SERVER`.

    Args:
        fn: A computation on unplaced values. A plain function is traced as JAX or, if its argument
            holds a sequence, as a federated computation.
        value: A placed value. For a function of several parameters, a tuple or a dict of values at
            one placement.

    Returns:
        The function's results, at the same placement.

    Examples:
        >>> @fw.federated_computation("{int32}@CLIENTS", "{int32}@CLIENTS")
        ... def areas(widths, heights):
        ...     return fw.federated_map(lambda w, h: w * h, (widths, heights))
        >>> print(*areas([2, 3], [5, 7]))
        10 21
    """
    return _map(placements.MAP, fn, _placed(value))


def federated_map_all_equal(fn: Function, value: Any) -> Value:
    """Applies a function to a value that is the same at every client, and keeps that in its type.

    Type rule: `<(T -> U),T@CLIENTS> -> U@CLIENTS`.

    Args:
        fn: A function, as for `federated_map`.
        value: An all-equal placed value, such as a broadcast, or a struct of them.

    Returns:
        The function's result, which is all-equal too.
    """
    return _map(placements.MAP_ALL_EQUAL, fn, zipped(_operand(value), all_equal=True))


def federated_zip(value: Any) -> Value:
    """Turns a struct of values at one placement into one placed struct.

    Type rule: `<{T}@CLIENTS,{U}@CLIENTS> -> {<T,U>}@CLIENTS`, and likewise at the server. The
    other operators do this themselves wherever they expect one placed value.

    Args:
        value: A struct, nested to any depth, of values at the same placement.

    Returns:
        One placed struct, with the same names and containers.

    Examples:
        >>> pair = fw.federated_computation(fw.federated_zip, "<a=int32@SERVER,b=bool@SERVER>")
        >>> print(pair.type_signature.result)
        <a=int32,b=bool>@SERVER
    """
    return _call(placements.ZIP, _operand(value))


def federated_client_index() -> Value:
    """Gives each client its position in the cohort.

    Type rule: `( -> {int32}@CLIENTS)`.

    Returns:
        0 at the first client, 1 at the second, and so on. It does not identify a client from one
            round to the next.
    """
    return _call(placements.CLIENT_INDEX)


def federated_entropy(placement: Placement, shape: Sequence[int] = (2,)) -> Value:
    """Draws fresh random bits at the server, or at each client.

    Type rule: `( -> uint32[shape]@SERVER)`, or `( -> {uint32[shape]}@CLIENTS)`. The bits come from
    the operating system, unless `fw.using` gives a seed.

    Args:
        placement: `fw.SERVER` or `fw.CLIENTS`.
        shape: The shape of each draw. The default is what `jax.random.wrap_key_data` takes.

    Returns:
        Random `uint32` values, drawn anew at each call and for each client.
    """
    return _call(placements.ENTROPY, options=[placement, TensorType("uint32", shape).shape])


def federated_sum(value: Any) -> Value:
    """Adds up the clients' values at the server.

    Type rule: `{T}@CLIENTS -> T@SERVER`. When it runs, an integer total that does not fit its
    dtype raises an error, rather than wrapping around.

    Args:
        value: A numeric array at the clients, or a struct of them.

    Returns:
        The elementwise total, which is zero if there are no clients.

    Examples:
        >>> @fw.federated_computation("{int32[2]}@CLIENTS")
        ... def total(counts):
        ...     return fw.federated_sum(counts)
        >>> print(total([[1, 2], [10, 20]]))
        [11 22]
    """
    return _call(aggregations.SUM, _placed(value))


def federated_mean(value: Any, weight: Any = None) -> Value:
    """Averages the clients' values at the server.

    Type rule: `{T}@CLIENTS -> T@SERVER`. When it runs, a total weight of zero, or a cohort with no
    clients, raises an error.

    Args:
        value: A floating-point array at the clients, or a struct of them.
        weight: One number at each client, such as its number of examples. By default, every client
            counts the same.

    Returns:
        The elementwise weighted mean.

    Examples:
        >>> @fw.federated_computation("{float32}@CLIENTS", "{int32}@CLIENTS")
        ... def pooled(means, counts):
        ...     return fw.federated_mean(means, weight=counts)
        >>> print(pooled([1.0, 5.0], [3, 1]))
        2.0
    """
    if weight is None:
        placed = _placed(value)
        aggregations.MEAN.member("value", placed.type)  # or a pair would pass for value and weight
        return _call(aggregations.MEAN, placed)
    return _call(aggregations.MEAN, _placed(value), _placed(weight))


def federated_min(value: Any) -> Value:
    """Takes the minimum of the clients' values at the server.

    Type rule: `{T}@CLIENTS -> T@SERVER`. When it runs, a cohort with no clients raises an error.

    Args:
        value: An array of real numbers at the clients, or a struct of them.

    Returns:
        The elementwise minimum.
    """
    return _call(aggregations.MIN, _placed(value))


def federated_max(value: Any) -> Value:
    """Takes the maximum of the clients' values at the server.

    Type rule: `{T}@CLIENTS -> T@SERVER`. When it runs, a cohort with no clients raises an error.

    Args:
        value: An array of real numbers at the clients, or a struct of them.

    Returns:
        The elementwise maximum.
    """
    return _call(aggregations.MAX, _placed(value))


def federated_aggregate(
    value: Any, zero: Any, accumulate: Function, merge: Function, report: Function
) -> Value:
    """Aggregates the clients' values with functions of your own.

    Type rule: `<{T}@CLIENTS,U,(<U,T> -> U),(<U,U> -> U),(U -> R)> -> R@SERVER`. The backend
    divides the clients into groups as it likes, accumulates each group from `zero`, merges the
    groups' results, and reports once.

    Args:
        value: A value at the clients.
        zero: The unplaced accumulator of a group with no clients.
        accumulate: `(accumulator, client's value) -> accumulator`.
        merge: `(accumulator, accumulator) -> accumulator`. It must be associative, with `zero` as
            its identity, or the result depends on the groups.
        report: `accumulator -> result`.

    Returns:
        What `report` gives, at the server.

    Examples:
        >>> @fw.federated_computation("{float32}@CLIENTS")
        ... def norm(values):
        ...     return fw.federated_aggregate(
        ...         values, 0.0, lambda a, x: a + x**2, lambda a, b: a + b, lambda a: jnp.sqrt(a)
        ...     )
        >>> print(norm([3.0, 4.0]))
        5.0
    """
    operator, placed = aggregations.AGGREGATE, _placed(value)
    member, name = operator.member("value", placed.type), operator.name
    start, step, carry = _fold(name, zero, "accumulate", accumulate, member)
    join = function(merge, StructType([carry, carry]), f"{name}: merge", carry)
    return _call(operator, placed, start, step, join, function(report, carry, f"{name}: report"))


def federated_collect(value: Any) -> Value:
    """Sends every client's own value to the server, with no aggregation to hide it.

    Type rule: `{T}@CLIENTS -> T*@SERVER`.

    Args:
        value: A value at the clients.

    Returns:
        A sequence of the clients' values, in the cohort's order.
    """
    return _call(aggregations.COLLECT, _placed(value))


def federated_secure_sum(value: Any, max_input: Any) -> Value:
    """Adds up bounded integers by secure aggregation, so that the server sees only the total.

    Type rule: `{T}@CLIENTS -> T@SERVER`. The cryptography runs only at real sites, and a
    simulation applies the same bounds. A value outside them raises an error when it runs.

    Args:
        value: An array of integers in `[0, max_input]` at the clients, or a struct of them.
        max_input: One unplaced integer, or a struct with one for each array of `value`.

    Returns:
        The elementwise total.

    Examples:
        >>> @fw.federated_computation("{int32}@CLIENTS")
        ... def cases(counts):
        ...     return fw.federated_secure_sum(counts, max_input=100)
        >>> print(cases([12, 30]))
        42
    """
    return _secure(secure.SECURE_SUM, value, max_input)


def federated_secure_sum_bitwidth(value: Any, bitwidth: Any) -> Value:
    """Like `federated_secure_sum`, with the bound given as a number of bits.

    Type rule: `{T}@CLIENTS -> T@SERVER`.

    Args:
        value: An array of integers in `[0, 2**bitwidth - 1]` at the clients, or a struct of them.
        bitwidth: One unplaced integer of at most 64, or a struct with one for each array of
            `value`. It bounds each client's value, and the total may be wider.

    Returns:
        The elementwise total.
    """
    return _secure(secure.SECURE_SUM_BITWIDTH, value, bitwidth)


def federated_secure_modular_sum(value: Any, modulus: Any) -> Value:
    """Like `federated_secure_sum`, but any integers are allowed, and the total wraps around.

    Type rule: `{T}@CLIENTS -> T@SERVER`.

    Args:
        value: An array of integers at the clients, or a struct of them.
        modulus: One unplaced positive integer, or a struct with one for each array of `value`.
            `modulus - 1` must fit the array's dtype.

    Returns:
        The elementwise total modulo `modulus`, in `[0, modulus)`.
    """
    return _secure(secure.SECURE_MODULAR_SUM, value, modulus)


def federated_select(keys: Any, max_key: Any, table: Any, fn: Function) -> Value:
    """Gives each client the parts of a server's table that its keys select.

    Type rule: `<{int32[n]}@CLIENTS,int32@SERVER,T@SERVER,(<T,int32> -> U)> -> {U*}@CLIENTS`. The
    whole table is broadcast, so no key leaves its client, and no download is saved.

    Args:
        keys: An `int32` vector of fixed length at each client.
        max_key: An `int32` at the server. A key outside `[0, max_key)` raises an error.
        table: Any value at the server.
        fn: `(table, key) -> part`.

    Returns:
        At each client, the sequence of `fn(table, key)` for its keys.
    """
    operator, placed = sequences.SELECT, _placed(table)
    lookup = StructType([operator.member("table", placed.type, SERVER), "int32"])
    find = function(fn, lookup, "federated_select: fn")
    return _call(operator, _placed(keys), _placed(max_key), placed, find)


def sequence_map(fn: Function, value: Any) -> Value:
    """Applies a function to each element of a sequence.

    Type rule: `<(T -> U),T*> -> U*`.

    Args:
        fn: A function of one element, as for `federated_map`.
        value: A sequence: unplaced, at the server, or at each client.

    Returns:
        The sequence of results, at the same placement.
    """

    def local(sequence: Expression) -> Expression:
        element = sequences.SEQUENCE_MAP.element(sequence.type)
        return bind(sequences.SEQUENCE_MAP(function(fn, element, "sequence_map: fn"), sequence))

    return _wherever(local, _operand(value))


def sequence_reduce(value: Any, zero: Any, op: Function) -> Value:
    """Folds a sequence from its first element to its last, as a loop over a client's batches does.

    Type rule: `<T*,U,(<U,T> -> U)> -> U`.

    Args:
        value: A sequence: unplaced, at the server, or at each client.
        zero: The initial accumulator: unplaced, or placed where the sequence is.
        op: `(accumulator, element) -> accumulator`.

    Returns:
        The last accumulator, at the sequence's placement. For an empty sequence, that is `zero`.

    Examples:
        >>> @fw.federated_computation("{int32*}@CLIENTS")
        ... def products(sequences):
        ...     return fw.sequence_reduce(sequences, 1, lambda product, x: product * x)
        >>> print(*products([[2, 3, 4], [10], []]))
        24 10 1
    """

    def local(sequence: Expression, start: Any = zero) -> Expression:
        operator = sequences.SEQUENCE_REDUCE
        start, step, _ = _fold(operator.name, start, "op", op, operator.element(sequence.type))
        return bind(operator(sequence, start, step))

    sequence = _operand(value)
    if isinstance(sequence.type, FederatedType) and _is_placed(zero):
        both = zipped(Tuple((sequence, lift(zero, "zero"))))
        return _wherever(lambda pair: local(select(pair, 0), Value(select(pair, 1))), both)
    return _wherever(local, sequence)


def sequence_sum(value: Any) -> Value:
    """Adds up the elements of a sequence.

    Type rule: `T* -> T`.

    Args:
        value: A sequence of numeric arrays, or of structs of them: unplaced, at the server, or at
            each client.

    Returns:
        The elementwise total, at the sequence's placement. It is zero for an empty sequence.
    """
    return _wherever(lambda sequence: bind(sequences.SEQUENCE_SUM(sequence)), _operand(value))


def sequence_stack(value: Any) -> Value:
    """Stacks the elements of a sequence into arrays, with a row for each element.

    Type rule: `T* -> T`, with a leading `?` added to each array's shape.

    Args:
        value: A sequence whose arrays have known shapes and hold no text: unplaced, at the server,
            or at each client.

    Returns:
        The stacked arrays, at the sequence's placement.

    Examples:
        >>> @fw.federated_computation("{float32}@CLIENTS")
        ... def side_by_side(values):
        ...     return fw.sequence_stack(fw.federated_collect(values))
        >>> print(side_by_side.type_signature.result, side_by_side([1.0, 2.0]))
        float32[?]@SERVER [1. 2.]
    """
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


def _map(operator: Operator, fn: Function, placed: Expression) -> Value:
    if not isinstance(placed.type, FederatedType):
        advice = "An unplaced value needs no map: call the function on it."
        operator.refuse("value", "a placed value", placed.type, advice)
    return _call(operator, function(fn, placed.type.member, f"{operator.name}: fn"), placed)


def _wherever(local: Callable[[Expression], Expression], value: Expression) -> Value:
    if isinstance(value.type, FederatedType):
        return _call(placements.MAP, trace(value.type.member, local), value)
    return Value(local(value))


def _fold(
    name: str, zero: Any, role: str, op: Function, element: Type
) -> tuple[Expression, Expression, Type]:
    """The zero, the step and the type that they carry."""
    path = f"{name}: {role}"
    declared = op.type_signature if has_type(op) else None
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
        return Tuple(tuple(_bounds(part, child, path) for part, child in pairs))
    return lift(given, path)
