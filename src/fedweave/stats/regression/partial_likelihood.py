"""Cox's partial likelihood, with Efron's or Breslow's rule for ties.

Each event divides by the summed hazards of the rows at risk. Under Efron's rule, the `k`th of `d`
tied events leaves out the share `k / d` of their own. The Hessian needs no matrix for each time: it
is a sum over the rows, each weighted by its cumulative hazard, less one over the events' means.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fedweave.data.store import MAX_ROWS
from fedweave.stats.pooling.pool import PooledTable
from fedweave.stats.pooling.queries import Arrays, Query, tally
from fedweave.stats.pooling.risk_sets import risk_sums
from fedweave.stats.regression import spans
from fedweave.stats.regression.basis import predictor
from fedweave.stats.regression.newton import Point
from fedweave.types import Array

# The least hazard of a risk set whose sums keep their digits: in a float, and in a secure sum.
_LEAST, _LEAST_SECURE = 1e-250, 1e-22


class PartialLikelihood(NamedTuple):
    """Of a frame's design `x` and its `follow_up`. With no `times`, each client is a stratum."""

    width: int
    times: int | None
    is_efron: bool
    has_entry: bool

    @property
    def queries(self) -> list[Query]:
        common = self.width, self.has_entry
        if self.times is None:
            return [OwnRiskSets(*common, self.is_efron)]
        return [SharedRiskSets(*common, self.times), SharedHazards(*common, self.times)]

    def at(self, pooled: PooledTable, basis: Array, theta: Array) -> Point:
        queries = self.queries
        sets = pooled.total(queries[0], basis=basis, theta=theta)
        if self.times is None:
            return Point(**sets)
        tied = sets["events"]
        time = np.repeat(np.arange(len(tied)), tied)  # of each event
        earlier = np.arange(len(time)) - (np.cumsum(tied) - tied)[time]
        share = earlier / tied[time] * self.is_efron
        with np.errstate(all="ignore"):  # A step that overflows is taken back.
            sums = sets["at_risk"][time] - share[:, None] * sets["happened"][time]
            sums[sums[:, 0] < (_LEAST_SECURE if pooled.pool.protection.secure else _LEAST)] = np.nan
            hazard, spared = (np.bincount(time, x / sums[:, 0], len(tied)) for x in (1, share))
            loss, means = np.log(sums[:, 0]).sum() - sets["eta"], sums[:, 1:] / sums[:, :1]
            found = pooled.total(queries[1], basis=basis, theta=theta, hazard=hazard, spared=spared)
            return Point(loss, found["score"], found["information"] - means.T @ means)


class _CoxQuery(Query, frozen=True):
    width: int
    has_entry: bool

    @property
    def given(self) -> dict[str, str]:
        return predictor(self.width)

    def _over_times(
        self, x: jax.Array, risk: jax.Array, follow_up: jax.Array, times: int
    ) -> tuple[jax.Array, jax.Array]:
        """The `risk_sums` of the risk, and of its products with `x`."""
        weighted = jnp.hstack([risk[:, None], risk[:, None] * x])
        at_risk, happened = risk_sums(follow_up, weighted, times)
        if self.has_entry:
            at_risk = spans.at_each_time(follow_up[:, 0], follow_up[:, 1], weighted, times)
        return at_risk, happened

    def _over_rows(
        self, x: jax.Array, risk: jax.Array, follow_up: jax.Array, hazard: Any, spared: Any
    ) -> Arrays:
        """`spared` is the part of each time's hazard that Efron's rule spares its own events."""
        entry, exit_, event = (follow_up[:, k] for k in range(3))
        if self.has_entry:
            cumulative = spans.in_each_span(entry, exit_, hazard)
        else:
            cumulative = jnp.where(exit_ > 0, hazard.cumsum()[exit_ - 1], 0)
        expected = risk * (cumulative - jnp.where(event == 1, spared[exit_ - 1], 0))
        return {"score": (event - expected) @ x, "information": x.T @ (x * expected[:, None])}


class SharedRiskSets(_CoxQuery, frozen=True):
    times: int
    words: ClassVar[int] = 6  # There are many sums, and they are of columns in a known scale.

    @property
    def batch_size(self) -> int:
        return max(1024, 1 << self.times.bit_length())

    def terms(self, batch: Arrays, given: Arrays) -> Arrays:
        x, follow_up = batch["x"] @ given["basis"], batch["follow_up"]
        eta, event = x @ given["theta"], follow_up[:, 2].astype(jnp.int64)
        at_risk, happened = self._over_times(x, jnp.exp(eta), follow_up, self.times)
        events = tally(follow_up[:, 1] - 1, event, self.times)
        return {"at_risk": at_risk, "happened": happened, "events": events, "eta": eta @ event}


class SharedHazards(_CoxQuery, frozen=True):
    times: int

    @property
    def given(self) -> dict[str, str]:
        return super().given | dict.fromkeys(["hazard", "spared"], f"float64[{self.times}]")

    def terms(self, batch: Arrays, given: Arrays) -> Arrays:
        x = batch["x"] @ given["basis"]
        risk = jnp.exp(x @ given["theta"])
        return self._over_rows(x, risk, batch["follow_up"], given["hazard"], given["spared"])


class OwnRiskSets(_CoxQuery, frozen=True):
    """Both of those steps at once, within a client. No time leaves it."""

    is_efron: bool

    @property
    def batch_size(self) -> int:
        return MAX_ROWS  # A risk set is of all the client's rows.

    def terms(self, batch: Arrays, given: Arrays) -> Arrays:
        x, follow_up = batch["x"] @ given["basis"], batch["follow_up"]
        _, exit_, event, earlier, tied = follow_up.T
        time, times, happens = exit_ - 1, x.shape[0], event == 1
        eta = x @ given["theta"]
        risk = jnp.exp(eta := eta - eta.max())
        at_risk, happened = self._over_times(x, risk, follow_up, times)
        share = earlier.astype(jnp.float64) / jnp.maximum(tied, 1) * self.is_efron
        sums = at_risk[time] - share[:, None] * happened[time]
        sums = jnp.where(sums[:, :1] < _LEAST, jnp.nan, sums)
        inverse = jnp.where(happens, 1 / sums[:, 0], 0)
        hazard, spared = tally(time, inverse, times), tally(time, inverse * share, times)
        found = self._over_rows(x, risk, follow_up, hazard, spared)
        means = jnp.where(happens[:, None], sums[:, 1:] * inverse[:, None], 0)
        return {
            "loss": jnp.where(happens, jnp.log(sums[:, 0]) - eta, 0).sum(),
            "score": found["score"],
            "information": found["information"] - means.T @ means,
        }
