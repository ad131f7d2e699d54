"""A statistic: a computation over a cohort, with its privacy guarantee."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import fedweave as fw
from fedweave.analytics.columns import Columns
from fedweave.analytics.protection import Protection
from fedweave.backends.context import current
from fedweave.privacy import Spend


@dataclass(frozen=True)
class Noise:
    """Gaussian noise, for sums that one client moves by at most `sensitivity` in L2 norm."""

    epsilon: float
    multiplier: float
    sensitivity: float

    @property
    def stddev(self) -> float:
        return self.multiplier * self.sensitivity


class Statistic(fw.Computation):
    """A computation from a cohort to a statistic of all its rows, with its guarantee under DP.

    The functions of `fw.analytics` build one. Like any computation it can be called inside another,
    explained and saved, but a saved one loses these attributes.

    Attributes:
        sensitivity: Under DP, the most that one client moves the sums behind the result, in L2
            norm. Otherwise None.
        noise_stddev: The standard deviation of the noise on each of those sums, or 0.
        threshold: The noisy count that a string must exceed for `heavy_hitters` to show it, or 0.
    """

    def __init__(
        self,
        name: str,
        columns: Columns,
        body: Callable[[fw.Value], fw.Value],
        protection: Protection,
        noise: Noise | None = None,
        threshold: float = 0.0,
    ) -> None:
        cohort_type = fw.at_clients(fw.SequenceType(columns.batch_type))
        traced = fw.federated_computation(lambda cohort: body(cohort), cohort_type)
        super().__init__(traced._expression, traced._packing)
        self.__name__ = name
        self.sensitivity = noise.sensitivity if noise else None
        self.noise_stddev = noise.stddev if noise else 0.0
        self.threshold = threshold
        self._protection, self._noise, self._seeded = protection, noise, False

    @property
    def guarantee(self) -> Spend | None:
        """What each call spends, or None without DP. A seeded call marks it as simulated."""
        if not (self._noise and (budget := self._protection.budget)):
            return None
        sees = "only the sum" if self._protection.secure else "each client's share"
        trusted = f"the coordinator, which adds the noise and sees {sees}"
        method = "PLD, one call" + (", with a threshold" if self.threshold else "")
        epsilon, unit = self._noise.epsilon, "one whole client"
        return Spend(epsilon, budget.delta, unit, trusted, method, self._seeded)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._seeded |= current().seed is not None
        try:
            return super().__call__(*args, **kwargs)
        except fw.FedweaveError as error:
            if "max_input" in error.message:
                error.add_context(
                    f"In {self.__name__}, a client has a value outside its column's range, or more "
                    f"than max_rows={self._protection.max_rows} rows. Widen that in the protection."
                )
            raise
