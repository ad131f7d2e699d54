"""What federated analytics tells of each column. The server sees no row, only these statistics."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import fedweave as fw
from fedweave.data import ClientData
from fedweave.experiment.features import Rows, as_labels
from fedweave.types import TEXT, Array, StructType

MOST_DISTINCT = 2000
LONGEST_LABEL = 200  # in bytes
BATCH = 256

_MOST_SKETCHES = 200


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


def survey(data: ClientData, names: Collection[str]) -> dict[str, Facts]:
    """The facts of these columns, with the labels of those that hold text."""
    facts = _summarised(data, {n: t for n, t in usable_columns(data).items() if n in names})
    return {n: with_labels(data, n, found) if found.text else found for n, found in facts.items()}


def with_labels(data: ClientData, name: str, facts: Facts) -> Facts:
    """Counts each value of a column, as a label."""
    if not facts.count.any():
        return replace(facts, labels={})
    column = data.map(lambda rows: {"labels": as_labels(rows[name].ravel())})
    if len(data) > _MOST_SKETCHES:
        # A sketch is far larger than a small client. They add up, so neighbours can share one.
        sharing = np.repeat(np.arange(len(data)) % _MOST_SKETCHES, data.sizes)
        column = column.take(np.arange(len(sharing)), sharing)
    longest = min(int(facts.max[0]), LONGEST_LABEL) if facts.text else 32
    capacity = min(int(facts.count[0]), MOST_DISTINCT)
    counting = fw.analytics.heavy_hitters(column.batch_type, capacity=capacity, max_bytes=longest)
    with fw.using(seed=0):  # A resumed run must find the same features.
        found = counting(column.batches(2**16))["labels"]
    if not found["complete"] or len(found["strings"]) > MOST_DISTINCT:
        return facts
    return replace(facts, labels=dict(zip(found["strings"], found["counts"].tolist(), strict=True)))


def _summarised(data: ClientData, types: Mapping[str, fw.TensorType]) -> dict[str, Facts]:
    """All the columns go side by side, so that a wide table compiles as quickly as a narrow one."""
    shapes: dict[str, Any] = {name: type_.shape[1:] for name, type_ in types.items()}

    def measured(rows: Rows) -> dict[str, Array]:
        parts = [_measure(rows[name], math.prod(shape)) for name, shape in shapes.items()]
        broken = [(np.abs(part - np.rint(part)) > 0).any(1) for part in parts]
        return {"values": np.hstack(parts), "broken": np.stack(broken, 1)}

    numbers = data.map(measured, {"values": "float64"})
    found = fw.analytics.summary(numbers.batch_type)(numbers.batches(BATCH))
    edges = np.cumsum([0, *map(math.prod, shapes.values())])
    values = {key: np.asarray(each) for key, each in found["values"].items()}
    broken = np.asarray(found["broken"]["max"])
    return {
        name: Facts(
            shape=shape,
            text=types[name].dtype == TEXT,
            whole=not broken[k],
            labels=None,
            **{key: each[edges[k] : edges[k + 1]] for key, each in values.items()},
        )
        for k, (name, shape) in enumerate(shapes.items())
    }


def _measure(values: Array, width: int) -> Array:
    if values.dtype == object:
        values = np.array([len(text.encode(errors="replace")) or np.nan for text in values])
    numbers = values.reshape(len(values), width).astype(np.float64)
    return np.where(np.isfinite(numbers), numbers, np.nan)
