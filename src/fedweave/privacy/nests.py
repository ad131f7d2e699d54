"""Finds the DP layer of a nest of aggregators, and checks that nothing around it leaks.

That layer is a frozen dataclass with `private_side_sum`, and a `noise_multiplier` that is the
price of a whole round. It has `restart_every` if its noise comes from a tree.
"""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import fedweave as fw
from fedweave.errors import FedweaveValueError


def layers(aggregator: Any) -> Iterator[Any]:
    """The aggregators of a nest, from the outside in."""
    while aggregator is not None:
        yield aggregator
        aggregator = getattr(aggregator, "inner", None)


def private_layer(aggregator: Any) -> Any:
    """The layer that adds the noise, or None."""
    return next((x for x in layers(aggregator) if hasattr(x, "private_side_sum")), None)


def ends_in_secure_sum(aggregator: Any) -> bool:
    return any(getattr(layer, "secure", False) is True for layer in layers(aggregator))


def with_private_layer(aggregator: Any, layer: Any) -> Any:
    """A copy of a private nest, with `layer` in place of its own."""
    if aggregator is private_layer(aggregator):
        return layer
    twin = copy.copy(aggregator)
    object.__setattr__(twin, "inner", with_private_layer(aggregator.inner, layer))
    return twin


def require_accounted(aggregator: Any, value_type: fw.Type) -> None:
    """Raises if a user's wrapper around DP sends something of its own, or asks for two releases."""
    if all(type(x).__module__.startswith("fedweave.") for x in layers(aggregator)):
        return
    if (layer := private_layer(aggregator)) in (None, aggregator):
        return
    watched = _Watched(layer)
    sent = _uploads(with_private_layer(aggregator, watched), value_type)
    if watched.releases > 1 or sent - _uploads(layer, value_type):
        raise FedweaveValueError(
            "A wrapper around DP aggregates more than the DP accounts for, so no guarantee would "
            "hold. Call the inner once, and send statistics only through side_sum."
        )


@dataclass
class _Watched:
    inner: Any
    releases: int = 0

    def initialize(self, value_type: fw.Type) -> fw.Value:
        return self.inner.initialize(value_type)

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Any:
        self.releases += 1
        return self.inner.aggregate(state, value, weight)

    def private_side_sum(self, value: Any) -> None:
        """Withheld, since the real one is accounted for."""


def _uploads(aggregator: Any, type_: fw.Type) -> Counter[str]:
    state = fw.federated_computation(lambda: aggregator.initialize(type_)).type_signature.result
    probe = fw.federated_computation(
        lambda state, value, weight: aggregator.aggregate(state, value, weight),
        state,
        fw.at_clients(type_),
        "{float32}@CLIENTS",
    )
    return Counter(sent.operator for phase in fw.explain(probe).phases for sent in phase.uploads)
