"""Chooses the features, from what is declared and from a cohort's statistics. It reads no row."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from fedweave.data import Column
from fedweave.data.names import listed, quoted
from fedweave.data.spellings import label_key
from fedweave.errors import FedweaveValueError
from fedweave.experiment.features import Category, Classes, Number, Quantity
from fedweave.experiment.survey import LONGEST_LABEL, MOST_DISTINCT, Facts

MOST_LABELS = 500  # of one input
MOST_INFERRED_CLASSES = 20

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
        centre, scale = _of_range(known.bounds)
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
    labels = [label for label in facts.labels if not _is_cut(label)]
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
    scale = [_deviation(known.name, each) for each in variance]
    periods = _periods(known, facts.min[0], facts.max[0])
    return Number(
        known.name, tuple(centre.tolist()), tuple(scale), known.shape, None, periods, known.gaps
    )


def _periods(known: Known, first: float, last: float) -> tuple[float, ...]:
    """The day, the week and the year, if the dates go through each twice."""
    timed = known.facts is not None and not known.facts.whole
    cycles = [1.0] * timed + [_WEEK, _YEAR] if known.is_date else []
    return tuple(days for days in cycles if last - first >= 2 * days)


def fit_target(
    known: Known, task: str | None, positive: tuple[str, ...], benchmark: bool, notes: list[str]
) -> Quantity | Classes:
    """`task` overrides what would be inferred. A `benchmark` may number many classes."""
    name, (classes, why) = quoted(known.name), _inferred(known, positive, benchmark)
    if task and classes != (task == "classification"):
        if positive or known.labels or (known.facts and known.facts.text):
            raise FedweaveValueError(f"There can be no regression on {name}, since {why}.")
        classes, why = not classes, "the task is set"
    if classes:
        target = _binary(known, positive) if positive else Classes(known.name, _classes(known))
        notes.append(f"Classification of {name} as {listed(target.labels, 6)}, since {why}.")
        return target
    notes.append(f"Regression on {name}, since {why}.")
    if known.bounds:
        return Quantity(known.name, *_of_range(known.bounds))
    assert known.facts is not None
    mean, variance = known.facts.pooled()
    if not variance:
        raise _constant(known)
    return Quantity(known.name, mean, _deviation(known.name, variance))


def _inferred(known: Known, positive: tuple[str, ...], benchmark: bool) -> tuple[bool, str]:
    """Whether the target names classes, and why."""
    facts = known.facts
    if positive:
        return True, "positive values are given"
    if known.labels:
        return True, "its labels are declared"
    if known.bounds or facts is None:
        return False, "its range is declared"
    if facts.text:
        return True, "it holds text"
    if known.is_date:
        return False, "it holds dates"
    if not facts.whole:
        return False, "it holds fractions"
    most = MOST_DISTINCT if benchmark else MOST_INFERRED_CLASSES
    if facts.labels and len(facts.labels) <= min(most, max(facts.count[0] / 2, 2)):
        return True, f"it holds only {len(facts.labels)} different whole numbers"
    return False, "it holds many different numbers"


def _classes(known: Known) -> tuple[str, ...]:
    labels = known.labels or tuple(_counted(known))
    if len(labels) < 2:
        raise _constant(known)
    if known.labels or known.facts is None:
        return labels
    return tuple(sorted(labels, key=None if known.facts.text else float))


def _binary(known: Known, positive: tuple[str, ...]) -> Classes:
    """A class that has one value is named by it."""
    seen = known.labels or (tuple(_counted(known)) if known.facts else ())
    spelled = {label_key(label): label for label in seen}
    keys = {label_key(value): value for value in positive}
    strays = [value for key, value in keys.items() if seen and key not in spelled]
    # A word that never occurs is misspelled, but a rare grade may just be absent from training.
    words = known.labels or (known.facts and known.facts.text)
    if strays and (words or len(strays) == len(keys)):
        raise FedweaveValueError(
            f"positive names {listed(strays)}, but the values of {quoted(known.name)} are "
            f"{listed(sorted(seen))}."
        )
    others = [label for key, label in spelled.items() if key not in keys]
    if seen and not others:
        raise FedweaveValueError(f"Every value of {quoted(known.name)} is positive. Name fewer.")
    values = tuple(spelled.get(key, value) for key, value in keys.items())
    yes = " or ".join(values)
    return Classes(known.name, (others[0] if len(others) == 1 else f"not {yes}", yes), values)


def _counted(known: Known) -> Mapping[str, int]:
    labels = known.facts and known.facts.labels
    if not labels or any(map(_is_cut, labels)):
        raise FedweaveValueError(
            f"{quoted(known.name)} cannot name classes: there may be {MOST_DISTINCT:,} of them, "
            f"each of at most {LONGEST_LABEL} bytes. Choose another target, or declare its labels."
        )
    return labels


def _is_cut(label: str) -> bool:
    return label.endswith("…") and len(label.encode()) > LONGEST_LABEL - 4


def _of_range(bounds: tuple[float, float]) -> tuple[float, float]:
    """The mean and the deviation of values that are spread evenly."""
    low, high = bounds
    return low / 2 + high / 2, (high / 2 - low / 2) / math.sqrt(3)


def _deviation(name: str, variance: float) -> float:
    if not math.isfinite(variance):
        raise FedweaveValueError(f"The numbers in {quoted(name)} are too large to be squared.")
    return math.sqrt(variance) or 1.0


def _constant(known: Known) -> FedweaveValueError:
    return FedweaveValueError(
        f"The target {quoted(known.name)} has one value in all the training rows, so there is "
        "nothing to learn."
    )
