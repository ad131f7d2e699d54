"""The labels of categories and the times of events, read from summed sketches."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fedweave.data.tables.spellings import by_frequency, label_key, readings
from fedweave.errors import FedweaveValueError
from fedweave.frames.fields import EXACT, Field, Spellings
from fedweave.frames.frame import Frame, RowSelection
from fedweave.names import quoted
from fedweave.stats.pooling.blueprints import Blueprint, LabelSketch
from fedweave.stats.pooling.pool import Pool

MOST_LEVELS, MOST_TIMES, LONGEST_LABEL = 500, 100_000, 400  # the last in bytes

Levels = dict[str, int]  # the rows of each label, in sorted order

# A sketch's room, in labels and in bytes for each. The next is tried if one is too small.
_FOR_LABELS = (32, 48), (2 * MOST_LEVELS, LONGEST_LABEL)
_FOR_TIMES = (500, 28), (2500, 28), (12_500, 28), (2 * MOST_TIMES, 28)
_BATCH = 2**16


def levels_of(pool: Pool, selection: RowSelection, categories: Sequence[str]) -> dict[str, Levels]:
    found = some_levels_of(pool, selection, categories)
    for category in (each for each in categories if each not in found):
        raise FedweaveValueError(
            f"{quoted(category)} has more than {MOST_LEVELS} labels, or one of "
            f"{LONGEST_LABEL} bytes or more, so it cannot be a category."
        )
    return found


def some_levels_of(
    pool: Pool, selection: RowSelection, categories: Sequence[str]
) -> dict[str, Levels]:
    """Of those that have few enough labels."""
    found = _counted(pool, selection, [*map(Spellings, dict.fromkeys(categories))], _FOR_LABELS)
    return {name: levels for name, levels in found.items() if len(levels) <= MOST_LEVELS}


def event_times(pool: Pool, selection: RowSelection, duration: str, event: str) -> list[float]:
    found = _counted(pool, selection, [Spellings(duration, only=event)], _FOR_TIMES)
    if duration not in found or len(found[duration]) > MOST_TIMES:
        raise FedweaveValueError(
            f"The events have more than {MOST_TIMES:,} distinct times. Make them coarser, as in "
            f'duration="ceil({duration})".'
        )
    return sorted({*map(float, found[duration])})


def _counted(
    pool: Pool, selection: RowSelection, wanted: list[Spellings], rooms: Sequence[tuple[int, int]]
) -> dict[str, Levels]:
    levels = dict[str, Levels]()
    for capacity, longest in rooms:
        fields: dict[str, Any] = {
            f"labels{k}": each for k, each in enumerate(wanted) if each.expression not in levels
        }
        if not fields:
            break
        for name, found in _sketched(pool, selection, fields, capacity, longest).items():
            counts = dict(zip(found["strings"].tolist(), found["counts"].tolist(), strict=True))
            # A label that was cut loses at most three bytes, and its ellipsis adds as many.
            is_whole = all(len(text[1:].encode(errors="replace")) < longest for text in counts)
            if found["complete"] and is_whole:
                levels[fields[name].expression] = _merged(counts)
    return levels


def _sketched(
    pool: Pool, selection: RowSelection, fields: dict[str, Field], capacity: int, longest: int
) -> Any:
    clients = pool.clients.derive(Frame(selection, fields))
    sketch = LabelSketch(capacity, longest + 1, pool.protection.max_rows)
    blueprint = Blueprint(sketch, str(clients.batch_type), pool.protection.secure)
    clients.request([(blueprint, cohort := clients.batches(_BATCH))], 1)
    return pool.run(clients, blueprint, cohort)


def _merged(marked: Mapping[str, int]) -> Levels:
    """Tables read apart may spell a label differently. It takes its commonest spelling."""
    counts, merged, names = Counter[str](), Counter[str](), dict[str, str]()
    for text, count in marked.items():
        counts[text[1:]] += count
    is_exact = any(text.startswith(EXACT) for text in marked)
    for label in by_frequency(counts):
        merged[label if is_exact else names.setdefault(label_key(label), label)] += counts[label]
    numbers = {label: readings(label).get(".") for label in merged}
    by_value = None not in numbers.values()
    order = sorted(merged, key=lambda label: (by_value and numbers[label], label))
    return {label: merged[label] for label in order}
