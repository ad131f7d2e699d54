"""Chooses a table's features: from a survey of the training rows, or from declarations alone."""

import dataclasses
from typing import Any

from fedweave.clients import TableClients
from fedweave.errors import FedweaveValueError
from fedweave.names import quoted
from fedweave.tabular.columns import text_columns
from fedweave.tabular.features import Features
from fedweave.tabular.inputs import Known, fit_inputs
from fedweave.tabular.models.config import ModelConfig
from fedweave.tabular.recipe import TableRecipe
from fedweave.tabular.sources import DataConfig
from fedweave.tabular.survey import Survey
from fedweave.tabular.targets import MOST_INFERRED_CLASSES, fit_target


def survey_of(
    clients: TableClients,
    recipe: TableRecipe,
    columns: list[Known],
    answers: dict[str, Any],
    secure: bool,
) -> Survey:
    text, target = text_columns(clients.sample), columns[-1]
    labelled = [x.name for x in columns if x is target or x.name in text or x.is_category]
    return Survey(clients, recipe, labelled, answers, secure)


def surveyed(survey: Survey, columns: list[Known], has_classes: bool) -> list[Known]:
    """With the facts of the clients' rows. With `has_classes`, the target is known to name some."""
    facts, target = survey.facts(), columns[-1]
    for each in (each for each in columns if each is target or each.is_category):
        found = facts[each.name]
        may_be_labels = (has_classes or found.whole) if each is target else not each.shape
        if may_be_labels and not found.text:
            facts[each.name] = survey.with_labels(each.name, found)
    return [dataclasses.replace(each, facts=facts[each.name]) for each in columns]


def fitted(
    columns: list[Known], data: DataConfig, model: ModelConfig, benchmark: bool, notes: list[str]
) -> Features:
    positive = tuple(str(v).lower() if isinstance(v, bool) else str(v) for v in data.positive)
    _require_enough_known(columns[-1], bool(positive or model.task))
    target, why = fit_target(columns[-1], model.task, positive, benchmark)
    notes.insert(0, why)
    return Features(fit_inputs(columns[:-1], notes), target)


def _require_enough_known(target: Known, has_task: bool) -> None:
    """Real sites may withhold rare values. What is left of a quantity can look like classes."""
    if (facts := target.facts) is None or target.labels or target.bounds:
        return
    if facts.missing.any() and not facts.count.any():
        raise FedweaveValueError(
            f"The sites withheld every value of {quoted(target.name)}, as too few patients have "
            "each. Declare its labels in data.schema, or its range in data.ranges."
        )
    labels = facts.labels or {}
    is_partial = sum(labels.values()) < (facts.count + facts.missing).sum()
    if is_partial and 0 < len(labels) <= MOST_INFERRED_CLASSES and not (has_task or facts.text):
        raise FedweaveValueError(
            f"The sites withheld the rare values of {quoted(target.name)}, so it is not clear "
            'whether it names classes. Set model.task to "classification" or "regression".'
        )
