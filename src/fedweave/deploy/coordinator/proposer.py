"""Describes an experiment, so that a site can build its programs and approve it once."""

from collections.abc import Mapping
from typing import Any

import msgspec

from fedweave.deploy.protocol.proposals import (
    LONGEST_TITLE,
    Proposal,
    SurveyFindings,
    TrainingDescription,
    TrainingScope,
)
from fedweave.experiment.config.file import Experiment
from fedweave.experiment.runner import ReadyExperiment
from fedweave.tabular.recipe import NUMBERS, TableRecipe


class Proposer:
    """A run that has a survey keeps the description that it had then, before its defaults."""

    def __init__(self, run: str, data: str) -> None:
        self._run, self._data, self._has_survey = run, data, False
        self._description: TrainingDescription | None = None
        self._fitted = SurveyFindings()

    def describe(self, experiment: Experiment) -> None:
        """The user's own code has no description, and DP-SGD is judged by each site's budget."""
        sampler = experiment.sampler if experiment.privacy else None  # which sets the noise
        parts = experiment.algorithm, experiment.aggregator, experiment.privacy, sampler
        is_own = any(layer.is_own for part in filter(None, parts) for layer in part.layers())
        if is_own or experiment.own_model or experiment.budget.unit:
            return
        tables, passes = experiment.tables(), ("batch_size", "epochs", "steps")
        tables["training"] = {k: v for k, v in tables["training"].items() if k in passes}
        tables["sampler"] = sampler and sampler.table()
        kept = {key: tables[key] for key in TrainingDescription.__struct_fields__ if key in tables}
        self._description = msgspec.convert(kept, TrainingDescription)

    def settle(self, ready: ReadyExperiment, answers: Mapping[str, Any]) -> None:
        if not self._has_survey:
            self.describe(ready.experiment)
        rows = int(answers[NUMBERS]["values"]["count"][-1]) if answers else None  # the target's
        self._fitted = SurveyFindings(ready.task.defaults.client_rate, rows)

    def proposal(self, table: TableRecipe | None) -> Proposal | None:
        if self._description is None or table is None:
            return None
        self._has_survey |= table.features is None
        terms = table.unfitted, self._description, self._has_survey, self._fitted
        return Proposal(self._run[:LONGEST_TITLE], (TrainingScope(self._run, self._data, *terms),))
