"""What every aggregator offers, and what can be asked of a nest of them.

A wrapper keeps the aggregator that it wraps as `.inner`. That is how a nest is read.
"""

from typing import Any, Protocol, runtime_checkable

import fedweave as fw
from fedweave.aggregators import fixed_point
from fedweave.errors import FedweaveTypeError
from fedweave.privacy.composition import ends_in_secure_sum, private_layer

Aggregated = tuple[Any, Any, dict[str, Any]]


@runtime_checkable
class Aggregator(Protocol):
    """Turns the clients' values and weights into one estimate of their weighted mean.

    Both methods are called while a federated computation is traced.
    """

    def initialize(self, value_type: fw.Type) -> fw.Value:
        """The first state, at the server, for aggregating values of this unplaced type."""

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        """The next state, an estimate of the weighted mean, and a flat dict of metrics.

        `value` and `weight` are at the clients, and all else is at the server.
        """


class Stateless:
    def initialize(self, value_type: fw.Type) -> fw.Value:
        return fw.federated_value((), fw.SERVER)


def require_aggregator(name: str, given: Any) -> Aggregator:
    if isinstance(given, type) or not isinstance(given, Aggregator):
        raise FedweaveTypeError(
            f"{name} must have initialize and aggregate, found {given!r}. "
            "Build one, as in fw.aggregators.mean()."
        )
    return given


def is_private(aggregator: Aggregator | None) -> bool:
    """Whether differential privacy is anywhere in the nest."""
    return private_layer(aggregator) is not None


def is_secure(aggregator: Aggregator | None) -> bool:
    """Whether the nest ends in a secure sum."""
    return ends_in_secure_sum(aggregator)


def side_sum(aggregator: Aggregator | None, value: Any) -> fw.Value | None:
    """The total of statistics at the clients, as well protected as the nest's own aggregate.

    It has the type of `value`: floats and integers. Under DP it is None, unless the nest has a
    budget for metrics. That pays for one call in a round, which is clipped and noised.
    """
    if (layer := private_layer(aggregator)) is not None:
        return layer.private_side_sum(value)
    return fixed_point.secure_sum(value) if is_secure(aggregator) else fw.federated_sum(value)


def counted(inner: Aggregator, name: str, flag: fw.Value, metrics: Any) -> dict[str, Any]:
    """`metrics`, with the number of clients that raised `flag`. Under DP, that is withheld."""
    return metrics if is_private(inner) else joined({name: side_sum(inner, flag)}, metrics)


def joined(own: dict[str, Any], inner: dict[str, Any]) -> dict[str, Any]:
    """A wrapper's metrics with those of its inner, which get a prefix where the names clash."""
    clashing = {f"inner_{name}": inner[name] for name in own if name in inner}
    return (joined(clashing, inner) if clashing else inner) | own
