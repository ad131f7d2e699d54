"""Finds the DP layer among composed aggregators, to ask it for metrics or to tune its noise.

No guarantee rests on what is found here: `flow.py` derives that from the program.

This is the one place that recognises `aggregators.base`'s protocols in a user's aggregator. It
does so with `getattr`: from Python 3.12, `isinstance` on a protocol ignores `__getattr__`, and
would miss the DP behind a wrapper that forwards its attributes.
"""

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

from fedweave.privacy.accounting import Gaussian
from fedweave.privacy.price import CLIENT, Price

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


def declared_price(aggregator: "Aggregator | None") -> Price | None:
    """What its DP layer says that a round costs, if it has one."""
    if (layer := private_layer(aggregator)) is None:
        return None
    gaussians = (Gaussian(layer.noise_multiplier),)
    return Price(CLIENT, gaussians, tree_period(layer), secure=is_secure(layer))
