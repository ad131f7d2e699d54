"""What federated analytics tells of each column. The server sees no row, only these statistics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import fedweave as fw
from fedweave.data import ClientData
from fedweave.tabular.features import Rows, as_labels
from fedweave.types import TEXT, Array, StructType

MOST_DISTINCT = 2000
LONGEST_LABEL = 200  # in bytes
BATCH, LABEL_BATCH = 256, 2**16

_MOST_SKETCHES = 200
_SUMS = "count", "missing", "mean", "variance", "min", "max"


@dataclass(frozen=True)
class Facts:
    """Each array has an entry for each element of a row. For text they describe its length."""

    shape: tuple[int, ...]
    text: bool
    count: Array
    missing: Array
    mean: Array
    variance: Array
    min: Array
    max: Array
    whole: bool
    labels: dict[str, int] | None  # commonest first; None if too many, or not counted

    def pooled(self) -> tuple[float, float]:
        """The mean and the variance of all the elements together. There must be a value."""
        some = self.count > 0
        mean = np.average(self.mean[some], weights=self.count[some])
        squares = self.variance[some] + (self.mean[some] - mean) ** 2
        return float(mean), float(np.average(squares, weights=self.count[some]))


def usable_columns(data: ClientData) -> dict[str, fw.TensorType]:
    """Those of numbers, or of one text in each row. A table's come in the order of its file."""
    elements = data.batch_type.elements if isinstance(data.batch_type, StructType) else ()
    types = {
        name: type_
        for name, type_ in elements
        if name is not None and isinstance(type_, fw.TensorType) and all(type_.shape[1:])
        if type_.dtype.kind != "c" and (type_.dtype != TEXT or len(type_.shape) == 1)
    }
    return {name: types[name] for name in (data.schema.columns if data.schema else types)}


class Survey:
    """Asks about the rows of `data`. A subclass that asks elsewhere gives a sample as `data`."""

    def __init__(self, data: ClientData) -> None:
        self.data = data

    def facts(self, names: Sequence[str]) -> dict[str, Facts]:
        """Of these columns, with the labels of those that hold text."""
        types, found = usable_columns(self.data), self._summary(names)
        shapes: list[Any] = [types[name].shape[1:] for name in names]
        edges = np.cumsum([0, *map(math.prod, shapes)])
        facts = {
            name: Facts(
                shape=shapes[k],
                text=types[name].dtype == TEXT,
                whole=not found["broken"]["max"][k],
                labels=None,
                **{key: np.asarray(found["values"][key])[edges[k] : edges[k + 1]] for key in _SUMS},
            )
            for k, name in enumerate(names)
        }
        return {n: self.with_labels(n, each) if each.text else each for n, each in facts.items()}

    def with_labels(self, name: str, facts: Facts) -> Facts:
        """Counts each value of a column, as a label."""
        if not facts.count.any():
            return replace(facts, labels={})
        with fw.using(seed=0):  # A resumed run must find the same features.
            found = self._counts(name, facts)["labels"]
        if not found["complete"] or len(found["strings"]) > MOST_DISTINCT:
            return facts
        return replace(
            facts, labels=dict(zip(found["strings"], found["counts"].tolist(), strict=True))
        )

    def _summary(self, names: Sequence[str]) -> Any:
        numbers = numbers_of(self.data, names)
        return fw.analytics.summary(numbers.batch_type)(numbers.batches(BATCH))

    def _counts(self, name: str, facts: Facts) -> Any:
        data, column = self.data, labels_of(self.data, name)
        if len(data) > _MOST_SKETCHES:
            # A sketch is far larger than a small client. They add up, so neighbours can share one.
            sharing = np.repeat(np.arange(len(data)) % _MOST_SKETCHES, data.sizes)
            column = column.take(np.arange(len(sharing)), sharing)
        longest = min(int(facts.max[0]), LONGEST_LABEL) if facts.text else 32
        capacity = min(int(facts.count[0]), MOST_DISTINCT)
        counting = fw.analytics.heavy_hitters(
            column.batch_type, capacity=capacity, max_bytes=longest
        )
        return counting(column.batches(LABEL_BATCH))


def numbers_of(data: ClientData, names: Sequence[str]) -> ClientData:
    """All the columns side by side, so that a wide table compiles as quickly as a narrow one."""
    types: dict[str, Any] = usable_columns(data)

    def measured(rows: Rows) -> dict[str, Array]:
        parts = [_measure(rows[name], math.prod(types[name].shape[1:])) for name in names]
        broken = [(np.abs(part - np.rint(part)) > 0).any(1) for part in parts]
        return {"values": np.hstack(parts), "broken": np.stack(broken, 1)}

    return data.map(measured, {"values": "float64"})


def labels_of(data: ClientData, name: str) -> ClientData:
    return data.map(lambda rows: {"labels": as_labels(rows[name].ravel())})


def numeric(data: ClientData) -> ClientData:
    """Without its columns of text."""
    kept = [name for name, type_ in usable_columns(data).items() if type_.dtype != TEXT]
    return data.map(lambda rows: {name: rows[name] for name in kept})


def _measure(values: Array, width: int) -> Array:
    if values.dtype == object:
        values = np.array([len(text.encode(errors="replace")) or np.nan for text in values])
    numbers = values.reshape(len(values), width).astype(np.float64)
    return np.where(np.isfinite(numbers), numbers, np.nan)
