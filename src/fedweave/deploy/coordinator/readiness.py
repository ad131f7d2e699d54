"""A coordinator's waits: for standing sites to connect, and for sites to decide on an offer."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from fedweave.deploy.coordinator.hub import READY, Hub, is_decided, reasons
from fedweave.deploy.protocol.messages import WITHHELD, Catalogue
from fedweave.errors import FedweaveRuntimeError
from fedweave.names import listed, quoted

_QUIET = 5  # seconds of waiting for sites, before it says so


@dataclass(frozen=True)
class Readiness:
    """With no `quorum`, every site is needed. `say` tells the analyst what is being waited for."""

    hub: Hub
    quorum: int | None
    say: Callable[[str], None]

    def catalogues(self, sites: list[str], seconds: float) -> dict[str, Catalogue]:
        start, self.hub.activity, quiet = time.monotonic(), "waiting for sites", _QUIET * 1.0
        self.hub.inquire()
        while True:
            seen, found = self.hub.changes, self.hub.catalogues()
            absent, waited = [name for name in sites if name not in found], time.monotonic() - start
            if not absent or (waited >= seconds and len(found) >= (self.quorum or len(sites))):
                return dict(sorted(found.items()))
            if waited >= seconds:
                raise FedweaveRuntimeError(f"After {seconds:g} s, {listed(absent)} did not answer.")
            if waited > quiet:
                self.say(f"Waiting for {listed(absent)} to connect.")
                quiet = math.inf
            self.hub.wait(seconds - waited, seen)

    def ready(
        self, sites: list[str], seconds: float, may_relent: bool, may_withhold: bool = False
    ) -> list[str]:
        """A site that only joined `may_relent`, as its operator can start it on other terms.

        With `may_withhold`, it also returns once a site withholds the offer for a minimum count.
        """
        deadline, told = time.monotonic() + seconds, set[str]()
        quorum, self.hub.activity = min(self.quorum or len(sites), len(sites)), "waiting for sites"
        while True:
            seen, states, pending = self.hub.changes, self.hub.states(sites), self.hub.pending()
            ready, left = [n for n in sites if states[n] == READY], deadline - time.monotonic()
            is_over = all(map(is_decided, states.values())) or left <= 0
            shy = self.withholding(sites).keys() if may_withhold else set[str]()
            if (len(ready) >= quorum and is_over) or (shy and (is_over or pending)):
                return ready
            final = self.hub.standing() if may_relent else {*sites}
            lost = {n for n in final & {*sites} - {*ready, *shy} if is_decided(states[n])}
            if len(sites) - len(lost) < quorum:
                raise FedweaveRuntimeError(f"Too few sites will take part.{reasons(states)}")
            if left <= 0:
                raise FedweaveRuntimeError(
                    f"After {seconds:g} s, {len(ready)} of {len(sites)} sites are ready, "
                    f"and {quorum} must be.{reasons(states)}"
                )
            for name in sorted(pending.keys() - told):
                self.say(f"The request {pending[name]} waits for the operator of {quoted(name)}.")
            told |= pending.keys()
            self.hub.wait(left, seen)

    def withholding(self, sites: list[str]) -> dict[str, str]:
        said = {n: state.removeprefix("refused: ") for n, state in self.hub.states(sites).items()}
        return {name: why for name, why in said.items() if why.startswith(WITHHELD)}
