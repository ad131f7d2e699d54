"""The three secure sums. A simulation applies their bounds, and no cryptography.

Each lowers to a check of its parameters, a kernel at the clients and an aggregate. The plan
remembers which operator that aggregate came from, since a deployment must treat it differently.
"""

import abc
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedweave.ir import totals
from fedweave.ir.aggregations import AGGREGATE, AggregatingOperator, result_member
from fedweave.ir.evaluator import leaves_of
from fedweave.ir.expressions import Block, Call, Expression, Tuple, Variable, select
from fedweave.ir.operator import World, function_of, kernel
from fedweave.ir.placements import MAP
from fedweave.kernels.jax.symbols import tensors
from fedweave.types import StructType, TensorType, Type, at_server, field_path, leaf_paths, values


@dataclass(frozen=True)
class SecureSum(AggregatingOperator):
    parameter: str
    secure = True

    @abc.abstractmethod
    def allowed(self, dtype: Any) -> tuple[int, int]:
        """The least and the greatest parameter for a tensor of this dtype."""

    @abc.abstractmethod
    def summed(self, value: Expression, parameters: Expression) -> Expression:
        """The lowering, given one checked uint64 parameter for each leaf."""

    def rule(self, argument: Type) -> Type:
        value, parameter = self.arguments(argument, 2)
        totals.require(self, member := self.member("value", value), totals.INTEGERS, "value")
        self.spread(parameter, member, parameter.leaves)
        return at_server(member)

    def spread(self, parameter: Type, member: Type, leaves: Any, path: str = "") -> list[Any]:
        """For each leaf of `member`, that of the parameter's `leaves` which applies to it."""
        remaining, role = iter(leaves), self.parameter + path
        if not isinstance(parameter, StructType):
            if not isinstance(parameter, TensorType) or parameter.shape:
                self.refuse(role, "an unplaced integer", parameter)
            totals.require(self, parameter, totals.INTEGERS, role)
            return [next(remaining)] * len(member.leaves)
        if not isinstance(member, StructType) or not isinstance(
            values.field_order(parameter.names, member), range
        ):
            self.refuse(role, f"one integer, or one for each tensor of {member}", parameter)
        return [
            leaf
            for i, (name, child) in enumerate(member.elements)
            for leaf in self.spread(parameter[i], child, remaining, field_path(path, name, i))
        ]

    def parameters(self, world: World, given: Any) -> list[int]:
        member, type_ = result_member(world), world.intrinsic.declared.parameter[1]  # type: ignore[index]
        found = [int(leaf) for leaf in self.spread(type_, member, leaves_of(given))]
        for number, leaf, message in zip(found, tensors(member), self._unfit(member), strict=True):
            least, most = self.allowed(leaf.dtype)
            if not least <= number <= most:
                world.fail(message)
        return found

    def lower(self, argument: Expression) -> Expression:
        value, given = select(argument, 0), select(argument, 1)
        member = value.type.children[0]

        def check(parameter: Any) -> Any:
            found = self.spread(given.type, member, totals.flat(parameter, given.type))
            numbers = [number.astype(jnp.uint64) for number in found]
            ranges = [self.allowed(leaf.dtype) for leaf in tensors(member)]
            held = [
                (number >= least) & (wide <= np.uint64(most))
                for number, wide, (least, most) in zip(found, numbers, ranges, strict=True)
            ]
            return (numbers, held) if held else numbers

        checked = Call(kernel(self.parameter, check, given.type, self._unfit(member)), given)
        variable = Variable(checked.type)
        return Block(((variable, checked),), self.summed(value, variable))

    def _unfit(self, member: Type) -> list[str]:
        return [
            f"{self.name}: the {self.parameter} for {path} must lie in {[*self.allowed(t.dtype)]}."
            for path, t in zip(leaf_paths(member, "value"), tensors(member), strict=True)
        ]


def _given(parameters: Expression, name: str, function: Any, type_: Type, checks: Any = ()) -> Any:
    """`function(argument, parameters)` as a function of its argument alone."""
    both = kernel(name, lambda pair: function(*pair), StructType([type_, parameters.type]), checks)
    return function_of(type_, lambda argument: Call(both, Tuple((argument, parameters))))


