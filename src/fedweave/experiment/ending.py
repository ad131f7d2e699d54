"""What a run leaves beside its model: the summary, and the report.

The model is on disk by now. Whatever fails here is a warning, and a note in the report.
"""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

import fedweave as fw
from fedweave.aggregators import is_secure
from fedweave.data import ClientData
from fedweave.errors import FedweaveError
from fedweave.experiment.report import heterogeneity, write_report
from fedweave.experiment.report.baselines import measure_baselines
from fedweave.experiment.stepping import Run
from fedweave.experiment.storage.details import Details, shortened
from fedweave.experiment.storage.folder import REPORT, RunFolder, Summary
from fedweave.tabular import metadata as stored

_LEAST_SECONDS = 3.0  # for each measurement, or a quick run would have time for only one client


@dataclass(frozen=True)
class Ending:
    run: Run
    folder: RunFolder
    test: Any
    warm_start: Any
    metadata: Mapping[str, str]
    seconds: float  # that the rounds took

    def write(self, baselines: bool) -> None:
        summary = self._summary()
        with _or_noted("The summary", summary.details):
            self.folder.write_summary(summary)  # at once, since the rest may be interrupted
        if not self.folder.is_private and isinstance(self.run.rounds.data, ClientData):
            self._measure(summary.details, baselines)
        with _or_noted("The report", summary.details):
            self.folder.write_summary(summary)
            write_report([self.folder.path], self.folder.path / REPORT)

    def _summary(self) -> Summary:
        process, account = self.run.rounds.process, self.run.account
        secure = is_secure(getattr(process, "aggregator", None))
        privacy = account.recorded() if account else None
        summary = Summary(len(self.run.history), None, None, secure, privacy)
        with _or_noted("The count of bytes", summary.details):
            summary.bytes_down, summary.bytes_up = _bytes_sent(process)
        return summary

    def _measure(self, details: Details, baselines: bool) -> None:
        rounds, seconds = self.run.rounds, max(self.seconds, _LEAST_SECONDS)
        with _or_noted("The data's skew", details):
            task = self.metadata.get(stored.KEY)
            target = msgspec.json.decode(task, type=stored.Stored).features.target if task else None
            details.skew = heterogeneity.skew(rounds.rows, target)
        if rounds.has_params and rounds.process.model is not None:
            with _or_noted("The spread over clients", details):
                details.spread = heterogeneity.spread(rounds, self.test, seconds)
        if baselines and (obstacle := self._obstacle()):
            details.notes.append(f"There are no baselines, since {obstacle}.")
        elif baselines and self.test is not None:
            with _or_noted("The baselines", details):
                details.baselines = measure_baselines(
                    rounds, self.run.history, self.test, self.warm_start, seconds
                )

    def _obstacle(self) -> str | None:
        rounds = self.run.rounds
        if not rounds.has_params or rounds.process.model is None:
            return "the process has no model to score"
        if self.test is None or not self.test.sizes.any():
            return "the run has no held-out rows to score them on"
        if rounds.client_states is not None:
            return "an algorithm with state at the clients would not train a lone one fairly"
        if self.folder.manifest.warm != (self.warm_start is not None):
            return "the run was not resumed with the warm start that it began with"
        return None


def _bytes_sent(process: Any) -> list[int | None]:
    phases = fw.explain(process).phases
    down = [item.bytes for phase in phases for item in phase.broadcast]
    up = [item.bytes for phase in phases for upload in phase.uploads for item in upload.items]
    return [None if None in side else sum(filter(None, side)) for side in (down, up)]


@contextlib.contextmanager
def _or_noted(part: str, details: Details) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A user's model or metric may raise anything.
        cause = error.message if isinstance(error, FedweaveError) else repr(error)
        details.notes.append(f"{part} could not be made: {shortened(cause, 300)}")
        warnings.warn(f"{details.notes[-1]} The trained model is safe.", stacklevel=2)
