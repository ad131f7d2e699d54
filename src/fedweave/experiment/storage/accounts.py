"""What a run has spent of its clients' privacy, by its ledger and the sampler that really ran."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import msgspec

import fedweave as fw
from fedweave.backends.context import current
from fedweave.data.samplers import Sampler
from fedweave.errors import FedweaveValueError
from fedweave.experiment.history import Row
from fedweave.experiment.rounds import derived_seed
from fedweave.experiment.storage.folder import LEDGER, Guarantee, RunFolder
from fedweave.experiment.storage.ledger import Charge, Ledger
from fedweave.experiment.storage.summaries import Privacy
from fedweave.privacy.price import CLIENT, Price


def is_amplified(price: Price) -> bool:
    """Whether sampling the clients can lower it. A site knows when its own rows take part."""
    return price.unit == CLIENT and price.restart_every is None


def secret_rate(sampler: Sampler, seeded: bool) -> float | None:
    """The Poisson rate that accounting may use. A seeded run stands for one with secret cohorts."""
    return sampler.sampling_rate if sampler.secret or seeded else None


class Account:
    """Each attempt costs the guarantee's price or, in a run folder, the price stored there."""

    def __init__(
        self,
        guarantee: Guarantee,
        rate: float | None,
        delta: float,
        seeded: bool,
        run: RunFolder | None,
    ) -> None:
        first = (run and run.manifest.guarantee) or guarantee
        self._price = msgspec.structs.replace(first.price, reason=guarantee.price.reason)
        self._caveats = tuple(dict.fromkeys(first.caveats + guarantee.caveats))
        self._rate = rate if is_amplified(self._price) else None
        self._delta, self._seeded = delta, seeded
        self._path = run.path / LEDGER if run else None
        self.ledger = Ledger(self._path, replays=seeded)

    @classmethod
    def of(cls, folder: RunFolder) -> "Account":
        """From the folder of a private run alone."""
        guarantee = folder.manifest.guarantee
        assert guarantee is not None
        terms = {k.removeprefix("loop."): v for k, v in folder.manifest.settings.items()}
        seeded = terms.get("seed") is not None
        rate = terms.get("sampling_rate") if terms.get("secret_cohorts") or seeded else None
        return cls(guarantee, rate, terms.get("delta", math.nan), seeded, folder)

    def require_lines(self, count: int) -> None:
        if self.ledger.lines < count:
            raise FedweaveValueError(
                f"{self._path} has {self.ledger.lines} lines, and had {count} at the checkpoint. "
                "Restore it: without it, what the run has spent is unknown."
            )

    def charged(
        self, number: int, cohort: Sequence[str], population: int
    ) -> AbstractContextManager[object]:
        """Charges an attempt at a round, which is then to run within this block.

        A seed from `fw.using` counts its calls from 0 again when a run resumes. So the attempt gets
        a seed of its own from it, or a later round would repeat an earlier one's noise.
        """
        # Where the guarantee rests on cohorts being secret, they are not written down.
        unnamed = self._rate is not None or len(cohort) == population
        # The run's seed does not bind its sampler, so a redone round may have another cohort.
        digest = _digest(cohort) if self._seeded else None
        outer = None if self._seeded else current().seed
        self.ledger.charge(
            Charge(number, None if unnamed else [*cohort], digest, outer is not None)
        )
        if outer is None:
            return nullcontext()
        return fw.using(
            seed=derived_seed(outer, f"call {current().next_step()}", self.ledger.lines)
        )

    def spent(self, by_round: int | None = None) -> "fw.privacy.Spend":
        """All that was spent or, where a seeded run is replaying its ledger, that up to a round."""
        replaying = self._seeded and not self.ledger.restarts
        attempts = self.ledger.participations[: by_round if replaying else None]
        joined = attempts[-1] if attempts else 0
        if self._price.restart_every is not None:
            # After a restart, the tree's unfinished nodes release earlier rounds with new noise.
            joined *= 1 + self.ledger.restarts
        spend = self._price.spend(
            delta=self._delta,
            rounds=max(len(attempts), joined),
            sampling_rate=self._rate,
            participations=joined,
            simulated=self._seeded or self.ledger.simulated,
        )
        return dataclasses.replace(spend, caveats=self._caveats)

    def metrics(self, by_round: int | None = None) -> Row:
        privacy = self.recorded(by_round)
        return {"epsilon": privacy.epsilon, "delta": privacy.delta}

    def recorded(self, by_round: int | None = None) -> Privacy:
        spend = self.spent(by_round)
        bound = spend.epsilon if math.isfinite(spend.epsilon) else None
        return Privacy(bound, spend.delta, spend.simulated, str(spend), self.ledger.lines)


def _digest(cohort: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(list(cohort)).encode()).hexdigest()[:16]
