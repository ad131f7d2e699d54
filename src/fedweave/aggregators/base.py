"""What an aggregator must have, what it may have, and how it protects sums beside its own.

The protocols are structural, so a user's aggregator need not inherit from them. Each optional
member is in a protocol of its own, since `Aggregator`'s two methods make a whole aggregator.
"""

from typing import Any, ClassVar, Protocol, cast, runtime_checkable

import fedweave as fw
from fedweave.aggregators import fixed_point
from fedweave.errors import FedweaveTypeError, FedweaveValueError
from fedweave.privacy.composition import is_private, is_secure, private_layer

Aggregated = tuple[fw.Value, fw.Value, dict[str, fw.Value]]


@runtime_checkable
class Aggregator(Protocol):
    """Turns the clients' values and weights into one estimate of their weighted mean.

    Any object with these two methods is an aggregator. Both are called while a federated
    computation is traced. Three further members are optional:

    - `inner`, if it wraps another aggregator. See `WrappingAggregator`.
    - `bounded_sum`, if it may be used inside differential privacy. See `BoundedAggregator`.
    - `secure = True`, if the server sees only secure sums. `side_sum` then uses one too.

    Examples:
        >>> class Maximum:
        ...     def initialize(self, value_type):
        ...         return fw.federated_value((), fw.SERVER)
        ...
        ...     def aggregate(self, state, value, weight):
        ...         return state, fw.federated_max(value), {}
        >>> isinstance(Maximum(), fw.aggregators.Aggregator)
        True
    """

    def initialize(self, value_type: fw.Type) -> fw.Value:
        """Creates the state that the aggregator carries from one round to the next.

        Args:
            value_type: The type of one client's value, with no placement.

        Returns:
            The initial state, at the server. It may be `()`.
        """

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> Aggregated:
        """Aggregates one round's values.

        Args:
            state: What `initialize` or the previous round gave, at the server.
            value: Each client's value, at the clients.
            weight: Each client's weight, a scalar at the clients.

        Returns:
            The next state, the estimate of the weighted mean, and a flat dict of metrics, all at
                the server.
        """


class WrappingAggregator(Aggregator, Protocol):
    """An aggregator that changes the clients' values, and passes them on to another.

    Attributes:
        inner: The aggregator that it wraps. `is_private`, `is_secure` and the privacy accountant
            follow this attribute. They do not see differential privacy that is kept under another
            name, so metrics would then be released with no noise, and `fw.privacy.verify` raises.
    """

    inner: Aggregator


class BoundedAggregator(Aggregator, Protocol):
    """An aggregator that may be the `inner` of `dp`, `dp_adaptive` or `dp_ftrl`."""

    def bounded_sum(self, value: fw.Value) -> fw.Value:
        """Sums values that differential privacy has clipped. It is called in place of `aggregate`.

        The guarantee rests on two promises: what a client adds to the sum has no larger an L2 norm
        than its `value`, and nothing else leaves the client. Neither can be checked, so the
        guarantee has `verified=False`.

        Args:
            value: Each client's clipped value, at the clients.

        Returns:
            The unweighted sum in `float64`, at the server.
        """


class SecureAggregator(BoundedAggregator, Protocol):
    """An aggregator that shows the server only secure sums.

    Attributes:
        secure: True. It makes `side_sum` use a secure sum too.
    """

    secure: ClassVar[bool]


class PrivateAggregator(WrappingAggregator, Protocol):
    """An aggregator that adds the noise of differential privacy.

    It is a dataclass, so that `fw.privacy.calibrated` can copy it with another `noise_multiplier`.

    Attributes:
        noise_multiplier: It covers everything that a round releases: the update, the clip's count
            and the metrics.
    """

    noise_multiplier: float

    def private_side_sum(self, value: Any) -> fw.Value | None:
        """Implements `side_sum` under differential privacy.

        Args:
            value: Each client's statistics, at the clients.

        Returns:
            Their clipped and noised sum at the server, or None if metrics have no budget.
        """


class TreeAggregator(PrivateAggregator, Protocol):
    """A private aggregator whose noise is correlated across rounds by tree aggregation.

    Attributes:
        restart_every: The number of rounds after which a new tree starts.
    """

    restart_every: int


class Stateless(Aggregator):
    def initialize(self, value_type: fw.Type) -> fw.Value:
        return fw.federated_value((), fw.SERVER)


class StatelessWrapper(WrappingAggregator):
    """Its state is only that of `inner`."""

    def initialize(self, value_type: fw.Type) -> fw.Value:
        return self.inner.initialize(value_type)


def require_aggregator(name: str, given: object) -> Aggregator:
    # From Python 3.12, `isinstance` with a protocol misses what a wrapper's `__getattr__` gives.
    has_methods = all(hasattr(given, method) for method in ("initialize", "aggregate"))
    if isinstance(given, type) or not has_methods:
        raise FedweaveTypeError(
            f"{name} must have initialize and aggregate methods, got {given!r}. "
            "Build an aggregator, as in fw.aggregators.mean()."
        )
    return cast(Aggregator, given)


def require_bounded(layer: Aggregator) -> BoundedAggregator:
    if not hasattr(layer, "bounded_sum"):  # as `privacy.composition` looks for members
        raise FedweaveValueError(
            f"{type(layer).__name__} cannot be used inside DP: it has no bounded_sum method, so "
            "one client might move its result by more than the clip. These can: mean, secure, "
            "quantised, top_k, finite, clipped and zeroed."
        )
    return cast(BoundedAggregator, layer)


def side_sum(aggregator: Aggregator | None, value: Any) -> fw.Value | None:
    """Sums the clients' statistics, with the protection that `aggregator` gives their values.

    Use it for the metrics of an aggregator or an algorithm of your own, while a round is traced.
    The sum is secure if the aggregator is. Under DP it is clipped and noised, and needs the
    aggregator to have a `metrics_clip`.

    Args:
        aggregator: The aggregator whose protection applies, or None for a plain sum.
        value: Floats and integers at the clients: a `Value`, or a container of them.

    Returns:
        The sum at the server, of the type of one client's `value`. Under DP with no
            `metrics_clip`, None.

    Raises:
        FedweaveError: Under DP, on a second call in one round. The budget covers only one.

    Examples:
        >>> @fw.federated_computation("{int32}@CLIENTS")
        ... def total(counts):
        ...     return fw.aggregators.side_sum(fw.aggregators.secure(1.0), counts)
        >>> print(total([3, 4]))
        7
    """
    if (layer := private_layer(aggregator)) is not None:
        return layer.private_side_sum(value)
    return fixed_point.secure_sum(value) if is_secure(aggregator) else fw.federated_sum(value)


def counted(inner: Aggregator, name: str, flag: fw.Value, metrics: Any) -> dict[str, Any]:
    """`metrics`, with the number of clients whose `flag` is 1. Under DP, that is withheld."""
    return metrics if is_private(inner) else joined({name: side_sum(inner, flag)}, metrics)


def joined(own: dict[str, Any], inner: dict[str, Any]) -> dict[str, Any]:
    """A wrapper's metrics with those of `inner`, which get a prefix where the names clash."""
    clashing = {f"inner_{name}": inner[name] for name in own if name in inner}
    return (joined(clashing, inner) if clashing else inner) | own
