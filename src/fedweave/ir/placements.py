"""The operators that place values, and that work on them where they are."""

from typing import Any

import numpy as np

from fedweave.ir.evaluator import leaves_of
from fedweave.ir.expressions import Call, Expression
from fedweave.ir.operator import Operator, PerClient, World
from fedweave.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    StructType,
    TensorType,
    Type,
    at_clients,
    field_path,
)


class _FederatedValue(Operator):
    def rule(self, argument: Type, placement: Placement) -> Type:
        if argument is None or argument.kinds & {FederatedType, FunctionType}:
            advice = "A value at the server goes to the clients by federated_broadcast."
            self.refuse("value", "an unplaced value", argument, advice)
        return FederatedType(argument, placement, all_equal=True)

    def meaning(self, world: World, argument: Any) -> Any:
        return argument


class _FederatedEval(Operator):
    def rule(self, argument: Type, placement: Placement) -> Type:
        return FederatedType(self.result_of("fn", argument, None), placement)

    def meaning(self, world: World, argument: Any) -> Any:
        if world.intrinsic.options[0] is SERVER:
            return world.apply(argument, None)
        clients = range(len(world.members(None)))
        return PerClient([world.apply(argument, None, client) for client in clients])


class _FederatedBroadcast(Operator):
    def rule(self, argument: Type) -> Type:
        return at_clients(self.member("value", argument, SERVER), all_equal=True)

    def meaning(self, world: World, argument: Any) -> Any:
        return argument


class _FederatedMap(Operator):
    def rule(self, argument: Type) -> Type:
        function, value = self.arguments(argument, 2)
        if not isinstance(value, FederatedType):
            advice = "An unplaced value needs no map: call the function on it."
            self.refuse("value", "a placed value", value, advice)
        return FederatedType(self.result_of("fn", function, value.member), value.placement)

    def meaning(self, world: World, argument: Any) -> Any:
        function, value = argument
        if world.intrinsic.declared.result.all_equal:  # type: ignore[attr-defined]
            return world.apply(function, value)
        members = enumerate(world.members(value))
        return PerClient([world.apply(function, member, client) for client, member in members])


class _FederatedMapAllEqual(_FederatedMap):
    def rule(self, argument: Type) -> Type:
        function, value = self.arguments(argument, 2)
        if not isinstance(value, FederatedType) or not value.all_equal:
            self.refuse("value", "an all-equal placed value", value, "Use federated_map.")
        return FederatedType(self.result_of("fn", function, value.member), value.placement, True)


class _FederatedZip(Operator):
    def rule(self, argument: Type, all_equal: bool = False) -> Type:
        places: list[Placement] = []
        member = self._unplaced(argument, "value", places)
        if not isinstance(argument, StructType) or not places:
            self.refuse("value", "a struct of placed values", argument)
        if all_equal and any(leaf.per_client for leaf in argument.leaves):  # type: ignore[attr-defined]
            self.refuse("value", "all-equal values", argument, "Use federated_map.")
        return FederatedType(member, places[0], all_equal or None)

    def _unplaced(self, type_: Type, path: str, places: list[Placement]) -> Type:
        if isinstance(type_, StructType):
            return type_.with_children(
                self._unplaced(child, field_path(path, name, index), places)
                for index, (name, child) in enumerate(type_.elements)
            )
        if isinstance(type_, FederatedType):
            places.append(type_.placement)
        return self.member(path, type_, places[0] if places else CLIENTS)

    def meaning(self, world: World, argument: Any) -> Any:
        if not any(isinstance(leaf, PerClient) for leaf in leaves_of(argument)):
            return argument
        return PerClient([_of_client(argument, k) for k in range(len(world.members(None)))])


def _of_client(value: Any, client: int) -> Any:
    if isinstance(value, tuple):
        return tuple(_of_client(element, client) for element in value)
    return value.members[client] if isinstance(value, PerClient) else value


class _FederatedClientIndex(Operator):
    def rule(self, argument: None) -> Type:
        return at_clients(TensorType("int32"))

    def meaning(self, world: World, argument: None) -> Any:
        return PerClient([np.asarray(k, np.int32) for k in range(len(world.members(None)))])


class _FederatedEntropy(Operator):
    def rule(self, argument: None, placement: Placement, shape: tuple[int, ...]) -> Type:
        if None in shape:
            self.refuse("shape", "known sizes", shape)
        return FederatedType(TensorType("uint32", shape), placement)

    def meaning(self, world: World, argument: None) -> Any:
        return world.draw(*world.intrinsic.options)


VALUE = _FederatedValue("federated_value")
EVAL = _FederatedEval("federated_eval")
BROADCAST = _FederatedBroadcast("federated_broadcast")
MAP = _FederatedMap("federated_map")
MAP_ALL_EQUAL = _FederatedMapAllEqual("federated_map_all_equal")
ZIP = _FederatedZip("federated_zip")
CLIENT_INDEX = _FederatedClientIndex("federated_client_index")
ENTROPY = _FederatedEntropy("federated_entropy")


def map_of(local: Expression, placed: Expression) -> Call:
    """`local` applied where `placed` is. What was all-equal stays so."""
    assert isinstance(placed.type, FederatedType)
    same = placed.type.all_equal and placed.type.placement is CLIENTS
    return (MAP_ALL_EQUAL if same else MAP)(local, placed)
