"""An experiment's task: its data, split and dealt out, and its model, built-in or the user's."""

import dataclasses
from collections.abc import Callable

import numpy as np

import fedweave as fw
from fedweave.data import ClientData, Column, Schema
from fedweave.data.remote import Data
from fedweave.errors import FedweaveValueError
from fedweave.experiment.config.file import Experiment
from fedweave.experiment.config.parts import Part
from fedweave.experiment.task import Defaults, Task, prepare
from fedweave.names import Names, listed
from fedweave.tabular import metadata, sources
from fedweave.tabular.declarations import public_schema
from fedweave.tabular.holdout import hold_out
from fedweave.tabular.survey import numeric, usable_columns
from fedweave.types import TEXT

# Nothing is known of the user's model, so it gets plain FedAvg at a cautious rate.
PLAIN = Defaults(100, 32, 1, None, "sgd", 0.01, "sgd", 1.0, None)
_OWN_FEATURES = "fedweave.features"

_Partition = Callable[[ClientData], ClientData] | None


def task_of(experiment: Experiment) -> Task:
    seed, source, own = experiment.public_seed, None, experiment.own_model
    if part := experiment.source:
        source = part.gives(part.build(seed=seed), ClientData, "ClientData")
    if own and experiment.inputs == "columns":
        return _on_columns(experiment, own, source)
    task = prepare(
        experiment.data,
        experiment.model,
        seed=seed,
        private=experiment.privacy is not None,
        partition=_partition(experiment, "y"),
        source=source,
    )
    return task if own is None else with_own_model(task, own, task.train, seed)


def with_own_model(task: Task, own: Part, rows: Data, seed: int) -> Task:
    """On the features that were fitted for a built-in one. Its function gets `rows`."""
    outputs = len(task.model.params["layers"][-1]["b"])
    return dataclasses.replace(
        task,
        model=own_model(own, rows, seed, outputs),
        # Under the usual key, these weights could be taken for a built-in model's.
        metadata={_OWN_FEATURES: task.metadata[metadata.KEY]},
        defaults=PLAIN,
    )


def _partition(experiment: Experiment, label: str) -> _Partition:
    if (part := experiment.partition) is None:
        return None
    offers = {"seed": experiment.public_seed, "label": label}
    return lambda data: part.gives(part.build(data, **offers), ClientData, "ClientData")


def own_model(part: Part, train: Data, seed: int, outputs: int | None) -> "fw.learning.Model":
    built = part.build(train, seed=seed, outputs=outputs)
    return part.gives(built, fw.learning.Model, "a fw.learning.Model")


def _on_columns(experiment: Experiment, own: Part, source: ClientData | None) -> Task:
    """The user's model gets the columns as they were read, with nothing fitted to them."""
    config, seed = experiment.data, experiment.public_seed
    private, notes, warnings = experiment.privacy is not None, list[str](), list[str]()
    rows = _rows(experiment) if source is None else source
    group = None
    if config.group and not sources.same_column(config.group, config.client):
        names = Names(list(getattr(rows.batch_type, "names", ())), "The data")
        group = names.names[names.find(config.group, "to group by")]
    partition = _partition(experiment, config.target or "y")
    train, test = hold_out(
        rows,
        sources.read_test(config, rows),
        config,
        group=group,
        seed=seed,
        private=private,
        redealt=partition is not None,
        notes=notes,
    )
    if partition:
        train = partition(train)
        if private:  # The new clients may happen to have the names of those that are held out.
            owners = np.repeat(np.arange(len(test)), test.sizes)
            test = test.take(np.arange(len(owners)), owners, [f"test {name}" for name in test])
    if source is None and rows.schema:
        types = usable_columns(rows)
        text = [name for name, type_ in types.items() if type_.dtype == TEXT]
        if unread := [name for name in text if name != group]:
            warnings.append(
                f"Left out {listed(unread)}, since JAX reads no text. "
                'Use model.inputs = "features", or encode them in a data.function.'
            )
        train, test = numeric(train), numeric(test)
    return Task(train, test, own_model(own, train, seed, None), {}, notes, warnings, PLAIN)


def _rows(experiment: Experiment) -> ClientData:
    config = experiment.data
    schema = Schema.of(config.schema)
    if config.group and not sources.same_column(config.group, config.client):
        schema = Schema({config.group: Column("category")} | schema.columns, schema.header)
    if experiment.privacy is None:
        return sources.read(config, schema)
    rows = sources.read(config, schema := public_schema(config, schema))
    declared = Names([name for name, column in schema.columns.items() if column.kind], "")
    if rows.schema and (drafted := [k for k in rows.schema.columns if declared.get(k) is None]):
        raise FedweaveValueError(
            f"A private run cannot learn from the data how to read {listed(drafted)}. "
            'Declare each in [data.schema], as in age = "number", or drop it.'
        )
    return rows
