"""A statistic: a computation over a cohort, with its privacy guarantee."""

import functools
import warnings
from collections.abc import Callable, Sized
from dataclasses import dataclass, replace
from typing import Any

import fedweave as fw
from fedweave.analytics.columns import Columns
from fedweave.analytics.protection import Protection
from fedweave.backends.context import current
from fedweave.privacy import Spend


@dataclass(frozen=True)
class Noise:
    """Gaussian noise, for sums that one unit moves by at most `sensitivity` in L2 norm."""

    epsilon: float
    multiplier: float
    sensitivity: float

    @property
    def stddev(self) -> float:
        return self.multiplier * self.sensitivity


class Statistic(fw.Computation):
    """A computation from a cohort to a statistic of all its rows, with its guarantee under DP.

    The functions of `fw.analytics` build one. Like any computation it can be called inside another,
    explained and saved. A saved one loses these attributes, but `fw.privacy.verify` still gives its
    guarantee. Under DP for whole clients, a call warns if they are too few to outweigh the noise.

    Attributes:
        sensitivity: Under DP, the most that one unit, such as a client or a patient, moves the sums
            behind the result, in L2 norm. Otherwise None.
        noise_stddev: The standard deviation of the noise on each of those sums, or 0. For a unit
            within a client, each client adds this much, so `k` clients give `sqrt(k)` times it.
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
        return self._spend and replace(self._spend, simulated=self._seeded)

    @functools.cached_property
    def _spend(self) -> Spend | None:
        if not (self._noise and (budget := self._protection.budget)):
            return None
        spend = fw.privacy.verify(self, delta=budget.delta)
        if not self._protection.at_clients:
            sees = "only the sum" if self._protection.secure else "each client's share"
            spend = replace(spend, trusted=f"the coordinator, which adds the noise and sees {sees}")
        method = "PLD, one call" + (", with a threshold" if self.threshold else "")
        # Calibration rounds the noise up, so the epsilon that was asked for is an upper bound too.
        return replace(spend, epsilon=max(spend.epsilon, self._noise.epsilon), method=method)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._seeded |= current().seed is not None
        cohort = next(iter([*args, *kwargs.values()]), None)
        if isinstance(cohort, Sized) and not isinstance(cohort, fw.Value):
            self._warn_if_drowned(len(cohort))
        try:
            return super().__call__(*args, **kwargs)
        except fw.FedweaveError as error:
            if "max_input" in error.message and not self._noise:
                error.add_context(
                    f"In {self.__name__}, a client has a value outside its column's range, or more "
                    f"than max_rows={self._protection.max_rows} rows. Widen that in the protection."
                )
            raise

    def _warn_if_drowned(self, clients: int) -> None:
        """Warns if even the largest count that so many clients can give is lost in the noise."""
        if not (self._noise and clients) or self._protection.at_clients:
            return
        if self.threshold:  # each client has one vote for a string
            most, needed = clients, self.threshold
            advice = "ask for a histogram of declared categories, with unit='row'"
        else:
            most, needed = clients * self._protection.max_rows, 2 * self.noise_stddev
            advice = "protect a smaller unit: give fw.analytics.dp unit='row'"
        if most < needed:
            warnings.warn(
                f"The noise will drown this {self.__name__}: its standard deviation is "
                f"{self.noise_stddev:.3g}, and a cohort of {clients} gives counts of at most "
                f"{most}. Use more clients, or {advice} or the name of a column of ids.",
                stacklevel=3,
            )
