"""A run in progress.

A round is charged to the ledger, run, checkpointed and then reported, in that order. So whenever
the run is killed, the ledger holds at least what was released. A checkpoint's history never has
the evaluation that only a last round gets, so a run that is extended equals one that never stopped.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from fedweave.data.remote import RemoteData
from fedweave.errors import FedweaveValueError
from fedweave.experiment.divergence import Divergence
from fedweave.experiment.progress import Show
from fedweave.experiment.rounds import Evaluate, Rounds
from fedweave.experiment.storage import folder as files
from fedweave.experiment.storage.accounts import Account
from fedweave.experiment.storage.checkpoints import Checkpoints
from fedweave.experiment.storage.folder import Row, RunFolder
from fedweave.experiment.storage.weights import save_weights
from fedweave.files import append

_CHECKPOINT_SHARE = 0.1  # of a run's time, at most, unless each round must be kept


class Run:
    def __init__(self, rounds: Rounds, evaluate: Evaluate | None, every: int) -> None:
        self.rounds, self._evaluate, self._every = rounds, evaluate, every
        self.history: list[Row] = []
        self.folder: RunFolder | None = None
        self.account: Account | None = None
        self.shows: list[Show] = []
        self._checkpoints: Checkpoints | None = None
        self._due, self._divergence = 0.0, Divergence()

    def begin(self, folder: RunFolder, last: int, warm_start: Any) -> None:
        """Goes on from the folder's newest checkpoint, or makes its first."""
        self.folder = folder
        state_type = self.rounds.process.state_type
        self._checkpoints = Checkpoints(folder.path / files.CHECKPOINTS, state_type)
        if checkpoint := self._checkpoints.newest():
            if len(checkpoint.history) > last:
                raise FedweaveValueError(
                    f"{folder.path} has {len(checkpoint.history)} rounds already, "
                    f"so it cannot end at {last}."
                )
            self.rounds.restore(checkpoint)
            self.history = checkpoint.history
            if self.account:
                self.account.require_lines(checkpoint.ledger_lines)
                self.account.ledger.cover(len(self.history))
        elif folder.history:
            raise FedweaveValueError(f"{folder.path} has no checkpoint left to resume from.")
        else:
            if self.rounds.state is None:
                self.rounds.start(warm_start)
            self._checkpoint()
        # From here on, these would understate what the run has spent.
        for name in (files.SUMMARY, files.REPORT):
            (folder.path / name).unlink(missing_ok=True)
        folder.write_history(self.history)

    def advance(self, number: int, cohort: Sequence[str], is_last: bool) -> None:
        if self.account:
            self.account.charge(number, cohort, len(self.rounds.data))
        data, row = self.rounds.data, dict[str, Any](round=number)
        metrics, recount = self.rounds.advance(number, cohort)
        row |= metrics | row
        self._divergence.check(row, cohort, recount)
        del recount  # which holds the last round's state
        if self.account is None:  # Under DP, not even the size of a cohort is released.
            row["clients"] = data.counted() if isinstance(data, RemoteData) else len(cohort)
        elif number.bit_count() == 1:  # Accounting takes longer than most rounds.
            row |= self._spend(number)
        if self._evaluate and number % self._every == 0:
            row |= self.rounds.evaluated(self._evaluate, number)
        self.history.append(row)
        unseeded_noise = self.account is not None and self.rounds.seed is None
        costly_to_redo = unseeded_noise or isinstance(data, RemoteData)
        if is_last or costly_to_redo or time.monotonic() >= self._due:
            self._checkpoint()
        if self.folder:
            append(self.folder.path / files.METRICS, msgspec.json.encode(row) + b"\n")
        for show in self.shows:
            show(row)

    def end(self, metadata: Mapping[str, str]) -> None:
        if self.folder and self.rounds.has_params:
            path, model = self.folder.path / files.MODEL, self.rounds.process.model
            save_weights(self.rounds.params, path, metadata, model)
        last = self.history[-1]
        if self._evaluate and last["round"] % self._every:
            last |= self.rounds.evaluated(self._evaluate, last["round"])
        last |= self._spend(None)
        for show in self.shows:
            show(last)
        if self.folder:
            self.folder.write_history(self.history)

    def _spend(self, by_round: int | None) -> Row:
        privacy = self.account and self.account.recorded(by_round)
        return {"epsilon": privacy.epsilon, "delta": privacy.delta} if privacy else {}

    def _checkpoint(self) -> None:
        if self._checkpoints:
            started, lines = time.monotonic(), self.account.ledger.lines if self.account else 0
            self._checkpoints.save(self.rounds.snapshot(self.history, lines))
            self._due = started + (time.monotonic() - started) / _CHECKPOINT_SHARE
