"""From a table, or a benchmark's arrays, to features, a model and the settings to train it with."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

import fedweave as fw
from fedweave.data import ClientData, Column, Schema
from fedweave.data.grouping import count_rows
from fedweave.data.names import Names, listed, quoted
from fedweave.errors import FedweaveValueError, require_count
from fedweave.experiment import models, sources
from fedweave.experiment.features import UNKNOWN, Classes, Features, present
from fedweave.experiment.fitting import Known, fit_inputs, fit_target
from fedweave.experiment.holdout import hold_out
from fedweave.experiment.leaks import leaks
from fedweave.experiment.models import Defaults, ModelConfig
from fedweave.experiment.public import public_schema, require_declared
from fedweave.experiment.sources import DataConfig, same_column
from fedweave.experiment.stored import metadata_of
from fedweave.experiment.survey import survey, usable_columns, with_labels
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
    declared = _declared(data, private)
    rows = sources.read(data, declared) if source is None else source
    columns, group = _columns(rows, data, declared, notes, dropped=source is None)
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
    features = _fitted(train, columns, model.task, positive, private, benchmark, notes)
    schema = declared if private else train.schema or _schema_of(train, declared)
    train, test = features.apply(train), features.apply(test)
    warnings = [] if private else list(leaks(features, train))
    if partition is not None:
        count_rows(train := partition(train))
        if private:  # The new clients may happen to have the names of those that are held out.
            owners = np.repeat(np.arange(len(test)), test.sizes)
            test = test.take(np.arange(len(owners)), owners, [f"test {name}" for name in test])
    built = models.build(features, models.first_params(features, hidden, seed), train.batch_type)
    defaults = models.defaults(features, hidden, len(train), private)
    return Task(
        train, test, built, metadata_of(schema, features, hidden), notes, warnings, defaults
    )


def with_target(
    data: ClientData, target: str, labels: tuple[str, ...], notes: list[str] | None
) -> ClientData:
    """The rows that have a target, and one of `labels` if any. With no `notes`, none is counted."""
    Names(list(usable_columns(data)), "The data").find(target, "which is the target")
    values = data.column(target)
    if values.size != len(values):
        raise FedweaveValueError(
            f"The target {quoted(target)} has the shape {list(values.shape[1:])} in each row. "
            "A built-in model predicts one number or label."
        )
    kept = present(values.ravel())
    unlisted = Classes(target, labels).encode(values) == UNKNOWN if labels else kept & False
    if notes is not None:
        for lost, why in [(~kept, "no value"), (unlisted, "an undeclared label")]:
            if count := int(lost.sum()):
                notes.append(
                    f"Left out {count:,} row{'s' * (count > 1)} with {why} of {quoted(target)}."
                )
        if not (kept & ~unlisted).any():
            raise FedweaveValueError(f"No row has a usable value of the target {quoted(target)}.")
    return data if kept.all() and not unlisted.any() else data.take(kept & ~unlisted)


def _declared(data: DataConfig, private: bool) -> Schema:
    for role, name in [("client", data.client), ("group", data.group)]:
        if same_column(name, data.target):
            raise FedweaveValueError(f"{quoted(str(name))} cannot be both {role} and target.")
    for role, name in [("target", data.target), ("group", data.group)]:
        if any(same_column(name, dropped) for dropped in data.drop):
            raise FedweaveValueError(f"{quoted(str(name))} is the {role}, so it cannot be dropped.")
    schema = Schema.of(data.schema)
    if data.group and not any(same_column(data.group, n) for n in [data.client, *schema.columns]):
        # As text, 007 is not 7, and a long id keeps its last digits.
        columns = schema.columns | {data.group: Column("category")}
        schema = msgspec.structs.replace(schema, columns=columns)
    schema = msgspec.structs.replace(schema, header=tuple(data.columns) or schema.header)
    return public_schema(data, schema) if private else schema


def _columns(
    rows: ClientData, data: DataConfig, declared: Schema, notes: list[str], dropped: bool
) -> tuple[list[Known], str | None]:
    """The inputs and then the target, and the group's column. A table that we read is `dropped`."""
    count_rows(rows)
    types = usable_columns(rows)
    names = Names(list(types), "The data")
    wanted = data.target or next(
        (n for n in ("y", "label") if n in types and not rows.schema), None
    )
    if wanted is None:
        raise FedweaveValueError(f"Name the target: the column to predict, of {listed(types)}.")
    target = names.names[names.find(wanted, "which is the target")]
    group = None
    if data.group and not same_column(data.group, data.client):
        group = names.names[names.find(data.group, "to group by")]
    unusable = [n for n in getattr(rows.batch_type, "names", ()) if n not in {*types, *data.drop}]
    if unusable:
        notes.append(f"Left out {listed(map(str, unusable))}: neither numbers nor one label.")
    if not (dropped and rows.schema):
        for name in set(data.drop) - set(getattr(rows.batch_type, "names", ())):
            names.find(name, "to drop")
    gone = Names([*data.drop, *filter(None, [data.client])], "")

    def by_column(entries: Mapping[str, Any], why: str) -> dict[str, Any]:
        kept = {name: entry for name, entry in entries.items() if gone.get(name) is None}
        return {names.names[names.find(name, why)]: entry for name, entry in kept.items()}

    ranges = by_column(sources.ranges_of(data), "which has a range")
    columns = by_column(declared.columns, "which the schema declares")
    if text := [name for name in ranges if types[name].dtype == TEXT]:
        raise FedweaveValueError(f"{listed(text)} holds text, so it has labels and no range.")
    read = rows.schema.columns if rows.schema else columns
    inputs = [name for name in types if name not in (target, group) and gone.get(name) is None]
    shapes: dict[str, Any] = {name: type_.shape[1:] for name, type_ in types.items()}
    dates = {name for name, column in read.items() if column.kind == "date"}
    known = [
        Known(name, shapes[name], name in dates, columns.get(name), ranges.get(name), None)
        for name in [*inputs, target]
    ]
    return known, group


def _fitted(
    train: ClientData,
    columns: list[Known],
    task: str | None,
    positive: tuple[str, ...],
    private: bool,
    benchmark: bool,
    notes: list[str],
) -> Features:
    """The only step that asks the training clients for statistics."""
    *inputs, target = columns
    if not private:
        if not train.sizes.any():
            raise FedweaveValueError("No row is left to train on. Hold out less.")
        facts = survey(train, {known.name for known in columns})
        for known in columns:
            found, is_target = facts[known.name], known is target
            classes = is_target and (found.whole or positive or task == "classification")
            category = known.declared and known.declared.kind == "category" and not known.shape
            if not found.text and (classes or category):
                facts[known.name] = with_labels(train, known.name, found)
        *inputs, target = (dataclasses.replace(k, facts=facts[k.name]) for k in columns)
    first = list[str]()
    fitted = fit_target(target, task, positive, benchmark, first)
    notes[:0] = first
    return Features(fit_inputs(inputs, notes), fitted)


def _schema_of(data: ClientData, declared: Schema) -> Schema:
    """How a table would be read to give these arrays."""
    kinds: dict[str, Any] = {
        name: "category" if type_.dtype == TEXT else "number"
        for name, type_ in usable_columns(data).items()
    }
    return Schema({name: Column(kind) for name, kind in kinds.items()} | declared.columns)
