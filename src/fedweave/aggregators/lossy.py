"""Keeps a model's state out of lossy compression.

An error in an update is only noise, but one in the change of a running variance can make that
negative. So the state is sent exactly, with the same protection as the rest.
"""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import fedweave as fw
from fedweave.aggregators import vectors
from fedweave.aggregators.base import Aggregated, Stateless, side_sum
from fedweave.types import containers


class Update(NamedTuple):
    """What a client gives the aggregator, if that is more than the change in its parameters."""

    delta: Any
    state: Any
    extra: Any


class Lossy(Stateless, abc.ABC):
    @abc.abstractmethod
    def compressed_mean(self, value: fw.Value, weight: fw.Value) -> tuple[Any, dict[str, Any]]:
        """An estimate of the weighted mean, and metrics."""

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        if not _has_model_state(vectors.member(value)):
            return state, *self.compressed_mean(value, weight)
        rest, weighed = fw.federated_map(_parted, (value, weight))
        mean, metrics = self.compressed_mean(rest, weight)
        return state, fw.federated_map(_joined, (mean, side_sum(self, weighed))), metrics


def _has_model_state(type_: fw.Type) -> bool:
    container = isinstance(type_, fw.StructType) and containers.python_class(type_.container)
    return container is Update and bool(Update(*type_.children).state.leaves)


@fw.jax_computation
def _parted(update: Update, weight: jax.Array) -> Any:
    weight = weight.astype(jnp.float32)
    return update._replace(state=()), (jax.tree.map(lambda x: x * weight, update.state), weight)


@fw.jax_computation
def _joined(mean: Update, totals: Any) -> Update:
    return mean._replace(state=vectors.divide(*totals))
