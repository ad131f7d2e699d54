"""The operators on unplaced sequences, and `federated_select`, which gives each client one."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedweave.ir import totals
from fedweave.ir.evaluator import leaves_of, nest
from fedweave.ir.expressions import Call, Expression, Tuple, select
from fedweave.ir.operator import Operator, PerClient, World, function_of, kernel
from fedweave.ir.placements import BROADCAST, MAP, ZIP
from fedweave.types import (
    SERVER,
    Array,
    Leaves,
    SequenceType,
    StructType,
    TensorType,
    Type,
    at_clients,
    is_static,
    transform_type,
)

_KEY = TensorType("int32")


class _SequenceMap(Operator):
    def rule(self, argument: Type) -> Type:
        function, sequence = self.arguments(argument, 2)
        return SequenceType(self.result_of("fn", function, self.element(sequence)))

    def meaning(self, world: World, argument: Any) -> Any:
        function, sequence = argument
        element = world.intrinsic.declared.parameter[1].element  # type: ignore[index]
        return [leaves_of(world.apply(function, nest(element, leaves))) for leaves in sequence]


class _SequenceReduce(Operator):
    def rule(self, argument: Type) -> Type:
        sequence, zero, function = self.arguments(argument, 3)
        return self.carry_of("op", function, zero, self.element(sequence))

    def meaning(self, world: World, argument: Any) -> Any:
        sequence, carry, function = argument
        element = world.intrinsic.declared.parameter[0].element  # type: ignore[index]
        for leaves in sequence:
            carry = world.apply(function, (carry, nest(element, leaves)))
        return carry


class _SequenceSum(Operator):
    def rule(self, argument: Type) -> Type:
        totals.require(self, element := self.element(argument), totals.NUMBERS, "element")
        return element

    def meaning(self, world: World, argument: Any) -> Any:
        element = world.intrinsic.declared.result
        return totals.rounded(self.name, element, totals.exact_sums(element, argument), world.fail)

    def lower(self, argument: Expression) -> Expression:
        fold = totals.summing(self.name, argument.type.children[0])
        return Call(fold.report, SEQUENCE_REDUCE(argument, fold.zero, fold.accumulate))


class _SequenceStack(Operator):
    def rule(self, argument: Type) -> Type:
        if not is_static(element := self.element(argument)):
            self.refuse("element", "numbers of a known shape", element)
        return transform_type(
            element,
            lambda t: TensorType(t.dtype, (None, *t.shape)) if isinstance(t, TensorType) else t,
        )

    def meaning(self, world: World, argument: Any) -> Any:
        result = world.intrinsic.declared.result
        return nest(result, stacked(result.leaves, argument))


def stacked(columns: Sequence[Any], sequence: Iterable[Leaves]) -> list[Array]:
    """An array of each of these types, with a row for each element."""
    elements = list(sequence)
    return [
        np.array([own[i] for own in elements], t.dtype).reshape(len(elements), *t.shape[1:])
        for i, t in enumerate(columns)
    ]


class _SequenceUnstack(Operator):
    """The rows of a tensor, as a sequence. Only lowerings use it."""

    def rule(self, argument: Type) -> Type:
        if not isinstance(argument, TensorType) or not argument.shape or None in argument.shape:
            self.refuse("value", "a tensor with a known number of rows", argument)
        return SequenceType(TensorType(argument.dtype, argument.shape[1:]))

    def meaning(self, world: World, argument: Any) -> Any:
        return [[row] for row in argument]


class _FederatedSelect(Operator):
    """The table is broadcast and each client looks up its own keys, so no key leaves a client."""

    OUTSIDE = "federated_select: a client's key lies outside [0, max_key). Raise max_key above it."

    def rule(self, argument: Type) -> Type:
        placed, max_key, table, function = self.arguments(argument, 4)
        match keys := self.member("keys", placed):
            case TensorType(_KEY.dtype, [int()]):
                pass
            case _:
                self.refuse("keys", "an int32 vector of known length at each client", keys)
        if (limit := self.member("max_key", max_key, SERVER)) != _KEY:
            self.refuse("max_key", "int32", limit)
        lookup = StructType([self.member("table", table, SERVER), _KEY])
        return at_clients(SequenceType(self.result_of("fn", function, lookup)))

    def meaning(self, world: World, argument: Any) -> Any:
        placed, max_key, table, function = argument
        keys = [np.asarray(own) for own in world.members(placed)]
        if any(((own < 0) | (own >= max_key)).any() for own in keys):
            world.fail(self.OUTSIDE)
        return PerClient([
            [leaves_of(world.apply(function, (table, key), client)) for key in own]
            for client, own in enumerate(keys)
        ])  # fmt: skip

    def lower(self, argument: Expression) -> Expression:
        placed, max_key, table, function = (select(argument, index) for index in range(4))
        received = ZIP(Tuple((placed, BROADCAST(max_key), BROADCAST(table))))

        def check(pair: Any) -> Any:
            keys, limit = pair
            return keys, [jnp.all((keys >= 0) & (keys < limit))]

        def look_up(own: Expression) -> Expression:
            pair = Tuple((select(own, 0), select(own, 1)))
            keys = UNSTACK(Call(kernel("check_keys", check, pair.type, [self.OUTSIDE]), pair))
            find = function_of(_KEY, lambda key: Call(function, Tuple((select(own, 2), key))))
            return SEQUENCE_MAP(find, keys)

        return MAP(function_of(received.type.children[0], look_up), received)


SEQUENCE_MAP = _SequenceMap("sequence_map")
SEQUENCE_REDUCE = _SequenceReduce("sequence_reduce")
SEQUENCE_SUM = _SequenceSum("sequence_sum")
STACK = _SequenceStack("sequence_stack")
UNSTACK = _SequenceUnstack("sequence_unstack")
SELECT = _FederatedSelect("federated_select")
