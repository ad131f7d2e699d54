"""Who is at risk at each time, and what must hold of a duration, an event and an entry."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedweave.frames.fields import FollowUp
from fedweave.names import quoted
from fedweave.stats.pooling.queries import tally
from fedweave.stats.pooling.variables import Variables


class Observation(NamedTuple):
    """Three expressions. A row is at risk after its `entry`, up to and at its `duration`."""

    duration: str
    event: str
    entry: str | None

    @staticmethod
    def of(variables: Variables, duration: Any, event: Any, entry: Any) -> "Observation":
        start = None if entry is None else variables.number("entry", entry)
        ends = variables.number("duration", duration), variables.number("event", event)
        return Observation(*ends, start)

    @property
    def faults(self) -> dict[str, str]:
        duration, event, entry = self
        faults = {
            f"({event}) not in [0, 1]": f"The event {quoted(event)} must be 1, or 0 if a row is "
            f'censored. For other codes, give a condition, as in event="{event} == 2".'
        }
        if entry is None:
            return faults | {f"({duration}) < 0": f"{quoted(duration)} must not be negative."}
        late = f"The duration {quoted(duration)} must be later than the entry {quoted(entry)}."
        return faults | {f"({duration}) <= ({entry})": late}

    def on(self, times: list[float] | None) -> FollowUp:
        return FollowUp(*self, None if times is None else (*times,))


def risk_sums(follow_up: jax.Array, values: jax.Array, times: int) -> tuple[jax.Array, jax.Array]:
    """At each time, the total of `values` over the rows at risk, and over those with an event."""
    entry, exit_, event = (follow_up[:, k] for k in range(3))
    # Going back from the last time, a row joins at its exit and leaves at its entry.
    changes = tally(exit_ - 1, values, times) - tally(entry - 1, values, times)
    happened = tally(exit_ - 1, jnp.where(event[:, None] == 1, values, 0), times)
    return jax.lax.cumsum(changes, reverse=True), happened
