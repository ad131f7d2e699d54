"""From a formula to the design matrix that each client builds, and the names of its columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedweave.errors import FedweaveValueError
from fedweave.frames.fields import Codes, Matrix
from fedweave.frames.frame import RowSelection
from fedweave.frames.labels import Labelled
from fedweave.frames.syntax import Applied, backticked, names_in, parsed, shown
from fedweave.names import Names, listed, quoted
from fedweave.stats.pooling.census import rows
from fedweave.stats.pooling.levels import Levels, levels_of
from fedweave.stats.pooling.pool import Pool
from fedweave.stats.pooling.variables import Variables
from fedweave.stats.regression.formulas import Factors, FormulaTerms, terms_of
from fedweave.types import Array

INTERCEPT = "Intercept"
RARE = 5  # A level with fewer rows gets a warning.


@dataclass(frozen=True)
class Design:
    matrix: Matrix
    names: list[str]
    rounding: Array  # for each column, the relative rounding of each stored one that it reads


def model_terms(
    variables: Variables, formula: Any, roles: Sequence[str | None] = ()
) -> FormulaTerms:
    """`roles` are the analysis's other expressions, whose columns `.` does not stand for."""

    def others(outcome: str | None) -> list[str]:
        taken = Names([n for each in (outcome, *roles) if each for n in names_in(each)], "")
        return [backticked(name) for name in variables.columns if taken.get(name) is None]

    found = terms_of(formula, others, lambda source: variables.meaning("formula", source))
    outcome = found.outcome and variables.checked("formula", found.outcome)
    return FormulaTerms(
        outcome, [variables.checked("formula", v) for v in found.variables], found.terms
    )


def outcome_of(terms: FormulaTerms, variables: Variables, may_be_category: bool = False) -> str:
    if terms.outcome is None:
        raise FedweaveValueError("The formula needs an outcome, as in 'y ~ x'.")
    return terms.outcome if may_be_category else variables.number("formula", terms.outcome)


def design_of(
    pool: Pool, variables: Variables, terms: FormulaTerms, selection: RowSelection
) -> Design:
    """Its categories have the labels of the selected rows."""
    found = levels_of(pool, selection, [*filter(variables.is_category, terms.variables)])
    pool.warnings += [
        f"The level {quoted(label)} of {quoted(variable)} is very rare, with {rows(count)}. "
        "Estimates that rest on it are unreliable."
        for variable, levels in found.items()
        for label, count in levels.items()
        if count < RARE
    ]
    coded = [Codes(v, _reference_first(v, found[v])) if v in found else v for v in terms.variables]
    sizes = {k: len(each.levels) for k, each in enumerate(coded) if isinstance(each, Codes)}
    if not (columns := terms.columns(sizes) if terms.terms else []):
        raise FedweaveValueError("The formula has no terms.")
    names = [_name(column, coded, columns) for column in columns]
    each = [variables.rounding(v) if isinstance(v, str) else {} for v in coded]
    read = [{name: eps for k, _ in column for name, eps in each[k].items()} for column in columns]
    rounding = pd.DataFrame(read, range(len(read)), dtype=float).fillna(0).to_numpy(float)
    return Design(Matrix((*coded,), (*columns,)), names, rounding)


def _reference_first(variable: str, levels: Levels) -> tuple[str, ...]:
    labels, tree = [*levels], parsed(variable)
    if len(labels) < 2:
        raise FedweaveValueError(
            f"{quoted(variable)} has only the level {listed(labels)} in the rows that are used, so "
            "it is collinear with the intercept. Leave it out."
        )
    if isinstance(tree, Applied) and (wanted := tree.reference) is not None:
        if not (matches := Labelled.of_text(np.array(labels, object)).has(wanted)).any():
            raise FedweaveValueError(
                f"No row that is used has the reference of {quoted(variable)}. "
                f"Its levels are {listed(labels)}."
            )
        labels.insert(0, labels.pop(matches.argmax()))
    return (*labels,)


def _name(column: Factors, variables: Sequence[str | Codes], columns: list[Factors]) -> str:
    """As statsmodels has it: `T.` marks a contrast with a reference, which has no column."""

    def part(k: int, level: int | None) -> str:
        if isinstance(variable := variables[k], str):
            return shown(variable)
        of_reference = tuple((j, 0 if j == k else other) for j, other in column)
        mark = "" if of_reference in columns else "T."
        return f"{shown(variable.expression)}[{mark}{variable.levels[level or 0]}]"

    return ":".join(part(*factor) for factor in column) or INTERCEPT
