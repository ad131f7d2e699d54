"""Finds the DP layer among composed aggregators, and checks that nothing around it leaks.

This is the one place that recognises `aggregators.base`'s protocols in a user's aggregator. It
does so with `getattr`: from Python 3.12, `isinstance` on a protocol ignores `__getattr__`, and
would miss the DP behind a wrapper that forwards its attributes.
"""

import copy
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

import fedweave as fw
from fedweave.errors import FedweaveValueError
from fedweave.passes.pipeline import plan_of
from fedweave.passes.split import aggregation
from fedweave.types import values

if TYPE_CHECKING:
    from fedweave.aggregators.base import Aggregator, PrivateAggregator


def layers(aggregator: "Aggregator | None") -> Iterator["Aggregator"]:
    """An aggregator and those that it wraps, from the outside in."""
    while aggregator is not None:
        yield aggregator
        aggregator = getattr(aggregator, "inner", None)


def private_layer(aggregator: "Aggregator | None") -> "PrivateAggregator | None":
    """The layer that adds the noise, or None."""
    found = (x for x in layers(aggregator) if hasattr(x, "private_side_sum"))
    return cast("PrivateAggregator | None", next(found, None))


def tree_period(aggregator: "Aggregator | None") -> int | None:
    """The rounds in each tree, if the layer that adds the noise is a `TreeAggregator`."""
    return getattr(private_layer(aggregator), "restart_every", None)


def is_private(aggregator: "Aggregator | None") -> bool:
    """Tells whether an aggregator, or any that it wraps, adds differential privacy.

    Args:
        aggregator: Any aggregator, or None.

    Returns:
        True if `dp`, `dp_adaptive` or `dp_ftrl` is found by following `.inner`.

    Examples:
        >>> private = fw.aggregators.dp(clip=1.0, noise_multiplier=1.0, clients_per_round=100)
        >>> fw.aggregators.is_private(fw.aggregators.zeroed(10.0, private))
        True
    """
    return private_layer(aggregator) is not None


def is_secure(aggregator: "Aggregator | None") -> bool:
    """Tells whether an aggregator, or any that it wraps, uses secure aggregation.

    Args:
        aggregator: Any aggregator, or None.

    Returns:
        True if `secure` is found by following `.inner`.
    """
    return any(getattr(layer, "secure", False) is True for layer in layers(aggregator))


def with_private_layer(aggregator: Any, layer: Any) -> Any:
    """A copy of composed aggregators, with `layer` in place of their DP layer."""
    if aggregator is private_layer(aggregator):
        return layer
    twin = copy.copy(aggregator)
    object.__setattr__(twin, "inner", with_private_layer(aggregator.inner, layer))
    return twin


def require_accounted(aggregator: "Aggregator", value_type: fw.Type) -> None:
    """Raises if a user's wrapper around DP sends something of its own, or asks for two releases."""
    layer = private_layer(aggregator)
    around = itertools.takewhile(lambda x: x is not layer, layers(aggregator))
    if all(type(x).__module__.startswith("fedweave.") for x in around):
        return
    if layer is None or isinstance(layer, _Muted):  # `finite` asks again inside the probe
        return
    muted = _Muted(layer)
    if _uploads(_probe(with_private_layer(aggregator, muted), value_type)) or muted.releases > 1:
        raise FedweaveValueError(
            "A wrapper around DP aggregates more than the DP accounts for, so no guarantee would "
            "hold. Call inner.aggregate once, and send statistics only through side_sum."
        )


def require_one_release(aggregator: Any, value_type: fw.Type, one_round: fw.Computation) -> None:
    """Raises if a round uploads more than one call of the DP layer, with its metrics, would."""
    if _uploads(one_round) - _uploads(_probe(private_layer(aggregator), value_type)):
        raise FedweaveValueError(
            "This round aggregates more than its DP accounts for, so no guarantee would hold. "
            "Call server.aggregate once, and give it whatever else is to be sent as extra=."
        )


@dataclass
class _Muted:
    """The DP layer with zeros for its results, so that any upload that remains has bypassed it."""

    inner: Any
    releases: int = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Any:
        self.releases += 1
        _, result, metrics = self.inner.aggregate(state, value, weight)
        return state, _zeros_like(result), {name: _zeros_like(x) for name, x in metrics.items()}

    def private_side_sum(self, value: Any) -> fw.Value | None:
        total = self.inner.private_side_sum(value)
        return None if total is None else _zeros_like(total)


def _zeros_like(value: fw.Value) -> fw.Value:
    member = value.type_signature.children[0]
    return fw.federated_value(values.build(member, lambda t: np.zeros(t.shape, t.dtype)), fw.SERVER)


def _probe(aggregator: Any, type_: fw.Type) -> fw.Computation:
    """A round of the aggregator alone. The bare DP layer spends its budget for metrics too."""

    @fw.federated_computation(fw.at_clients(type_), "{float32}@CLIENTS")
    def probe(value: fw.Value, weight: fw.Value) -> Any:
        bare = aggregator is private_layer(aggregator)
        total = aggregator.private_side_sum(weight) if bare else None
        outputs = aggregator.aggregate(aggregator.initialize(type_), value, weight)
        return outputs if total is None else (outputs, total)

    return probe


def _uploads(program: fw.Computation) -> Counter[str]:
    phases = plan_of(program._expression).phases
    return Counter(aggregation(step).operator for phase in phases for step in phase.aggregations)