@dataclass(frozen=True)
class _Bounded(SecureSum):
    in_bits: bool

    def allowed(self, dtype: Any) -> tuple[int, int]:
        return 0, 64 if self.in_bits else 2**64 - 1

    def _outside(self, member: Type) -> list[str]:
        bound = "2**bitwidth - 1" if self.in_bits else "max_input"
        return [
            f"{self.name}: a client's {path} lies outside [0, {bound}]. "
            f"Clip it at the clients, or raise the {self.parameter}."
            for path in leaf_paths(member, "value")
        ]

    def meaning(self, world: World, argument: Any) -> Any:
        member, members = result_member(world), world.members(argument[0])
        bounds = [2**n - 1 if self.in_bits else n for n in self.parameters(world, argument[1])]
        for leaves in map(leaves_of, members):
            for leaf, bound, message in zip(leaves, bounds, self._outside(member), strict=True):
                if not all(0 <= number <= bound for number in np.ravel(leaf).tolist()):
                    world.fail(message)
        return totals.exact_total(self.name, member, members, world.fail)

    def summed(self, value: Expression, parameters: Expression) -> Expression:
        member = value.type.children[0]

        def within(x: jax.Array, parameter: jax.Array) -> jax.Array:
            wide = x.astype(jnp.uint64)
            return jnp.all(
                (x >= 0) & (wide >> parameter == 0 if self.in_bits else wide <= parameter)
            )

        def check(sent: Any, bounds: Any) -> Any:
            held = list(map(within, totals.flat(sent, member), bounds))
            return (sent, held) if held else sent

        checked = MAP(_given(parameters, "bounded", check, member, self._outside(member)), value)
        return AGGREGATE(checked, *totals.summing(self.name, member))


class _Modular(SecureSum):
    def allowed(self, dtype: Any) -> tuple[int, int]:
        return 1, min(int(np.iinfo(dtype).max) + 1, 2**64 - 1)

    def meaning(self, world: World, argument: Any) -> Any:
        member, moduli = result_member(world), self.parameters(world, argument[1])
        sums = totals.exact_sums(member, map(leaves_of, world.members(argument[0])))
        wrapped = [total % modulus for total, modulus in zip(sums, moduli, strict=True)]
        return totals.rounded(self.name, member, wrapped, world.fail)

    def summed(self, value: Expression, parameters: Expression) -> Expression:
        member = value.type.children[0]

        def each(function: Any, *operands: Any) -> Any:
            *sent, moduli = operands
            leaves = map(function, *(totals.flat(one, member) for one in sent), moduli)
            return values.build(member, lambda leaf: next(leaves).astype(leaf.dtype))

        def zeros() -> Any:
            return values.build(member, lambda leaf: jnp.zeros(leaf.shape, leaf.dtype))

        wrap = _given(parameters, "wrap", lambda x, moduli: each(_residue, x, moduli), member)
        pair = StructType([member, member])
        add = _given(parameters, "modular_add", lambda two, moduli: each(_add, *two, moduli), pair)
        zero, report = Call(kernel("modular_zero", zeros, None)), function_of(member, lambda x: x)
        return AGGREGATE(MAP(wrap, value), zero, add, add, report)


def _residue(x: jax.Array, modulus: jax.Array) -> jax.Array:
    below = modulus - 1 - (~x).astype(jnp.uint64) % modulus  # ~x is -x - 1, and cannot overflow
    return jnp.where(x < 0, below, x.astype(jnp.uint64) % modulus)


def _add(a: jax.Array, b: jax.Array, modulus: jax.Array) -> jax.Array:
    a, b = a.astype(jnp.uint64), b.astype(jnp.uint64)
    return jnp.where(a >= modulus - b, a - (modulus - b), a + b)


SECURE_SUM = _Bounded("federated_secure_sum", "max_input", in_bits=False)
SECURE_SUM_BITWIDTH = _Bounded("federated_secure_sum_bitwidth", "bitwidth", in_bits=True)
SECURE_MODULAR_SUM = _Modular("federated_secure_modular_sum", "modulus")
SECURE_SUMS = SECURE_SUM, SECURE_SUM_BITWIDTH, SECURE_MODULAR_SUM
