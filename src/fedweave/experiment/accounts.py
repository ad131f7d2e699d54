"""What a run has spent of its clients' privacy, by its ledger and the sampler that really ran."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fedweave as fw
from fedweave.data.samplers import Sampler
from fedweave.errors import FedweaveValueError
from fedweave.experiment.folder import LEDGER, Privacy
from fedweave.experiment.ledger import Ledger
from fedweave.privacy.nests import private_layer


def amplifying_rate(aggregator: Any, sampler: Sampler, seeded: bool) -> float | None:
    """The Poisson rate that accounting may use. A seeded run stands for one with secret cohorts."""
    tree = hasattr(private_layer(aggregator), "restart_every")
    return sampler.sampling_rate if (sampler.secret or seeded) and not tree else None


class Account:
    def __init__(
        self, aggregator: Any, sampler: Sampler, delta: float, seeded: bool, folder: Path | None
    ) -> None:
        self._aggregator, self._delta, self._seeded = aggregator, delta, seeded
        self._rate = amplifying_rate(aggregator, sampler, seeded)
        self._path = folder and folder / LEDGER
        self.ledger = Ledger(self._path, replays=seeded)

    def require_lines(self, count: int) -> None:
        if self.ledger.lines < count:
            raise FedweaveValueError(
                f"{self._path} has {self.ledger.lines} lines, and had {count} at the checkpoint. "
                "Restore it: without it, what the run has spent is unknown."
            )

    def charge(self, number: int, cohort: Sequence[str], population: int) -> None:
        # Where the guarantee rests on cohorts being secret, they are not written down.
        unnamed = self._rate is not None or len(cohort) == population
        self.ledger.charge(number, None if unnamed else cohort)

    def spent(self, by_round: int | None = None) -> "fw.privacy.Spend":
        """All that was spent or, where a seeded run is replaying its ledger, that up to a round."""
        attempts = self.ledger.participations[: by_round if self._seeded else None]
        joined = attempts[-1]
        if hasattr(private_layer(self._aggregator), "restart_every"):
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


def recorded(spend: "fw.privacy.Spend") -> Privacy:
    bound = spend.epsilon if math.isfinite(spend.epsilon) else None
    return Privacy(bound, spend.delta, spend.simulated, str(spend))
