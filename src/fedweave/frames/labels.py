"""A column of labels, and when two spellings are one label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedweave.data.tables.spellings import label_key
from fedweave.types import Array

MISSING, UNLISTED = -1, -2


@dataclass(frozen=True)
class Labelled:
    """Each row's position in `labels`, or `MISSING`."""

    codes: Array
    labels: Sequence[str]
    is_exact: bool  # or else `Yes` stands for `yes` too, as when a table is loaded

    @staticmethod
    def of_text(text: Array, declared: Sequence[str] = ()) -> "Labelled":
        """A table that has two spellings of one label, as genotypes do, tells them apart."""
        rows = text.tolist()
        labels = [label for label in dict.fromkeys(rows) if label]
        places = {label: k for k, label in enumerate(labels)} | {"": MISSING}
        codes = np.fromiter(map(places.__getitem__, rows), np.int32, len(rows))
        known = {*labels, *declared}
        return Labelled(codes, labels, len({*map(label_key, known)}) < len(known))

    @staticmethod
    def of_numbers(numbers: Array) -> "Labelled":
        distinct, codes = np.unique(numbers, return_inverse=True)
        labels = [*map(spelled, distinct)]
        return Labelled(np.where(np.isnan(numbers), MISSING, codes), labels, is_exact=True)

    def has(self, constant: str | float) -> Array:
        """Whether each row has that label. A truth is also 1 or 0, as in a column of numbers."""
        as_number = [spelled(constant)] if isinstance(constant, bool) else []
        return self.places([label_of(constant), *as_number]) >= 0

    def places(self, levels: Sequence[str]) -> Array:
        """Each row's position in `levels`, or `MISSING`, or `UNLISTED`."""
        exact = {level: k for k, level in enumerate(levels)}
        loose = {} if self.is_exact else {label_key(level): k for level, k in exact.items()}
        found = [exact.get(label, loose.get(label_key(label), UNLISTED)) for label in self.labels]
        return np.array([*found, MISSING], np.int32)[self.codes]


def spelled(number: object) -> str:
    """The shortest text that gives the number back in its own dtype."""
    if isinstance(number, float | np.floating):
        return str(number + 0).removesuffix(".0")  # Adding zero turns -0 into 0.
    return str(int(number))  # type: ignore[call-overload]


def label_of(constant: str | float) -> str:
    """The label that an expression's constant stands for. R writes a truth as `TRUE`."""
    if isinstance(constant, bool):
        return str(constant).upper()
    return constant if isinstance(constant, str) else spelled(constant)
