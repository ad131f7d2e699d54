"""From a table, or a benchmark's arrays, to features, a model and the settings to train it with."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

import fedweave as fw
from fedweave.data import ClientData, Column, Schema
from fedweave.data.groups import count_rows
from fedweave.data.remote import Data
from fedweave.errors import FedweaveValueError, require_count
from fedweave.tabular import models, sources
from fedweave.tabular.declarations import require_declared
from fedweave.tabular.features import Features
from fedweave.tabular.holdout import hold_out
from fedweave.tabular.inputs import Known, fit_inputs, reach
from fedweave.tabular.leaks import leaks
from fedweave.tabular.metadata import metadata_of
from fedweave.tabular.models import Defaults, ModelConfig
from fedweave.tabular.roles import columns_of, declared_schema, with_target
from fedweave.tabular.sources import DataConfig
from fedweave.tabular.survey import Survey, usable_columns
from fedweave.tabular.targets import fit_target
from fedweave.types import TEXT

__all__ = ["DataConfig", "Defaults", "ModelConfig", "Task", "prepare"]


@dataclasses.dataclass(frozen=True)
class Task:
    """`train` and `test` have the columns `x` and `y`. `metadata` describes `model`, no other."""

    train: Data
    test: Data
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
        require_public(rows, columns, data, model)
    own = sources.read_test(data, rows) if source is None or data.test_path else None

    listed_only = () if data.positive else columns[-1].labels
    rows = with_target(rows, target, listed_only, None if private else notes)
    own = own and with_target(own, target, (), None if private else notes)
    options: dict[str, Any] = {"seed": seed, "private": private, "redealt": partition is not None}
    train, test = hold_out(rows, own, data, group=group, notes=notes, **options)
    del rows

    if not (private or train.sizes.any()):
        raise FedweaveValueError("No row is left to train on. Hold out less.")
    columns = columns if private else surveyed(Survey(train), columns, data, model)
    features = fitted(columns, data, model, source is None and train.schema is None, notes)
    schema = declared if private else train.schema or schema_of(train, declared)
    train, test = features.apply(train), features.apply(test)
    warnings = [] if private else list(leaks(features, train))
    if partition is not None:
        count_rows(train := partition(train))
        if private:  # The new clients may happen to have the names of those that are held out.
            owners = np.repeat(np.arange(len(test)), test.sizes)
            test = test.take(np.arange(len(owners)), owners, [f"test {name}" for name in test])
    built = with_model(train, test, features, columns, schema, hidden, seed, private)
    return dataclasses.replace(built, notes=notes, warnings=warnings)


def with_model(
    train: Data,
    test: Data,
    features: Features,
    columns: list[Known],
    schema: Schema,
    hidden: tuple[int, ...],
    seed: int,
    private: bool,
) -> Task:
    """The built-in model for these features, and the defaults that suit it."""
    model = models.build(features, models.first_params(features, hidden, seed), train.batch_type)
    extent = reach(features.inputs, columns)
    defaults = models.defaults(features, hidden, extent, len(train), private)
    return Task(train, test, model, metadata_of(schema, features, hidden), [], [], defaults)


def require_public(
    rows: ClientData, columns: list[Known], data: DataConfig, model: ModelConfig
) -> None:
    """Raises unless the features can be chosen with no survey. The last column is the target."""
    text = {name for name, type_ in usable_columns(rows).items() if type_.dtype == TEXT}
    labelled = text | ({columns[-1].name} if model.task == "classification" else set())
    require_declared(columns[:-1] if data.positive else columns, labelled)


def surveyed(
    survey: Survey, columns: list[Known], data: DataConfig, model: ModelConfig
) -> list[Known]:
    """With the facts of the training rows."""
    facts = survey.facts([known.name for known in columns])
    for known in columns:
        found = facts[known.name]
        if known is columns[-1]:
            labelled = bool(data.positive) or model.task == "classification" or found.whole
        else:
            labelled = known.is_category and not known.shape
        if labelled and not found.text:
            facts[known.name] = survey.with_labels(known.name, found)
    return [dataclasses.replace(known, facts=facts[known.name]) for known in columns]


def fitted(
    columns: list[Known], data: DataConfig, model: ModelConfig, benchmark: bool, notes: list[str]
) -> Features:
    positive = tuple(str(v).lower() if isinstance(v, bool) else str(v) for v in data.positive)
    target, why = fit_target(columns[-1], model.task, positive, benchmark)
    notes.insert(0, why)
    return Features(fit_inputs(columns[:-1], notes), target)


def schema_of(data: ClientData, declared: Schema) -> Schema:
    """How a table would be read to give these arrays."""
    kinds: dict[str, Any] = {
        name: "category" if type_.dtype == TEXT else "number"
        for name, type_ in usable_columns(data).items()
    }
    return Schema({name: Column(kind) for name, kind in kinds.items()} | declared.columns)
