"""The operators that bring values from the clients to the server in the clear."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedweave.ir import totals
from fedweave.ir.evaluator import leaves_of, nest
from fedweave.ir.expressions import Expression, select
from fedweave.ir.operator import Operator, World
from fedweave.ir.placements import ZIP
from fedweave.types import (
    SequenceType,
    StructType,
    TensorType,
    Type,
    at_server,
    require_assignable,
    values,
)


def result_member(world: World) -> Type:
    return world.intrinsic.declared.result.children[0]


class AggregatingOperator(Operator):
    """An operator that brings values from the clients to the server."""


class _FederatedAggregate(AggregatingOperator):
    def rule(self, argument: Type) -> Type:
        value, zero, accumulate, merge, report = self.arguments(argument, 5)
        carry = self.carry_of("accumulate", accumulate, zero, self.member("value", value))
        merged = self.result_of("merge", merge, StructType([carry, carry]))
        require_assignable(carry, merged, f"{self.name}: merge's result")
        return at_server(self.result_of("report", report, carry))

    def meaning(self, world: World, argument: Any) -> Any:
        value, carry, accumulate, _, report = argument
        for client, member in enumerate(world.members(value)):
            carry = world.apply(accumulate, (carry, member), client)
        return world.apply(report, carry)


class _FederatedCollect(AggregatingOperator):
    def rule(self, argument: Type) -> Type:
        return at_server(SequenceType(self.member("value", argument)))

    def meaning(self, world: World, argument: Any) -> Any:
        return [leaves_of(member) for member in world.members(argument)]


class _FederatedSum(AggregatingOperator):
    def rule(self, argument: Type) -> Type:
        totals.require(self, member := self.member("value", argument), totals.NUMBERS, "value")
        return at_server(member)

    def meaning(self, world: World, argument: Any) -> Any:
        members = world.members(argument)
        return totals.exact_total(self.name, result_member(world), members, world.fail)

    def lower(self, argument: Expression) -> Expression:
        return AGGREGATE(argument, *totals.summing(self.name, argument.type.children[0]))


class _FederatedMean(AggregatingOperator):
    """Its argument is a value, or a pair of a value and a weight."""

    WEIGHTLESS = (
        "federated_mean: the total weight is zero, or there are no clients. Where that can "
        "happen, take federated_sum of the values and of the weights, and divide at the server."
    )

    def rule(self, argument: Type) -> Type:
        if isinstance(argument, StructType):
            argument, placed = self.arguments(argument, 2)
            weight = self.member("weight", placed)
            if not isinstance(weight, TensorType) or weight.shape:
                self.refuse("weight", "one number for each client", weight)
            totals.require(self, weight, totals.REALS, "weight")
        totals.require(self, member := self.member("value", argument), totals.FLOATS, "value")
        return at_server(member)

    def meaning(self, world: World, argument: Any) -> Any:
        weighted = isinstance(world.intrinsic.declared.parameter, StructType)
        value, weight = argument if weighted else (argument, 1)
        weights = [np.float64(each) for each in world.members(weight)]
        if (total := sum(weights)) == 0:
            world.fail(self.WEIGHTLESS)
        type_ = result_member(world)
        with np.errstate(all="ignore"):
            scaled = (
                [each * np.asarray(leaf) for leaf in leaves_of(member)]
                for member, each in zip(world.members(value), weights, strict=True)
            )
            means = [leaf / total for leaf in totals.exact_sums(type_, scaled)]
        return totals.rounded(self.name, type_, means, world.fail)

    def lower(self, argument: Expression) -> Expression:
        weighted = isinstance(argument.type, StructType)
        type_ = (select(argument, 0) if weighted else argument).type.children[0]
        sent = ZIP(argument) if weighted else argument

        def lift(member: Any) -> Any:
            value, weight = member if weighted else (member, 1)
            weight = jnp.asarray(weight, jnp.float64)
            terms = [weight * x.astype(totals.wide(x.dtype)) for x in totals.flat(value, type_)]
            return terms, weight

        def finish(carry: Any) -> Any:
            sums, weight = iter(carry[0]), carry[1]
            means = values.build(type_, lambda t: (next(sums) / weight).astype(t.dtype))
            return means, [weight != 0]

        fold = totals.fold("mean", sent.type.children[0], lift, finish, [self.WEIGHTLESS])
        return AGGREGATE(sent, *fold)


@dataclass(frozen=True)
class _FederatedExtreme(AggregatingOperator):
    greatest: bool

    @property
    def _empty(self) -> str:
        return f"{self.name}: there are no clients. Use federated_aggregate to give a default."

    def rule(self, argument: Type) -> Type:
        totals.require(self, member := self.member("value", argument), totals.REALS, "value")
        return at_server(member)

    def meaning(self, world: World, argument: Any) -> Any:
        members = [leaves_of(member) for member in world.members(argument)]
        if not members:
            world.fail(self._empty)
        choose = np.maximum if self.greatest else np.minimum
        columns = zip(*members, strict=True)
        return nest(result_member(world), [functools.reduce(choose, column) for column in columns])

    def lower(self, argument: Expression) -> Expression:
        type_ = argument.type.children[0]
        # Beside the leaves goes a flag that differs from its identity once a client has been seen.
        seen = jnp.int32(0)

        def finish(carry: Any) -> Any:
            return values.unflatten(type_, carry[0]), [carry[1] == seen]

        fold = totals.fold(
            "max" if self.greatest else "min",
            type_,
            lambda value: (totals.flat(value, type_), seen),
            finish,
            [self._empty],
            jnp.maximum if self.greatest else jnp.minimum,
            self._identity,
        )
        return AGGREGATE(argument, *fold)

    def _identity(self, x: jax.Array) -> jax.Array:
        if totals.is_integer(x):
            limits = np.iinfo(x.dtype)
            return jnp.full_like(x, x.dtype.type(limits.min if self.greatest else limits.max))
        return jnp.full_like(x, -np.inf if self.greatest else np.inf)


AGGREGATE = _FederatedAggregate("federated_aggregate")
COLLECT = _FederatedCollect("federated_collect")
SUM = _FederatedSum("federated_sum")
MEAN = _FederatedMean("federated_mean")
MIN = _FederatedExtreme("federated_min", greatest=False)
MAX = _FederatedExtreme("federated_max", greatest=True)
