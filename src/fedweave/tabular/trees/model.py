"""Boosted trees as a built-in model: their inputs, their settings and their stored form."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import fedweave as fw
from fedweave.clients import Clients
from fedweave.data import Schema
from fedweave.errors import FedweaveValueError
from fedweave.language.learning_process import LearningProcess
from fedweave.learning.layout import Untrained
from fedweave.learning.weights import from_arrays, names_of
from fedweave.privacy.price import Unit
from fedweave.tabular.features import (
    Binned,
    Category,
    Classes,
    CodedLabel,
    Features,
    Number,
    Quantity,
)
from fedweave.tabular.inputs import Known
from fedweave.tabular.metadata import metadata_of
from fedweave.tabular.models.config import Defaults
from fedweave.tabular.models.objectives import Outputs, model_of
from fedweave.tabular.survey import Survey
from fedweave.tabular.trees import bins, losses
from fedweave.tabular.trees.boosting import BoostingPlan, boosting
from fedweave.tabular.trees.forest import Forest, ForestShape, scores_of
from fedweave.tabular.trees.growth import Grower
from fedweave.types import Array

_BATCHES = [2**power for power in range(8, 15)]
_BATCH_COST = 500  # in rows
_MOST_SUMS = 2**24  # that a client sends for one level
_CACHED_SCORES = 2**23  # over all simulated clients, unless their rows need more
_UNKNOWN_ROWS = 2**17  # cached at a real site, where no survey has counted them


@dataclass(frozen=True)
class Trees:
    """The `Architecture` of `model.kind = "trees"`."""

    depth: int = 6
    learning_rate: float = 0.1
    min_leaf_rows: int = 20
    l2: float = 1.0
    is_binned: ClassVar[bool] = True

    def encoding(self, features: Features, columns: list[Known], survey: Survey | None) -> Features:
        """It rests on counts and extremes alone, since a mean depends on the order of its sum."""
        known, target = {each.name: each for each in columns}, features.target
        numbers = [x.column for x in (*features.inputs, target) if isinstance(x, Number | Quantity)]
        edges = survey.edges(numbers) if survey else {n: _declared_edges(known[n]) for n in numbers}

        def binned(each: Number | Category) -> Binned | CodedLabel:
            if isinstance(each, Category):
                return CodedLabel(each.column, each.labels, each.gaps)
            centre, scale = _extent(known[each.column], own := edges[each.column])
            listed = tuple(tuple(one.tolist()) for one in own)
            return Binned(
                each.column, (centre,), (scale,), each.shape, gaps=each.gaps, edges=listed
            )

        if isinstance(target, Quantity):
            target = Quantity(target.column, *_extent(columns[-1], edges[target.column]))
        return Features(tuple(map(binned, features.inputs)), target)

    def initial_params(self, features: Features, seed: int) -> Forest:
        shape = self._shape(features)
        if (sums := math.prod(shape.answer(self.depth - 1))) > _MOST_SUMS:
            raise FedweaveValueError(
                f"Each client would send {sums:,} sums for a tree's last level, and the limit is "
                f"{_MOST_SUMS:,}. They double with each level, and grow with the columns and the "
                "classes. Lower model.depth, or drop columns."
            )
        return shape.empty()

    def outputs(self, features: Features) -> Outputs:
        classes = self._shape(features).classes
        return lambda forest, batch: losses.logits(scores_of(forest, batch["x"]), classes)

    def model(self, features: Features, params: Any, batch_type: Any) -> "fw.learning.Model":
        forest = Untrained(params, self._shape(features).type)
        return model_of(features.target, forest, self.outputs(features), batch_type)

    def defaults(
        self, features: Features, columns: list[Known], train: Clients, unit: Unit | None
    ) -> Defaults:
        """Every client takes part, and no optimizer is used."""
        return Defaults(
            100, _batch_size(train), 1, None, "sgd", self.learning_rate, "sgd", 1.0, None
        )

    def algorithm(
        self, features: Features, columns: list[Known], train: Clients
    ) -> Callable[..., LearningProcess]:
        shape = self._shape(features)
        judged = {
            "outputs": fw.TensorType("float32", (None, shape.classes or 1)),
            "y": fw.TensorType("int32" if shape.classes else "float32", (None,)),
        }
        judge = model_of(features.target, 0.0, lambda _, batch: batch["outputs"], judged)
        grower = Grower(shape, self.learning_rate, self.min_leaf_rows, self.l2)
        plan = BoostingPlan(grower, judge, _cached_rows(train, columns[-1], shape.scores))
        return functools.partial(boosting, plan=plan)

    def metadata(self, schema: Schema, features: Features) -> dict[str, str]:
        return metadata_of(schema, features, (), self.depth)

    def params_in(self, features: Features, tensors: Mapping[str, Array]) -> Forest:
        shape = self._shape(features)
        forest: Forest = from_arrays(tensors, names_of(shape.type), shape.type)
        if fault := shape.fault_in(forest):
            raise FedweaveValueError(f"The trees are damaged: {fault}.")
        return forest

    def _shape(self, features: Features) -> ForestShape:
        inputs: Any = features.inputs  # which `encoding` gave
        counts = [(count, isinstance(each, Binned)) for each in inputs for count in each.bins]
        sizes, is_ordered = zip(*counts, strict=True)
        classes = len(features.target.labels) if isinstance(features.target, Classes) else 0
        return ForestShape(sizes, is_ordered, classes, self.depth)


def _declared_edges(known: Known) -> list[Array]:
    assert known.bounds is not None
    return [bins.even_edges(*known.bounds)] * math.prod(known.shape)


def _extent(known: Known, edges: list[Array]) -> tuple[float, float]:
    """A central value, and a power of two that reaches all the others from it."""
    facts = known.facts
    ends = np.concatenate([facts.min, facts.max] if facts else [np.array(known.bounds)])
    ends = ends[np.isfinite(ends)]
    points = np.sort(np.concatenate(edges) if any(map(len, edges)) else np.append(ends, 0)[:1])
    centre = float(points[len(points) // 2])
    return centre, math.ldexp(1, math.frexp(np.abs(ends - centre).max(initial=0))[1])


def _batch_size(train: Clients) -> int:
    """It changes only the time, of which a short batch takes as much as a full one."""
    if train.rows is None:
        return _BATCHES[-1]
    sizes = train.rows.sizes
    return min(_BATCHES, key=lambda n: (-(-sizes // n)).sum() * (min(n, sizes.max()) + _BATCH_COST))


def _cached_rows(train: Clients, target: Known, scores: int) -> int:
    """Every client's cache has one size, so that of a simulation may not hold a giant's rows."""
    if train.rows is None:
        return int(target.facts.count[0]) if target.facts else _UNKNOWN_ROWS
    sizes = train.rows.sizes
    return int(min(sizes.max(), max(_CACHED_SCORES // scores, 4 * sizes.sum()) // len(sizes)))
