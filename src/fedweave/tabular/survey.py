"""What federated analytics tells of each column. The server sees no row, only these statistics."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

import fedweave as fw
from fedweave.analytics.sketch import shortened
from fedweave.clients import LocalClients, TableClients
from fedweave.data import ClientData
from fedweave.data.tables.spellings import by_frequency, commonest_spellings
from fedweave.names import folded
from fedweave.tabular.columns import text_columns, usable_columns
from fedweave.tabular.recipe import LABELS, NUMBERS, TableRecipe
from fedweave.tabular.trees import bins
from fedweave.types import Array

MOST_DISTINCT = 2000
LONGEST_LABEL = 200  # in bytes
BATCH, LABEL_BATCH = 256, 2**16

_ATTEMPTS = 3  # of each statistic, over restarts
_EDGES = "edges"  # among the answers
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

    @classmethod
    def of_count(cls, rows: int) -> "Facts":
        """Of a column of numbers about which nothing else is known."""
        nan = np.full(1, np.nan)
        return cls((), False, np.array([rows]), np.zeros(1), nan, nan, nan, nan, False, None)

    def pooled(self) -> tuple[float, float]:
        """The mean and the variance of all the elements together. There must be a value."""
        some = self.count > 0
        mean = np.average(self.mean[some], weights=self.count[some])
        squares = self.variance[some] + (self.mean[some] - mean) ** 2
        return float(mean), float(np.average(squares, weights=self.count[some]))


class Survey:
    """Asks `clients` about the recipe's columns.

    No program may depend on an answer, since sites approve them all before the first runs. So
    `labelled` names beforehand every column whose labels may be counted. A question that is in
    `answers` is not asked again, and each new answer is added to it. So a resumed run that gives
    its answers back gets the features that it had. If the recipe is `binned`, it can be asked for
    `edges` too, whose counts may go through a `secure` sum.
    """

    def __init__(
        self,
        clients: TableClients,
        recipe: TableRecipe,
        labelled: Collection[str],
        answers: dict[str, Any],
        secure: bool = False,
    ) -> None:
        self._clients, self._recipe, self._labelled = clients, recipe, labelled
        self._answers, self._requested, self._secure = answers, False, secure

    @cached_property
    def questions(self) -> list[tuple[str, fw.Computation, int]]:
        """All that it may ask: a view, the program that reads it, and the size of its batches."""
        numbers = self._numbers.batch_type
        found = [(NUMBERS, _summary(numbers), BATCH)]
        found += [(LABELS + name, _label_counts(), LABEL_BATCH) for name in self._labelled]
        if self._recipe.binned:
            found.append((NUMBERS, bins.counter(numbers, self._secure), bins.BATCH))
        return found

    @property
    def calls(self) -> int:
        """The most of any one program."""
        return _ATTEMPTS * max(1 + len(self._labelled), bins.MOST_PASSES * self._recipe.binned)

    def facts(self) -> dict[str, Facts]:
        """Of each column, with the labels of those that hold text."""
        types: dict[str, Any] = usable_columns(self._clients.sample)
        found, text = self._answer(NUMBERS), text_columns(self._clients.sample)
        facts = {
            name: Facts(
                shape=types[name].shape[1:],
                text=name in text,
                whole=not found["broken"]["max"][k],
                labels=None,
                **{key: np.asarray(found["values"][key])[places] for key in _SUMS},
            )
            for k, (name, places) in enumerate(self._places.items())
        }
        return {n: self.with_labels(n, each) if each.text else each for n, each in facts.items()}

    def with_labels(self, name: str, facts: Facts) -> Facts:
        """Counts each value of a column, as a label."""
        if not facts.count.any():
            return replace(facts, labels={})
        if (rows := self._clients.rows) is not None:
            found = _counted_here(self._recipe.view(LABELS + name, rows))
        else:
            with fw.using(seed=0):  # A resumed run must find the same features.
                found = self._answer(LABELS + name)["labels"]
        if not found["complete"] or len(found["strings"]) > MOST_DISTINCT:
            return facts
        return replace(facts, labels=_counts_in(found))

    def edges(self, names: Collection[str]) -> dict[str, list[Array]]:
        """Where the bins of these columns meet, for each element of a row."""
        places = self._places
        if _EDGES not in self._answers:
            self._request()
            wanted = np.concatenate([np.full(len(places[n]), n in names) for n in places])
            _, counter, size = self.questions[-1]
            cohort = self._cohort(NUMBERS, size)
            found = bins.quantile_edges(
                lambda cuts: self._clients.run(counter, cuts, cohort), wanted
            )
            padded = [
                np.append(each, [np.inf] * bins.MOST_BINS)[: bins.MOST_BINS] for each in found
            ]
            self._answers[_EDGES] = np.stack(padded)
        rows = np.asarray(self._answers[_EDGES])
        return {name: [row[row < np.inf] for row in rows[places[name]]] for name in names}

    def _request(self) -> None:
        if self._requested:
            return
        requests = [(program, self._cohort(view, size)) for view, program, size in self.questions]
        self._numbers.request(requests, self.calls)
        self._requested = True

    def _answer(self, view: str) -> Any:
        if view not in self._answers:
            self._request()
            _, program, size = next(each for each in self.questions if each[0] == view)
            answer = self._clients.run(program, self._cohort(view, size))
            if view != NUMBERS and (schema := self._clients.schema):
                column = schema.columns[view.removeprefix(LABELS)]
                answer = {"labels": _merged_spellings(answer["labels"], column.labels)}
            self._answers[view] = answer
        return self._answers[view]

    def _cohort(self, view: str, size: int) -> Any:
        clients = self._numbers if view == NUMBERS else self._clients.prepare(self._recipe, view)
        return clients.batches(size)

    @cached_property
    def _numbers(self) -> TableClients:
        return self._clients.prepare(self._recipe, NUMBERS)

    @cached_property
    def _places(self) -> dict[str, range]:
        """Of each column's elements, in the view `NUMBERS`."""
        names, types = self._recipe.surveyed, usable_columns(self._clients.sample)
        shapes: list[Any] = [types[name].shape[1:] for name in names]
        ends = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
        return {name: range(*pair) for name, pair in zip(names, ends, strict=True)}


