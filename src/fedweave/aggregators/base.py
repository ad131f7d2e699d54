"""What every aggregator offers."""

from typing import Any, Protocol, runtime_checkable

import fedweave as fw


@runtime_checkable
class Aggregator(Protocol):
    """Both methods are called while a federated computation is traced."""

    def initialize(self, value_type: fw.Type) -> fw.Value:
        """The first state, at the server, for aggregating values of this unplaced type."""

    def aggregate(self, state: fw.Value, value: fw.Value, weight: fw.Value) -> tuple[Any, Any, Any]:
        """The next state, an estimate of the weighted mean, and a flat dict of metrics.

        `value` and `weight` are at the clients, and all else is at the server.
        """
