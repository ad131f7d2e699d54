"""Chooses a table's features: from a survey of the training rows, or from declarations alone."""

import dataclasses
from collections import Counter
from typing import Any

from fedweave.clients import TableClients
from fedweave.data import ClientData, Schema
from fedweave.data.tables.spellings import by_frequency, commonest_spellings
from fedweave.names import folded
from fedweave.tabular.columns import text_columns
from fedweave.tabular.declarations import require_declared
from fedweave.tabular.features import Features
from fedweave.tabular.inputs import Known, fit_inputs
from fedweave.tabular.models import ModelConfig
from fedweave.tabular.recipe import TableRecipe
from fedweave.tabular.sources import DataConfig
from fedweave.tabular.survey import Facts, Survey
from fedweave.tabular.targets import fit_target


def require_public(
    sample: ClientData, columns: list[Known], data: DataConfig, model: ModelConfig
) -> None:
    """Raises unless the features can be chosen with no survey. The last column is the target."""
    classes = [columns[-1].name] if model.task == "classification" else []
    require_declared(columns[:-1] if data.positive else columns, {*text_columns(sample), *classes})


def surveyed(
    clients: TableClients,
    recipe: TableRecipe,
    columns: list[Known],
    has_classes: bool,
    answers: dict[str, Any],
) -> list[Known]:
    """With the facts of the clients' rows. With `has_classes`, the target is known to name some."""
    text, target = text_columns(clients.sample), columns[-1]
    labelled = [each for each in columns if each is target or each.name in text or each.is_category]
    survey = Survey(clients, recipe, [each.name for each in labelled], answers)
    facts = survey.facts()
    for each in labelled:
        found = facts[each.name]
        if found.text:
            facts[each.name] = _respelled(found, each.name, clients.schema)
        elif (has_classes or found.whole) if each is target else not each.shape:
            facts[each.name] = survey.with_labels(each.name, found)
    return [dataclasses.replace(each, facts=facts[each.name]) for each in columns]


def fitted(
    columns: list[Known], data: DataConfig, model: ModelConfig, benchmark: bool, notes: list[str]
) -> Features:
    positive = tuple(str(v).lower() if isinstance(v, bool) else str(v) for v in data.positive)
    target, why = fit_target(columns[-1], model.task, positive, benchmark)
    notes.insert(0, why)
    return Features(fit_inputs(columns[:-1], notes), target)


def _respelled(facts: Facts, name: str, schema: Schema | None) -> Facts:
    """Clients that read their tables apart may spell one label differently, as `Yes` and `yes`.

    They are merged as they are within one table. Published formats keep their labels as they are,
    and so does a column whose schema lists two such spellings.
    """
    listed = schema.columns[name].labels if schema else ()
    if not (schema and facts.labels) or len({*map(folded, listed)}) < len({*listed}):
        return facts
    names, merged = commonest_spellings(facts.labels), Counter[str]()
    for label, count in facts.labels.items():
        merged[names[folded(label)]] += count
    return dataclasses.replace(
        facts, labels={label: merged[label] for label in by_frequency(merged)}
    )
