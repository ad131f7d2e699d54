"""The private operators whose unit is a whole client. The server adds the noise.

They are stored and verified as they are. Only a backend lowers them, to the kernels of this file.
Sums stay in float64 until they have their noise.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedweave.ir import totals
from fedweave.ir.aggregations import AGGREGATE, AggregatingOperator
from fedweave.ir.expressions import Call, Expression, Literal, Tuple, select
from fedweave.ir.operator import Operator, World, function_of, kernel
from fedweave.ir.placements import BROADCAST, MAP, VALUE, ZIP
from fedweave.ir.private import gaussian, tree
from fedweave.ir.private.grid import GridCode
from fedweave.ir.private.mechanisms import Claim, Grid, OverClients
from fedweave.ir.secure import SECURE_SUM
from fedweave.kernels.jax import norms
from fedweave.types import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    Placement,
    StructType,
    TensorType,
    Type,
    at_server,
    transform_type,
    values,
)

_NOTHING = StructType([])


def entropy_types(value: Type, mechanism: OverClients) -> list[TensorType]:
    """The server's draws that the noise for `value` is made of."""
    whole = [TensorType("float64", [norms.size(value)])]
    return [*map(gaussian.entropy_for, whole if mechanism.restart_every else value.leaves)]


def tree_of(value: Type, mechanism: OverClients) -> StructType:
    period = mechanism.restart_every
    return tree.tree_type(period, norms.size(value)) if period else _NOTHING


class _Noised(Operator):
    """`<total, clip, entropy, tree>` gives the total with its noise, and the next tree.

    That no client moves the total by more than the clip is the word of the program's author.
    """

    mechanism = OverClients

    def rule(self, argument: Type, mechanism: OverClients) -> Type:
        total, *others = self.arguments(argument, 4)
        return self.noised(self.member("total", total, SERVER), mechanism, *others)

    def noised(self, value: Type, mechanism: OverClients, *others: Type) -> Type:
        clip, entropy, state = others
        self.require_numbers(value)
        placed = isinstance(clip, FederatedType)
        totals.require_scalar(self, self.member("clip", clip, SERVER) if placed else clip, "clip")
        expected = [entropy_types(value, mechanism), tree_of(value, mechanism).leaves]
        for role, given, leaves in zip(
            ["entropy", "tree"], [entropy, state], expected, strict=True
        ):
            if [*self.member(role, given, SERVER).leaves] != [*leaves]:
                self.refuse(role, str(StructType(leaves)), given)
        return at_server(StructType([_wide(value), state.children[0]]))

    def require_numbers(self, value: Type) -> None:
        totals.require(self, value, totals.REALS, "value")

    def meaning(self, world: World, argument: Any) -> Any:
        return world.lowered(argument)

    def lower(self, argument: Expression, mechanism: OverClients) -> Expression:
        total, clip, entropy, state = (select(argument, index) for index in range(4))
        given = ZIP(Tuple((total, _at(SERVER, clip), entropy, state)))
        value, _, bits, nodes = given.type.children[0].children

        def add_noise(four: Any) -> Any:
            sums, words = totals.flat(four[0], value), totals.flat(four[2], bits)
            stddev = gaussian.usable_clip(four[1]) * mechanism.noise_multiplier
            if period := mechanism.restart_every:
                fresh = stddev * gaussian.standard_normal(*words[0])
                number, stored = totals.flat(four[3], nodes)
                grown, vector = tree.grown(number, stored, fresh, period)
                noise = totals.flat(norms.unravel(vector, value), value)
            else:
                grown, noise = [], gaussian.noise_like(value.leaves, words, stddev)
            noised = [x.astype(jnp.float64) + z for x, z in zip(sums, noise, strict=True)]
            return values.unflatten(value, noised), values.unflatten(nodes, grown)

        return _mapped("gaussian_noise", add_noise, given)