def facts_of(data: ClientData) -> dict[str, Facts]:
    """Of every usable column."""
    recipe = TableRecipe(None, None, (), None, None, 0, [*usable_columns(data)], None)
    return Survey(LocalClients(data), recipe, (), {}).facts()


def _counts_in(found: Any) -> dict[str, int]:
    return dict(zip(found["strings"], found["counts"].tolist(), strict=True))


def _merged_spellings(found: Any, declared: Collection[str]) -> Any:
    """Clients that read their tables apart may spell one label differently, as `Yes` and `yes`.

    They are merged as they are within one table, unless two such spellings are `declared`.
    """
    if len({*map(folded, declared)}) < len({*declared}):
        return found
    counts = _counts_in(found)
    names, merged = commonest_spellings(counts), Counter[str]()
    for label, count in counts.items():
        merged[names[folded(label)]] += count
    return _as_answer(merged, found["complete"])


def _as_answer(counts: Mapping[str, int], complete: bool) -> Any:
    strings = np.array(by_frequency(counts), object)
    totals = np.array([counts[label] for label in strings], np.int64)
    return {"strings": strings, "counts": totals, "complete": complete}


@lru_cache(maxsize=4)
def _summary(numbers: fw.Type) -> fw.Computation:
    return fw.analytics.summary(numbers)


@cache
def _label_counts() -> fw.Computation:
    labels = {"labels": "str[?]"}
    return fw.analytics.heavy_hitters(labels, capacity=MOST_DISTINCT, max_bytes=LONGEST_LABEL)


def _counted_here(labels: ClientData) -> Any:
    """What the clients' sketches would add up to. A sketch is far larger than most clients."""
    counts = Counter[str]()
    for label, count in Counter(filter(None, labels.column("labels").tolist())).items():
        counts[shortened(label, LONGEST_LABEL)] += count
    return _as_answer(counts, complete=True)
