"""One group's Kaplan-Meier curve."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fedweave.analytics.protection import numbers_of
from fedweave.stats.results import critical_value, figure
from fedweave.types import Array

_ROUNDING = 1e-10  # of a product of fractions, when it is compared with a half


@dataclass(frozen=True, eq=False, repr=False)
class SurvivalCurve:
    """A step function, which falls at each event's time. After the last event it stays level.

    Attributes:
        nobs: The number of the group's rows.
        times: The times of its events, in order.
        at_risk: The number of rows at risk at each.
        events: The number of events at each.
    """

    nobs: int
    times: Array
    at_risk: Array
    events: Array

    @staticmethod
    def _of(nobs: int, times: Array, at_risk: Array, events: Array) -> "SurvivalCurve":
        return SurvivalCurve(nobs, *(each[events > 0] for each in (times, at_risk, events)))

    @property
    def nevents(self) -> int:
        """The number of events."""
        return int(self.events.sum())

    @property
    def median(self) -> float:
        """When the curve falls to a half, or NaN. If it rests there, the middle of that step."""
        return self._halving(self.survival(self.times))

    def survival(self, times: ArrayLike) -> Any:
        """Gives the chance of having had no event by each time.

        Args:
            times: A time, or a list of them.

        Returns:
            An array of the same shape.
        """
        return self._at(times, np.cumprod(1 - self.events / self.at_risk), 1)

    def std_err(self, times: ArrayLike) -> Any:
        """Gives Greenwood's standard error of `survival`.

        Args:
            times: A time, or a list of them.

        Returns:
            An array of the same shape. It is NaN once the curve has reached zero.
        """
        survivors = np.where(self.at_risk > self.events, self.at_risk - self.events, np.nan)
        variance = np.cumsum(self.events / self.at_risk / survivors)
        return self.survival(times) * np.sqrt(self._at(times, variance, 0))

    def conf_int(self, times: ArrayLike, alpha: float = 0.05) -> tuple[Any, Any]:
        """Gives pointwise confidence intervals of `survival`, on the log-log scale.

        Args:
            times: A time, or a list of them.
            alpha: One less the intervals' level.

        Returns:
            The lower ends, and the upper ends.
        """
        survival = self.survival(times)
        with np.errstate(all="ignore"):  # At 1 the exponent is NaN, and the power is still 1.
            margin = critical_value(alpha) * self.std_err(times) / (survival * -np.log(survival))
            return survival ** np.exp(margin), survival ** np.exp(-margin)

    def median_conf_int(self, alpha: float = 0.05) -> tuple[float, float]:
        """Gives the times at which the two ends of `conf_int` fall to a half.

        Args:
            alpha: One less the interval's level.

        Returns:
            The lower and the upper end. One that is not reached is NaN.
        """
        lower, upper = self.conf_int(self.times, alpha)
        return self._halving(lower), self._halving(upper)

    def to_frame(self) -> pd.DataFrame:
        """Gives a row for each time of an event.

        Returns:
            The columns `time`, `at_risk`, `events`, `survival`, `std_err`, `lower` and `upper`.
        """
        table = pd.DataFrame({"time": self.times, "at_risk": self.at_risk, "events": self.events})
        table = table.assign(survival=self.survival(self.times), std_err=self.std_err(self.times))
        table["lower"], table["upper"] = self.conf_int(self.times)
        return table

    def __repr__(self) -> str:
        return f"<curve of {self.nobs} rows: {self.nevents} events, median {figure(self.median)}>"

    def _at(self, times: ArrayLike, steps: Array, first: float) -> Any:
        wanted = numbers_of("times", times)
        found = np.append(first, steps)[np.searchsorted(self.times, wanted, "right")]
        return np.where(np.isnan(wanted), np.nan, found)[()]

    def _halving(self, steps: Array) -> float:
        reached, passed = (self.times[steps < 0.5 + gap] for gap in (_ROUNDING, -_ROUNDING))
        return float(np.mean([reached[0], *passed[:1]])) if len(reached) else math.nan
