"""A query: what each row adds to some sums, and the federated program that totals them."""

import abc
import operator
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

import fedweave as fw
from fedweave.aggregators import fixed_point

Arrays = Mapping[str, Any]


class Query(msgspec.Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    """Its fields are sizes and options, and never data, so one program serves many analyses."""

    #: Of a secure sum's fixed point. Ten reach from 1e-58 to 1e62.
    words: ClassVar[int] = 10

    @property
    def batch_size(self) -> int:
        return 1024

    @property
    def given(self) -> dict[str, str]:
        """The types of what the server sends with each call."""
        return {}

    @abc.abstractmethod
    def terms(self, batch: Arrays, given: Arrays) -> Arrays:
        """The sums over one batch of a frame's rows."""

    def finish(self, own: Arrays, given: Arrays) -> Arrays:
        """What a client sends, given the sums over all its rows."""
        return own


def program_of(query: Query, batch_type: fw.Type, secure: bool, singly: bool) -> fw.Computation:
    """With `singly` it is also given `only`: the position of the one client that counts, or -1."""
    given_type = fw.to_type(query.given | ({"only": "int32"} if singly else {}))

    def terms(batch: Arrays, given: Arrays) -> Arrays:
        with jax.enable_x64(True):
            return query.terms(batch, given)

    def add_batch(carry: Any, batch: Arrays) -> Any:
        own, given = carry
        with jax.enable_x64(True):
            return jax.tree.map(operator.add, own, terms(batch, given)), given

    with jax.enable_x64(True):
        shapes = jax.eval_shape(terms, _example(batch_type), _example(given_type))
    start = fw.jax_computation(lambda: _zeros(shapes))

    def at_client(batches: fw.Value, given: fw.Value) -> fw.Value:
        own, _ = fw.sequence_reduce(batches, (start(), given), add_batch)
        return fw.jax_computation(query.finish)(own, given)

    def total(cohort: fw.Value, given: fw.Value) -> fw.Value:
        sent = fw.federated_map(at_client, (cohort, fw.federated_broadcast(given)))
        if singly:
            only = fw.federated_broadcast(given["only"])
            sent = fw.federated_map(_if_chosen, (sent, only, fw.federated_client_index()))
        return fixed_point.secure_sum(sent, query.words) if secure else fw.federated_sum(sent)

    total.__name__ = type(query).__name__
    cohort_type = fw.at_clients(fw.SequenceType(batch_type))
    return fw.federated_computation(total, cohort_type, fw.at_server(given_type))


def tally(slots: Any, values: Any, size: int) -> jax.Array:
    """The total of the rows of `values` in each of `size` slots. Any other slot is ignored."""
    return jax.ops.segment_sum(values, slots, size)


def _if_chosen(sums: Arrays, only: jax.Array, position: jax.Array) -> Arrays:
    return jax.tree.map(lambda x: jnp.where((only < 0) | (only == position), x, 0), sums)


def _example(type_: Any) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        name: jax.ShapeDtypeStruct([1 if size is None else size for size in leaf.shape], leaf.dtype)
        for name, leaf in type_.elements
    }


def _zeros(shapes: Any) -> Any:
    with jax.enable_x64(True):
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, np.dtype(leaf.dtype)), shapes)
