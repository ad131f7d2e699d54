"""Infers whether the target is a quantity or names classes, and chooses its encoding."""

from collections.abc import Mapping

from fedweave.data.tables.spellings import label_key
from fedweave.errors import FedweaveValueError
from fedweave.names import listed, quoted
from fedweave.tabular.features import Classes, Quantity
from fedweave.tabular.inputs import Known, deviation, is_cut, of_range
from fedweave.tabular.survey import LONGEST_LABEL, MOST_DISTINCT

MOST_INFERRED_CLASSES = 20


def fit_target(
    known: Known, task: str | None, positive: tuple[str, ...], benchmark: bool
) -> tuple[Quantity | Classes, str]:
    """The encoding, and a sentence that says which task it is for, and why.

    `task` overrides what would be inferred. A `benchmark` may number many classes.
    """
    name, (classes, why) = quoted(known.name), _inferred(known, positive, benchmark)
    if task and classes != (task == "classification"):
        if positive or known.labels or (known.facts and known.facts.text):
            raise FedweaveValueError(f"There can be no regression on {name}, since {why}.")
        classes, why = not classes, "the task is set"
    if classes:
        target = _binary(known, positive) if positive else Classes(known.name, _classes(known))
        return target, f"Classification of {name} as {listed(target.labels, 6)}, since {why}."
    return Quantity(known.name, *_spread(known)), f"Regression on {name}, since {why}."


def _spread(known: Known) -> tuple[float, float]:
    if known.bounds:
        return of_range(known.bounds)
    assert known.facts is not None
    mean, variance = known.facts.pooled()
    if not variance:
        raise _constant(known)
    return mean, deviation(known.name, variance)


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
    if not labels or any(map(is_cut, labels)):
        raise FedweaveValueError(
            f"{quoted(known.name)} cannot name classes: there may be {MOST_DISTINCT:,} of them, "
            f"each of at most {LONGEST_LABEL} bytes. Choose another target, or declare its labels."
        )
    return labels


def _constant(known: Known) -> FedweaveValueError:
    return FedweaveValueError(
        f"The target {quoted(known.name)} has one value in all the training rows, so there is "
        "nothing to learn."
    )
