"""What a run has spent of its clients' privacy, by its ledger and the sampler that really ran."""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any

import fedweave as fw
from fedweave.data.samplers import Sampler
from fedweave.errors import FedweaveValueError
from fedweave.experiment.history import Row
from fedweave.experiment.storage.folder import LEDGER, RunFolder
from fedweave.experiment.storage.ledger import Ledger
from fedweave.experiment.storage.summaries import Privacy
from fedweave.privacy.composition import tree_period


def amplifying_rate(aggregator: Any, sampler: Sampler, seeded: bool) -> float | None:
    """The Poisson rate that accounting may use. A seeded run stands for one with secret cohorts."""
    return _amplifying(aggregator, sampler.sampling_rate, sampler.secret or seeded)


class Account:
    def __init__(
        self, aggregator: Any, rate: float | None, delta: float, seeded: bool, run: RunFolder | None
    ) -> None:
        self._aggregator, self._rate, self._delta, self._seeded = aggregator, rate, delta, seeded
        self._path = run.path / LEDGER if run else None
        self.ledger = Ledger(self._path, replays=seeded)

    @classmethod
    def of(cls, folder: RunFolder) -> "Account":
        """From the folder alone. The stand-in for the run's aggregator has the same price."""
        terms = {k.removeprefix("loop."): v for k, v in folder.manifest.settings.items()}
        noise, period = terms["noise_multiplier"], terms.get("restart_every")
        inner = fw.aggregators.secure(1.0) if terms.get("secure") else None
        if period is None:
            twin = fw.aggregators.dp(1.0, noise, 1, inner)
        else:
            twin = fw.aggregators.dp_ftrl(1.0, noise, 1, inner, restart_every=period)
        seeded = terms.get("seed") is not None
        rate = _amplifying(twin, terms.get("sampling_rate"), terms.get("secret_cohorts") or seeded)
        return cls(twin, rate, terms.get("delta", math.nan), seeded, folder)

    def require_lines(self, count: int) -> None:
        if self.ledger.lines < count:
            raise FedweaveValueError(
                f"{self._path} has {self.ledger.lines} lines, and had {count} at the checkpoint. "
                "Restore it: without it, what the run has spent is unknown."
            )

    def charge(self, number: int, cohort: Sequence[str], population: int) -> None:
        # Where the guarantee rests on cohorts being secret, they are not written down.
        unnamed = self._rate is not None or len(cohort) == population
        # The run's seed does not bind its sampler, so a redone round may have another cohort.
        digest = _digest(cohort) if self._seeded else None
        self.ledger.charge(number, None if unnamed else cohort, digest)

    def spent(self, by_round: int | None = None) -> "fw.privacy.Spend":
        """All that was spent or, where a seeded run is replaying its ledger, that up to a round."""
        replaying = self._seeded and not self.ledger.restarts
        attempts = self.ledger.participations[: by_round if replaying else None]
        joined = attempts[-1] if attempts else 0
        if tree_period(self._aggregator) is not None:
            # After a restart, the tree's unfinished nodes release earlier rounds with new noise.
            joined *= 1 + self.ledger.restarts
        return fw.privacy.spent(
            self._aggregator,
            delta=self._delta,
            rounds=max(len(attempts), joined),
            sampling_rate=self._rate,
            participations=joined,
            simulated=self._seeded,
        )

    def metrics(self, by_round: int | None = None) -> Row:
        privacy = self.recorded(by_round)
        return {"epsilon": privacy.epsilon, "delta": privacy.delta}

    def recorded(self, by_round: int | None = None) -> Privacy:
        spend = self.spent(by_round)
        bound = spend.epsilon if math.isfinite(spend.epsilon) else None
        return Privacy(bound, spend.delta, spend.simulated, str(spend), self.ledger.lines)


def _amplifying(aggregator: Any, rate: float | None, secret: bool) -> float | None:
    return rate if secret and tree_period(aggregator) is None else None


def _digest(cohort: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(list(cohort)).encode()).hexdigest()[:16]
