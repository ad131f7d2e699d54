"""The mergeable form: a computation that any sharding of its clients can run in pieces."""

import dataclasses
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fedweave.backends.arguments import Arguments, to_result
from fedweave.backends.base import Backend, Invocation
from fedweave.backends.columns import CohortColumn
from fedweave.backends.context import current
from fedweave.compiler.computations import named, traced
from fedweave.compiler.forms import draws
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.ir.expressions import Expression, signature
from fedweave.ir.intrinsics import AGGREGATIONS
from fedweave.ir.placements import CLIENT_INDEX, ENTROPY
from fedweave.language.coercion import fit
from fedweave.language.computation import Computation
from fedweave.language.parameters import Packing
from fedweave.language.process import expression_of, require_computation
from fedweave.language.value import Value
from fedweave.passes.normalise import contents, normalise
from fedweave.types import SERVER, Array, FederatedType, Leaves, StructType, Type


@dataclasses.dataclass(frozen=True)
class MergeableForm:
    """A computation in three parts, which take the clients a shard at a time.

    `to_mergeable_form` gives one. One that is built by hand checks that its parts fit. No part
    may draw entropy or read the client index. One that needs them takes a last field `draws`, as
    in `<original_arg=..., draws=<entropy_0=uint32[2]@SERVER, client_index={int32}@CLIENTS>>`.

    Args:
        up_to_merge: From the argument, with one shard of the clients, to a partial result at the
            server.
        merge: From two partial results, unplaced, to one. It must be associative.
        after_merge: From the argument, with one shard of the clients, and the merged partial
            results, to the result. It cannot aggregate.

    Raises:
        TypeError: If the parts do not fit together, or one calls an operator that it may not.
    """

    up_to_merge: Computation
    merge: Computation
    after_merge: Computation
    _packing: Packing | None = dataclasses.field(default=None, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("up_to_merge", "merge", "after_merge"):
            expression_of(require_computation(name, getattr(self, name)))
        partial = self.up_to_merge.type_signature.result
        if not isinstance(partial, FederatedType) or partial.placement is not SERVER:
            raise FedweaveTypeError(
                f"up_to_merge must give a value at the server, found {partial}."
            )
        reason = "it would see only one shard. Aggregate in up_to_merge."
        _refuse("after_merge", self.after_merge, AGGREGATIONS, reason)
        reason = (
            "shards and parts would repeat each other. Take it as an argument, as in "
            "<original_arg=..., draws=<entropy_0=..., client_index=...>>."
        )
        for name in ("up_to_merge", "after_merge"):
            _refuse(name, getattr(self, name), [ENTROPY.name, CLIENT_INDEX.name], reason)
        self._stages  # noqa: B018 (tracing them checks that the parts fit together)

    def as_computation(self) -> Computation:
        """Joins the parts again.

        Returns:
            One computation over all the clients at once, which makes the draws that the parts take.
        """
        whole = draws.joined("merged", self.up_to_merge, lambda partial: partial, self.after_merge)
        return named(whole.__name__, whole._expression, self._packing or self._own_packing)

    def run(self, *args: Any, backends: Sequence[Backend] | None = None, **kwargs: Any) -> Any:
        """Calls the computation, with a consecutive share of the clients on each backend at once.

        Args:
            *args: The computation's arguments.
            backends: One for each shard. By default, the current backend takes all the clients.
            **kwargs: The computation's arguments, by name.

        Returns:
            The computation's result, with any values at the clients in the cohort's order.

        Raises:
            ValueError: If `backends` is not a list of one or more backends.
        """
        context, parameter = current(), draws.original_of(self.up_to_merge)
        backends = [context.backend] if backends is None else backends
        listed = isinstance(backends, Sequence) and all(isinstance(b, Backend) for b in backends)
        if not listed or not backends:
            raise FedweaveValueError(f"backends must list one or more, found {backends}.")
        packing = self._packing or self._own_packing or Packing(parameter)
        given = Arguments(packing.pack("run", args, kwargs), parameter)
        count = context.num_clients if given.num_clients is None else given.num_clients
        whole = Invocation(context.next_entropy(), count, given.client_ids)
        draw, first, merge, second = (stage._expression for stage in self._stages)
        shared = [*given.leaves, *backends[0].run(draw, [], whole)]
        shards = np.array_split(np.arange(count or 0), len(backends))

        def on_shard(program: Expression, more: Leaves, backend: Backend, shard: Array) -> Leaves:
            pairs = zip(program.type.children[0].leaves, [*shared, *more], strict=True)
            leaves = [
                _of_shard(leaf, shard) if _per_client(type_) else leaf for type_, leaf in pairs
            ]
            ids, start = _of_shard(whole.client_ids, shard), int(shard[0]) if len(shard) else 0
            own = Invocation(whole.entropy, count and len(shard), ids, start)
            return backend.run(program, leaves, own)

        result = signature(second).result
        with ThreadPoolExecutor(len(backends)) as pool:
            partials = pool.map(functools.partial(on_shard, first, []), backends, shards)
            merged = functools.reduce(
                lambda a, b: backends[0].run(merge, [*a, *b], whole), partials
            )
            needed = len(backends) if any(map(_per_client, result.leaves)) else 1
            ends = [
                *pool.map(functools.partial(on_shard, second, merged), backends[:needed], shards)
            ]
        leaves = [
            [end[i][k] for end, shard in zip(ends, shards, strict=True) for k in range(len(shard))]
            if _per_client(type_)
            else ends[0][i]
            for i, type_ in enumerate(result.leaves)
        ]
        return to_result(result, leaves, lambda: whole.num_clients)

    @property
    def _own_packing(self) -> Packing | None:
        return None if len(draws.of_half(self.up_to_merge)) else self.up_to_merge._packing

    @functools.cached_property
    def _stages(self) -> tuple[Computation, ...]:
        """The draws, and then the parts, all with one order of leaves: argument, draws, partial."""
        first, second = self.up_to_merge, self.after_merge
        partial: Any = first.type_signature.result
        draw = traced("draw", None, lambda: draws.draw(draws.of_half(first), draws.of_half(second)))
        original = draws.original_of(first)
        shared = [StructType([original] if original else []), draw.type_signature.result]

        def merge(pair: Value) -> Value:
            return Value(fit(self.merge(pair[0], pair[1]), partial.member, "merge's result"))

        return (
            draw,
            traced(
                "first", StructType(shared), lambda x: draws.call_first(first, [*x[0]], [*x[1][0]])
            ),
            traced("merge", StructType([partial.member] * 2), merge),
            traced(
                "second",
                StructType([*shared, partial]),
                lambda x: draws.call_second(second, [*x[0], x[2], *x[1][1]]),
            ),
        )


def _refuse(name: str, part: Computation, operators: Sequence[str], reason: str) -> None:
    for call in contents(normalise(part._expression))[0]:
        if call.operator in operators:
            message = f"{name} cannot call {call.operator}, since {reason}"
            raise FedweaveTypeError(message, call.location)


def _per_client(leaf: Type) -> bool:
    return isinstance(leaf, FederatedType) and leaf.per_client


def _of_shard(column: Any, shard: Array) -> Any:
    if column is None:
        return None
    if isinstance(column, CohortColumn):
        return dataclasses.replace(column, cohort=column.cohort._part(shard))
    return column[shard[0] : shard[-1] + 1] if len(shard) else column[:0]