class _PrivateSum(_Noised, AggregatingOperator):
    """`<message, decode, clip, entropy, tree>` gives the noisy sum of clipped values, and the tree.

    A client's value is its message, or `decode(message)` unless `decode` is `<>`. A value that is
    not finite counts as zero.
    """

    def rule(self, argument: Type, mechanism: OverClients) -> Type:
        message, decode, *others = self.arguments(argument, 5)
        value = self.member("value", message)
        if decode != _NOTHING:
            if mechanism.grid:
                self.refuse("decode", "none in a secure sum", decode)
            value = self.result_of("decode", decode, value)
        return self.noised(value, mechanism, *others)

    def lower(self, argument: Expression, mechanism: OverClients) -> Expression:
        message, decode, clip, entropy, state = (select(argument, index) for index in range(5))
        own = ZIP(Tuple((message, _at(CLIENTS, clip))))
        if isinstance(decode.type, FunctionType):
            total = _decoded_sum(own, decode)
        elif mechanism.grid:
            total = _secure_sum(own, _at(SERVER, clip), mechanism.grid)
        else:
            sent = MAP(_clipping(own.type.children[0]), own)
            total = AGGREGATE(sent, *_summing(sent.type.children[0]))
        return super().lower(Tuple((total, clip, entropy, state)), mechanism)


class _Claimed(Operator):
    """A value at the server, as it is. Its author says that it is private."""

    mechanism = Claim

    def rule(self, argument: Type, claim: Claim) -> Type:
        return at_server(self.member("value", argument, SERVER))

    def meaning(self, world: World, argument: Any) -> Any:
        return argument

    def lower(self, argument: Expression, claim: Claim) -> Expression:
        return argument


def _wide(type_: Type) -> Type:
    return transform_type(
        type_, lambda t: TensorType("float64", t.shape) if isinstance(t, TensorType) else t
    )


def _at(placement: Placement, clip: Expression) -> Expression:
    if not isinstance(clip.type, FederatedType):
        return VALUE(clip, options=[placement])
    return clip if placement is SERVER else BROADCAST(clip)


def _mapped(name: str, function: Any, placed: Expression) -> Expression:
    return MAP(kernel(name, function, placed.type.children[0]), placed)


def _clipped(pair: Any, type_: Type) -> list[jax.Array]:
    return norms.clip(totals.flat(pair[0], type_), gaussian.usable_clip(pair[1]))[0]


def _clipping(pair: Type) -> Expression:
    value = pair.children[0]
    return kernel("clip", lambda two: values.unflatten(value, _clipped(two, value)), pair)


def _summing(type_: Type) -> totals.Fold:
    def lift(value: Any) -> Any:
        return [x.astype(jnp.float64) for x in totals.flat(value, type_)]

    return totals.fold("sum", type_, lift, lambda sums: values.unflatten(type_, sums), [])


def _decoded_sum(own: Expression, decode: Expression) -> Expression:
    """The server clips what it has decoded, so the clip travels with each message."""
    clipping = _clipping(StructType([decode.type.children[-1], own.type.children[0].children[1]]))
    fold = _summing(clipping.type.children[-1])

    def accumulate(both: Expression) -> Expression:
        message, clip = (select(select(both, 1), index) for index in range(2))
        clipped = Call(clipping, Tuple((Call(decode, message), clip)))
        return Call(fold.accumulate, Tuple((select(both, 0), clipped)))

    adding = function_of(StructType([fold.zero.type, own.type.children[0]]), accumulate)
    return AGGREGATE(own, *fold._replace(accumulate=adding))


def _secure_sum(own: Expression, clip: Expression, grid: Grid) -> Expression:
    value = own.type.children[0].children[0]
    code = GridCode(grid, value.leaves)

    def bound(clip: Any) -> Any:
        return grid.bound or gaussian.usable_clip(clip)

    def quantise(pair: Any) -> Any:
        return code.encode(_clipped(pair, value), bound(pair[1]))

    def dequantise(pair: Any) -> Any:
        return values.unflatten(value, code.decode(pair[0], bound(pair[1])))

    sent = _mapped("quantise", quantise, own)
    fields: Any = sent.type.children[0]
    limits = (np.array(code.limits[name], np.uint64) for name in fields.names)
    total = SECURE_SUM(sent, Tuple(tuple(Literal(x, TensorType("uint64")) for x in limits)))
    return _mapped("dequantise", dequantise, ZIP(Tuple((total, clip))))


PRIVATE_SUM = _PrivateSum("federated_private_sum")
NOISED = _Noised("federated_noised")
CLAIMED = _Claimed("federated_claimed")
