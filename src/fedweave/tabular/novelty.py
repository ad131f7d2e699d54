"""Finds where new rows are unlike those that trained a model, which would score them in silence."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from fedweave.data import ClientData
from fedweave.errors import FedweaveValueError
from fedweave.names import listed, printable, quoted
from fedweave.tabular.features import (
    ABSENT,
    UNKNOWN,
    Category,
    Classes,
    Features,
    Number,
    Quantity,
    as_labels,
    codes_of,
    present,
)
from fedweave.tabular.inputs import Known
from fedweave.types import Array

KEY = "fedweave.seen"

_USUAL_SPAN = (-5.0, 5.0)  # for a model that was stored with none


class Seen(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What training saw, beyond what its features say. It is stored with the weights.

    A span is in scales from the centre. It is rounded outward, so it gives away no row's value.
    """

    version: Literal[1] = 1
    spans: dict[str, tuple[float, float]] = {}
    labels: tuple[str, ...] = ()  # all those of a target that has `positive` ones

    def metadata(self) -> dict[str, str]:
        return {KEY: msgspec.json.encode(self).decode()}


class Novelty(NamedTuple):
    text: str
    is_total: bool = False  # No label of the column is known, so the model cannot read it at all.


def seen_of(features: Features, columns: Iterable[Known]) -> Seen:
    """A private run has no facts, so it stores only what was declared."""
    known, spans = {each.name: each for each in columns}, {}
    for each in (*features.inputs, features.target):
        bounds, facts = known[each.column].bounds, known[each.column].facts
        if isinstance(each, Number | Quantity):
            ends = np.array(bounds)[:, None] if bounds else facts and [facts.min, facts.max]
            scaled = (np.array(ends) - each.centre) / each.scale
            scaled = np.append(scaled[np.isfinite(scaled)], 0)
            spans[each.column] = float(np.floor(scaled.min())), float(np.ceil(scaled.max()))
    if not (isinstance(features.target, Classes) and features.target.positive):
        return Seen(spans=spans)
    target = known[features.target.column]
    counted = target.facts and target.facts.labels
    return Seen(spans=spans, labels=target.labels or tuple(sorted(counted or ())))


def seen_in(metadata: Mapping[str, str], where: str) -> Seen:
    try:
        return msgspec.json.decode(metadata.get(KEY, "{}"), type=Seen)
    except msgspec.DecodeError as error:
        raise FedweaveValueError(
            f"The ranges of {where} are damaged, or from a later release: {printable(error)}."
        ) from None


def novelties(features: Features, seen: Seen, rows: ClientData, target: bool) -> Iterator[Novelty]:
    """Of each input, and of the `target` if asked. The features must be able to encode `rows`."""
    for each in (*features.inputs, *[features.target] * target) if rows.sizes.any() else ():
        values = rows.column(each.column)
        if isinstance(each, Number | Category) and not (each.gaps or present(values).any()):
            yield Novelty(
                f"{quoted(each.column)} is empty in every row, as it never was in training."
            )
        elif isinstance(each, Number | Quantity):
            yield from _far(each, seen.spans.get(each.column, _USUAL_SPAN), values)
        elif isinstance(each, Category):
            yield from _unseen(each.column, each.labels, values, "They count as no label at all.")
        elif each.positive:
            yield from _not_positive(each, seen.labels, values)
        else:
            yield from _unseen(each.column, each.labels, values, "They count as wrong.")


def _far(number: Number | Quantity, span: tuple[float, float], values: Array) -> Iterator[Novelty]:
    """Far is beyond the span by more than its own width, or under half of a positive span's start.

    A larger unit shrinks positive values towards zero, which is seldom a whole width away.
    """
    centre, scale, width = np.array(number.centre), np.array(number.scale), span[1] - span[0]
    low, high = centre + scale * (span[0] - width), centre + scale * (span[1] + width)
    start = centre + scale * span[0]
    low = np.where(start > 0, np.maximum(low, start / 2), low)
    x = values.reshape(len(values), -1)
    if count := int((present(x) & ((x < low) | (x > high))).any(1).sum()):
        yield Novelty(
            f"{quoted(number.column)} is far outside its range in training, in {count:,} of "
            f"{len(x):,} rows. Check its units, and any code for a missing value."
        )


def _unseen(column: str, labels: tuple[str, ...], values: Array, effect: str) -> Iterator[Novelty]:
    codes = codes_of(column, values, labels)
    if not (unknown := codes == UNKNOWN).any():
        return
    found = listed(sorted({*as_labels(values.ravel()[unknown])}), 6)
    said = (
        f"{quoted(column)} has a label that the model does not know in {unknown.sum():,} of "
        f"{len(codes):,} rows: {found}. It knows {listed(labels, 6)}."
    )
    is_total = bool((unknown | (codes == ABSENT)).all())
    yield Novelty(f"{said} {'Spell them as in training.' if is_total else effect}", is_total)


def _not_positive(target: Classes, labels: tuple[str, ...], values: Array) -> Iterator[Novelty]:
    """Any other label is class 0, so a misspelled positive one would be too."""
    name, positive = target.column, target.positive
    if labels:
        known = tuple(dict.fromkeys([*labels, *positive]))
        yield from _unseen(name, known, values, f"They count as {quoted(target.labels[0])}.")
    elif not target.encode(values).any():
        yield Novelty(f"{quoted(name)} has none of its positive values, {listed(positive)}.")
