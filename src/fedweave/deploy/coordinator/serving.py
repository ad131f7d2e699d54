"""Runs an experiment at the sites: the survey of their tables, the rounds, and the final model."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

import fedweave as fw
from fedweave.aggregators import is_secure
from fedweave.data import ClientData, Column, Schema, split_clients
from fedweave.deploy.coordinator.backend import Coordinator
from fedweave.deploy.coordinator.references import SiteData
from fedweave.deploy.coordinator.samples import sample_of
from fedweave.deploy.coordinator.site_survey import SiteSurvey
from fedweave.deploy.protocol.manifest import TableRecipe
from fedweave.deploy.site.tables import TEST, TRAIN
from fedweave.errors import FedweaveValueError
from fedweave.experiment import loading, runner, scores, task
from fedweave.experiment.config import builders
from fedweave.experiment.config.file import Experiment
from fedweave.experiment.loop import Result
from fedweave.experiment.storage.accounts import require_deployable
from fedweave.experiment.storage.folder import MODEL
from fedweave.experiment.task import Task
from fedweave.names import listed
from fedweave.tabular import models, survey
from fedweave.tabular.inputs import Known
from fedweave.tabular.roles import columns_of, declared_schema
from fedweave.tabular.sources import same_column
from fedweave.types import TEXT

SURVEY, MANIFEST = "survey.fw", "manifest.json"


def require_servable(experiment: Experiment) -> None:
    simulated = {
        "data.function": experiment.source,
        "data.test_path": experiment.data.test_path,
        "[partition]": experiment.partition,
    }
    if given := [key for key, value in simulated.items() if value]:
        raise FedweaveValueError(
            f"Each site brings its own rows, so leave out {' and '.join(given)}."
        )
    if experiment.privacy:
        require_deployable(experiment.seed, builders.sampler(experiment))


class Serving:
    """With `surveys`, features are fitted to the sites' statistics, except under DP."""

    def __init__(
        self,
        experiment: Experiment,
        coordinator: Coordinator,
        out: Path,
        resume: bool,
        wait: float,
        surveys: bool,
        tell: Callable[[str], None],
    ) -> None:
        self._coordinator, self._out, self._resume = coordinator, out, resume
        self._wait, self._tell, self._files = wait, tell, dict[str, bytes]()
        if resume and (out / MANIFEST).exists():  # Its features are settled, one way or the other.
            surveys = (out / SURVEY).exists()
        self._surveys = surveys and not experiment.privacy
        self.plan = runner.planned(experiment, out if resume else None, self._task)

    def train(self, progress: bool) -> Result:
        plan, coordinator = self.plan, self._coordinator
        options, rounds = plan.experiment.training, plan.experiment.rounds or 0
        train, test = plan.task.train, plan.task.test
        assert isinstance(train, SiteData) and isinstance(test, SiteData)
        # The held-out scores are exact even under DP, but as secure as the rounds are.
        guard = fw.aggregators.secure(1.0) if is_secure(plan.process.aggregator) else None
        evaluation, personal = scores.evaluation_of(plan.process, aggregator=guard)
        held_out = test.batches(scores.rows_for(size := options.batch_size or 1))

        def arguments(params: Any) -> list[Any]:
            states = [train.client_states(plan.process).get(test)] if personal else []
            return [params, held_out, *states]

        cohorts = [train.batches(size, options.epochs or 1, options.steps), held_out]
        # A round that fails, or is cut off by a restart, counts against the limit too.
        self._offer([plan.process, evaluation], cohorts, rounds + rounds // 10 + 10)
        train.files = self._files | {MANIFEST: msgspec.json.encode(coordinator._manifest)}
        plan = dataclasses.replace(plan, evaluate=lambda params: evaluation(*arguments(params)))
        with fw.using(coordinator):
            result = plan.train(self._out, self._resume, progress)
        coordinator._finish((self._out / MODEL).read_bytes(), evaluation, arguments(result.params))
        return result

    def _offer(self, programs: list[Any], cohorts: list[Any], rounds: int) -> None:
        name = self._out.resolve().name
        digest = self._coordinator._offer(name, programs, cohorts, rounds, self._table)
        self._tell(f"Waiting for the sites to approve the manifest {digest}")
        self._tell(f"Ready: {listed(self._coordinator.wait(self._wait))}.")

    def _task(self, experiment: Experiment) -> Task:
        config, seed, notes = experiment.data, experiment.public_seed, list[str]()
        declared = declared_schema(config, private := experiment.privacy is not None)
        sample = sample_of(config, declared)
        training, testing, share = self._split(experiment, notes)
        own = experiment.own_model
        if own and experiment.inputs == "columns":
            columns = [*survey.usable_columns(sample)]
            group = next((name for name in columns if same_column(name, config.group)), None)
            schema = _agreed(sample, declared, columns)
            self._table = TableRecipe(schema, None, (), group, share, seed, columns, None)
            rows = survey.numeric(sample).take(np.arange(0))
            model = loading.own_model(own, rows, seed, None)
            train, test = self._sides(rows, training, testing)
            return Task(train, test, model, {}, notes, [], loading.PLAIN)

        known, group = columns_of(sample, config, declared, notes, dropped=True)
        columns = [each.name for each in known] + [*filter(None, [group])]
        labels = () if config.positive else known[-1].labels
        schema = _agreed(sample, declared, columns)
        self._table = TableRecipe(schema, known[-1].name, labels, group, share, seed, columns, None)
        if self._surveys:
            known = self._surveyed(experiment, sample, known, training)
        else:
            task.require_public(sample, known, config, experiment.model)
        features = task.fitted(known, config, experiment.model, sample.schema is None, notes)
        self._table = msgspec.structs.replace(self._table, features=features)
        rows = features.apply(sample).take(np.arange(0))
        train, test = self._sides(rows, training, testing)
        schema, hidden = (
            schema or task.schema_of(sample, declared),
            models.hidden_widths(experiment.model),
        )
        built = task.with_model(train, test, features, known, schema, hidden, seed, private)
        built.notes.extend(notes)
        return built if own is None else loading.with_own_model(built, own, rows, seed)

    def _surveyed(
        self, experiment: Experiment, sample: ClientData, known: list[Known], sites: list[str]
    ) -> list[Known]:
        types, earlier = survey.usable_columns(sample), self._out / SURVEY
        labelled = [
            each.name
            for each in known
            if each is known[-1] or types[each.name].dtype == TEXT or each.is_category
        ]
        answers = earlier.read_bytes() if self._resume and earlier.exists() else None
        asking = SiteSurvey(sample, self._coordinator, sites, labelled, self._offer, answers)
        known = task.surveyed(asking, known, experiment.data, experiment.model)
        self._files[SURVEY] = asking.answers
        return known

    def _split(
        self, experiment: Experiment, notes: list[str]
    ) -> tuple[list[str], list[str], float | None]:
        """The sites that train, those that test, and the share of its rows that each holds out."""
        config, sites = experiment.data, [*self._coordinator.roster.sites]
        by_site = config.hold_out == "clients" or same_column(config.group, config.client)
        if not (by_site or experiment.privacy):
            notes.append(f"Testing on {config.test:.0%} of each site's rows.")
            return sites, sites, config.test
        if experiment.privacy and (config.hold_out == "rows" or (config.group and not by_site)):
            raise FedweaveValueError(
                "A private run holds out whole sites. Remove hold_out and group."
            )
        names = ClientData.from_arrays(np.zeros(len(sites)), sites)
        train, test = (
            side.client_ids for side in split_clients(names, config.test, experiment.public_seed)
        )
        notes.append(f"Testing at {listed(test)}, which will not train.")
        return train, test, None

    def _sides(
        self, rows: ClientData, training: list[str], testing: list[str]
    ) -> tuple[SiteData, SiteData]:
        train, test = (self._coordinator.data(rows.batch_type, name) for name in (TRAIN, TEST))
        if self._table.test is None:  # Then a change of sites could move one to the other side.
            test.fingerprint += f" at {testing}"
        return train.select(training), test.select(testing)


def _agreed(sample: ClientData, declared: Schema, columns: list[str]) -> Schema | None:
    """Each column's kind, and what was declared. Each site works out how its cells are spelled."""
    if sample.schema is None:
        return None

    def column(name: str) -> Column:
        given = next((c for n, c in declared.columns.items() if same_column(n, name)), Column())
        return msgspec.structs.replace(given, kind=sample.schema.columns[name].kind)  # type: ignore[union-attr]

    return Schema({name: column(name) for name in columns}, declared.header)
