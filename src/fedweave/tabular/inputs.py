"""Chooses the inputs, from what is declared and from a cohort's statistics. It reads no row."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fedweave.data import Column
from fedweave.errors import FedweaveValueError
from fedweave.names import listed, quoted
from fedweave.tabular.features import Category, Number
from fedweave.tabular.survey import LONGEST_LABEL, MOST_DISTINCT, Facts

MOST_LABELS = 500  # of one input

_WEEK, _YEAR = 7.0, 365.2425
_ID = re.compile(r"(?i:(.*[^a-z])?id|id[^a-z].*|index|row|unnamed: 0)|.*[a-z]I[dD]")


@dataclass(frozen=True)
class Known:
    """What is known of a column. In a private run, there are no `facts`."""

    name: str
    shape: tuple[int, ...]
    is_date: bool
    declared: Column | None
    bounds: tuple[float, float] | None
    facts: Facts | None

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.declared.labels)) if self.declared else ()

    @property
    def is_category(self) -> bool:
        return self.declared is not None and self.declared.kind == "category"

    @property
    def gaps(self) -> bool:
        return not self.shape and (self.facts is None or bool(self.facts.missing.any()))


def fit_inputs(columns: Iterable[Known], notes: list[str]) -> tuple[Number | Category, ...]:
    inputs, left_out = [], dict[str, list[str]]()
    for known in columns:
        if isinstance(found := _input(known, notes), str):
            left_out.setdefault(found, []).append(known.name)
        else:
            inputs.append(found)
    reasons = [f"Left out {listed(names)}: {why}." for why, names in left_out.items()]
    if not inputs:
        raise FedweaveValueError(" ".join(["No column is left to predict from.", *reasons]))
    notes += reasons
    return tuple(inputs)


def _input(known: Known, notes: list[str]) -> Number | Category | str:
    """An encoding, or else why the column has none."""
    facts = known.facts
    if known.labels:
        return Category(known.name, known.labels, known.gaps)
    if known.bounds:
        centre, scale = of_range(known.bounds)
        periods = _periods(known, *known.bounds)
        return Number(
            known.name, (centre,), (scale,), known.shape, known.bounds, periods, known.gaps
        )
    assert facts is not None
    if not facts.count.any():
        return "empty"
    return _category(known, facts, notes) if facts.labels or facts.text else _number(known, facts)


def _category(known: Known, facts: Facts, notes: list[str]) -> Category | str:
    if facts.labels is None:
        return f"more than {MOST_DISTINCT:,} different values, like an id or free text"
    if len(facts.labels) == 1 and not known.gaps:
        return "the same in every row"
    if len(facts.labels) > 0.8 * facts.count[0]:
        return "different in nearly every row, like an id"
    labels = [label for label in facts.labels if not is_cut(label)]
    if not labels:
        return f"longer than {LONGEST_LABEL} bytes, like free text"
    if len(labels) > MOST_LABELS:
        notes.append(f"{quoted(known.name)} keeps its {MOST_LABELS} commonest labels.")
    return Category(known.name, tuple(sorted(labels[:MOST_LABELS])), known.gaps)


def _number(known: Known, facts: Facts) -> Number | str:
    spans = np.nan_to_num(facts.max - facts.min)
    if not spans.any() and not known.gaps:
        return "the same in every row"
    if facts.whole and not (known.shape or known.declared) and _ID.fullmatch(known.name):
        return "whole numbers under the name of an id (declare it in the schema to keep it)"
    centre, variance = np.nan_to_num(facts.mean), np.nan_to_num(facts.variance, posinf=np.inf)
    # Scaled alone, a pixel that is nearly always blank would be huge when it is not.
    if len(known.shape) > 1 or np.median(spans) >= spans.max() / 2:
        centre, variance = np.array(facts.pooled())[:, None]
    scale = [deviation(known.name, each) for each in variance]
    periods = _periods(known, facts.min[0], facts.max[0])
    return Number(
        known.name, tuple(centre.tolist()), tuple(scale), known.shape, None, periods, known.gaps
    )


def _periods(known: Known, first: float, last: float) -> tuple[float, ...]:
    """The day, the week and the year, if the dates go through each twice."""
    timed = known.facts is not None and not known.facts.whole
    cycles = [1.0] * timed + [_WEEK, _YEAR] if known.is_date else []
    return tuple(days for days in cycles if last - first >= 2 * days)


def reach(inputs: Iterable[Number | Category], columns: Iterable[Known]) -> float:
    """About the greatest squared norm that a training row's inputs can have."""
    facts, total = {known.name: known.facts for known in columns}, 0.0
    for each in inputs:
        if isinstance(each, Category):
            total += 1
        elif each.bounds:
            total += 3 * each.width
        elif found := facts[each.column]:
            total += float((each.encode(np.stack([found.min, found.max])) ** 2).max(0).sum())
    return total


def is_cut(label: str) -> bool:
    return label.endswith("…") and len(label.encode()) > LONGEST_LABEL - 4


def of_range(bounds: tuple[float, float]) -> tuple[float, float]:
    """The mean and the deviation of values that are spread evenly."""
    low, high = bounds
    return low / 2 + high / 2, (high / 2 - low / 2) / math.sqrt(3)


def deviation(name: str, variance: float) -> float:
    if not math.isfinite(variance):
        raise FedweaveValueError(f"The numbers in {quoted(name)} are too large to be squared.")
    return math.sqrt(variance) or 1.0
