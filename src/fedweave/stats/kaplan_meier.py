"""Kaplan-Meier survival curves, and the log-rank test."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

from fedweave.analytics.protection import Protection, numbers_of
from fedweave.errors import FedweaveValueError
from fedweave.frames.fields import Codes
from fedweave.frames.frame import Frame
from fedweave.names import quoted
from fedweave.stats.pooling.analyses import analysis
from fedweave.stats.pooling.census import census
from fedweave.stats.pooling.levels import event_times, levels_of
from fedweave.stats.pooling.pool import Pool
from fedweave.stats.pooling.queries import Arrays, Query
from fedweave.stats.pooling.risk_sets import Observation, risk_sums
from fedweave.stats.pooling.variables import Variables
from fedweave.stats.results import StatsResult, concluded, degrees, figure, interval, p_value
from fedweave.stats.survival_curve import SurvivalCurve
from fedweave.types import Array

EVERYONE = "all"

_MOST_COUNTS = 2_000_000  # times by groups


@analysis
def kaplan_meier(
    data: Any,
    duration: str,
    event: str,
    by: str | None = None,
    *,
    entry: str | None = None,
    at: ArrayLike | None = None,
    where: str | None = None,
    protection: Protection | None = None,
) -> "SurvivalCurves":
    """Estimates survival curves from the clients' pooled rows, and compares them.

    The coordinator learns every event's time and group, even under secure sums. It learns only how
    many rows were censored between one event and the next.

    Args:
        data: A `ClientData`, or the data of real sites.
        duration: The column or expression with the time of each row's event or censoring.
        event: The column or condition that is 1 for an event, and 0 for censoring.
        by: The column or expression whose labels name the groups. By default there is one, `"all"`.
        entry: The time after which each row is at risk, for late entry.
        at: The times of the table `at_risk`. By default, some round ones up to the last event.
        where: A condition that the rows must meet, such as `"age >= 18"`.
        protection: None, or `fw.analytics.secure()` for secure sums.

    Returns:
        The curves. A group with no events gives a warning.

    Examples:
        >>> rows = {"days": [1, 2, 3, 4, 5], "died": [1, 0, 1, 1, 0]}
        >>> data = fw.data.ClientData.from_arrays(rows, clients=["a", "a", "b", "b", "b"])
        >>> curve = fw.stats.kaplan_meier(data, duration="days", event="died").groups["all"]
        >>> print(curve.survival([1, 3.5]).round(3), curve.median)
        [0.8   0.533] 4.0
    """
    variables = Variables(pool := Pool(data, protection), where)
    observed = Observation.of(variables, duration, event, entry)
    group = None if by is None else variables.checked("by", by)
    marks = None if at is None else np.unique(numbers_of("at", at))
    if marks is not None and not (marks.size and np.isfinite(marks).all()):
        raise FedweaveValueError(f"at must be some finite times, got {at!r}.")
    selection = variables.selection(*observed, group)
    counts = census(pool, selection, faults=observed.faults)
    sizes = levels_of(pool, selection, [group])[group] if group else {EVERYONE: counts.kept}

    happenings = event_times(pool, selection, observed.duration, observed.event)
    marks = _round_times(max(happenings, default=0)) if marks is None else marks
    times = np.union1d(happenings, marks)
    if len(times) * len(sizes) > _MOST_COUNTS:
        raise FedweaveValueError(
            f"{len(sizes)} groups at {len(times):,} times are more than {_MOST_COUNTS:,} counts. "
            "Make the times coarser, or take fewer groups."
        )
    codes = Codes(group, (*sizes,)) if group else Codes("0", ("0",))
    frame = Frame(selection, {"group": codes, "follow_up": observed.on(times.tolist())})
    found = pool.open(frame, query := AtRisk(len(sizes), len(times))).total(query)

    at_risk, events = found["at_risk"], found["events"]
    groups = {
        label: SurvivalCurve._of(size, times, at_risk[:, k], events[:, k])
        for k, (label, size) in enumerate(sizes.items())
    }
    pool.warnings += [
        f"The group {quoted(label)} has no events." for label in sizes if not groups[label].nevents
    ]
    table = pd.DataFrame(at_risk[np.searchsorted(times, marks)].T, [*sizes], marks)
    title = f"Kaplan-Meier: {duration} until {event}" + f", by {by}" * bool(group)
    logrank = _logrank(at_risk, events) if len(sizes) > 1 else None
    return concluded(
        SurvivalCurves, pool, counts, title, groups=groups, logrank=logrank, at_risk=table
    )


class LogRank(NamedTuple):
    """The log-rank test that all groups have the same hazard."""

    statistic: float
    df: int
    pvalue: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SurvivalCurves(StatsResult):
    """A survival curve for each group.

    Attributes:
        groups: Each group's curve, by its label, in sorted order.
        logrank: The log-rank test's `statistic`, `df` and `pvalue`, or None for one group.
        at_risk: The numbers at risk, with a row for each group and a column for each time in `at`.
    """

    groups: Mapping[str, SurvivalCurve]
    logrank: LogRank | None
    at_risk: pd.DataFrame

    def to_frame(self) -> pd.DataFrame:
        """Gives a row for each group and each time at which it has an event.

        Returns:
            The columns of `SurvivalCurve.to_frame`, after `group`.
        """
        tables = {label: curve.to_frame() for label, curve in self.groups.items()}
        return pd.concat(tables, names=["group"]).reset_index(level=0).reset_index(drop=True)

    def _shown(self) -> Iterator[str | pd.DataFrame]:
        cells = [
            (f"{c.nobs:,}", f"{c.nevents:,}", figure(c.median), interval(*c.median_conf_int()))
            for c in self.groups.values()
        ]
        yield pd.DataFrame(cells, [*self.groups], ["rows", "events", "median", "95% interval"])
        if test := self.logrank:
            df = degrees(test.df)
            yield f"Log-rank chi-square {figure(test.statistic)} on {df}, p {p_value(test.pvalue)}."


class AtRisk(Query, frozen=True):
    groups: int
    times: int

    @property
    def batch_size(self) -> int:
        return max(1024, 1 << self.times.bit_length())

    def terms(self, batch: Arrays, given: Arrays) -> Arrays:
        member = jax.nn.one_hot(batch["group"], self.groups, dtype=jnp.int64)
        at_risk, events = risk_sums(batch["follow_up"], member, self.times)
        return {"at_risk": at_risk, "events": events}


def _round_times(last: float) -> Array:
    """From zero to at least `last`, in at most six steps."""
    if last <= 0:
        return np.zeros(1)
    power = math.floor(math.log10(last / 6))
    step = next(each for each in (1, 2, 5, 10) if 6 * each * 10.0**power >= last)
    steps = math.ceil(last / (step * 10.0**power))
    return np.array([float(f"{k * step}e{power}") for k in range(steps + 1)])


def _logrank(at_risk: Array, events: Array) -> LogRank:
    everyone, happened = at_risk.sum(1, dtype=float), events.sum(1, dtype=float)
    shares = at_risk / np.maximum(everyone, 1)[:, None]
    spread = happened * (everyone - happened) / np.maximum(everyone - 1, 1)
    excess = events.sum(0) - happened @ shares
    covariance = np.diag(spread @ shares) - shares.T @ (shares * spread[:, None])
    values, vectors = np.linalg.eigh(covariance)
    informative = values > 1e-11 * max(values[-1], 1)
    if not (df := int(informative.sum())):
        return LogRank(math.nan, 0, math.nan)
    statistic = float(((excess @ vectors)[informative] ** 2 / values[informative]).sum())
    return LogRank(statistic, df, float(scipy.special.chdtrc(df, statistic)))
