"""From a table, or a benchmark's arrays, to features, a model and the settings to train it with."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

import fedweave as fw
from fedweave.data import ClientData, Column, Schema
from fedweave.data.grouping import count_rows
from fedweave.errors import FedweaveValueError, require_count
from fedweave.experiment import models, sources
from fedweave.experiment.features import Features
from fedweave.experiment.fitting import Known, fit_inputs, reach
from fedweave.experiment.holdout import hold_out
from fedweave.experiment.leaks import leaks
from fedweave.experiment.models import Defaults, ModelConfig
from fedweave.experiment.public import require_declared
from fedweave.experiment.roles import columns_of, declared_schema, with_target
from fedweave.experiment.sources import DataConfig
from fedweave.experiment.stored import metadata_of
from fedweave.experiment.survey import survey, usable_columns, with_labels
from fedweave.experiment.targets import fit_target
from fedweave.types import TEXT

__all__ = ["DataConfig", "Defaults", "ModelConfig", "Task", "prepare"]


@dataclasses.dataclass(frozen=True)
class Task:
    """`train` and `test` have the columns `x` and `y`. `metadata` describes `model`, no other."""

    train: ClientData
    test: ClientData
    model: "fw.learning.Model"
    metadata: dict[str, str]
    notes: list[str]
    warnings: list[str]
    defaults: Defaults


def prepare(
    data: DataConfig,
    model: ModelConfig,
    *,
    seed: int,
    private: bool,
    partition: Callable[[ClientData], ClientData] | None = None,
    source: ClientData | None = None,
) -> Task:
    """`source` stands in for the rows of `data.path`. `partition` re-deals the training features.

    If `private`, the features, the notes and the defaults depend only on what is declared.
    """
    seed, hidden, notes = require_count("seed", seed), models.hidden_widths(model), list[str]()
    declared = declared_schema(data, private)
    rows = sources.read(data, declared) if source is None else source
    columns, group = columns_of(rows, data, declared, notes, dropped=source is None)
    target = columns[-1].name
    if private:
        text = {name for name, type_ in usable_columns(rows).items() if type_.dtype == TEXT}
        labelled = text | ({target} if model.task == "classification" else set())
        require_declared(columns[:-1] if data.positive else columns, labelled)
    own = sources.read_test(data, rows) if source is None or data.test_path else None

    listed_only = () if data.positive else columns[-1].labels
    rows = with_target(rows, target, listed_only, None if private else notes)
    own = own and with_target(own, target, (), None if private else notes)
    options: dict[str, Any] = {"seed": seed, "private": private, "redealt": partition is not None}
    train, test = hold_out(rows, own, data, group=group, notes=notes, **options)
    del rows

    positive = tuple(str(v).lower() if isinstance(v, bool) else str(v) for v in data.positive)
    benchmark = source is None and train.schema is None
    if not private:
        columns = _surveyed(train, columns, bool(positive) or model.task == "classification")
    fitted, why = fit_target(columns[-1], model.task, positive, benchmark)
    features = Features(fit_inputs(columns[:-1], notes), fitted)
    notes.insert(0, why)
    schema = declared if private else train.schema or _schema_of(train, declared)
    train, test = features.apply(train), features.apply(test)
    warnings = [] if private else list(leaks(features, train))
    if partition is not None:
        count_rows(train := partition(train))
        if private:  # The new clients may happen to have the names of those that are held out.
            owners = np.repeat(np.arange(len(test)), test.sizes)
            test = test.take(np.arange(len(owners)), owners, [f"test {name}" for name in test])
    built = models.build(features, models.first_params(features, hidden, seed), train.batch_type)
    defaults = models.defaults(
        features, hidden, reach(features.inputs, columns), len(train), private
    )
    return Task(
        train, test, built, metadata_of(schema, features, hidden), notes, warnings, defaults
    )


def _surveyed(train: ClientData, columns: list[Known], classes: bool) -> list[Known]:
    """With the facts of the training rows. The last column is the target, maybe of `classes`."""
    if not train.sizes.any():
        raise FedweaveValueError("No row is left to train on. Hold out less.")
    facts = survey(train, {known.name for known in columns})
    for known in columns:
        found = facts[known.name]
        if known is columns[-1]:
            labelled = classes or found.whole
        else:
            labelled = known.is_category and not known.shape
        if labelled and not found.text:
            facts[known.name] = with_labels(train, known.name, found)
    return [dataclasses.replace(known, facts=facts[known.name]) for known in columns]


def _schema_of(data: ClientData, declared: Schema) -> Schema:
    """How a table would be read to give these arrays."""
    kinds: dict[str, Any] = {
        name: "category" if type_.dtype == TEXT else "number"
        for name, type_ in usable_columns(data).items()
    }
    return Schema({name: Column(kind) for name, kind in kinds.items()} | declared.columns)
