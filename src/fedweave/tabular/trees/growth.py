"""The server's part of a round: it grows one tree, a level at a time, from summed histograms.

It is plain NumPy, and never travels. Of equal gains, the first input and the first cut win.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fedweave.tabular.trees import losses
from fedweave.tabular.trees.forest import ForestShape, Splits
from fedweave.tabular.trees.histograms import Question, unpacked
from fedweave.types import Array

_LEAST_HESSIAN = 1e-3  # added to each node's, so that no step is infinite without L2
_LARGEST_STEP = 20.0  # of a leaf, before the learning rate
_LEAST_GAIN = 1e-12  # of the children's merit. Below it, a gain may be only rounding.
_RARE = 10  # rows of a label in a node. Labels with fewer are not told apart.
_LABEL_L2 = 10.0  # It puts labels with few rows in the middle of the order.


class Sapling(NamedTuple):
    """A tree that has been grown down to some level.

    Here the first axis of all sums has each score's gradient, each one's hessian, and the rows.
    """

    question: Question  # about that level
    totals: Any  # int64[sums, nodes on the level]
    parents: Any  # int64[sums, nodes on the level above, bins]: their histograms


class _Cuts(NamedTuple):
    """A cut for each of some nodes."""

    merit: Array
    right: Array  # bool[nodes, bins]
    left: Array  # the sums of the rows that go left


@dataclass(frozen=True)
class Grower:
    shape: ForestShape
    learning_rate: float
    min_leaf_rows: int
    l2: float

    def seed(self, base: Array, rows: int) -> Sapling:
        bits = np.int64(int(rows).bit_length())
        question = Question(base, self.shape.unsplit(), bits, np.zeros(1, np.int32))
        nothing = np.zeros((2 * self.shape.scores + 1, 1, self.shape.starts[-1]), np.int64)
        return Sapling(question, nothing[..., 0], nothing)

    def deepened(self, sapling: Sapling, answer: Array) -> Sapling:
        """Only the smaller of two siblings is asked for. The other is the rest of their parent."""
        base, splits, bits, slots = sapling.question
        nodes, asked = len(slots), unpacked(answer, bits)
        histograms = np.empty((len(asked), nodes, asked.shape[2]), np.int64)
        histograms[:, slots >= 0] = asked
        histograms[:, slots < 0] = (sapling.parents - asked)[:, : nodes // 2]
        totals = histograms[..., : self.shape.bins[0]].sum(2)
        inputs, cuts = self._best_cuts(histograms, totals)

        splits, level = Splits(*map(np.array, splits)), slice(nodes - 1, 2 * nodes - 1)
        splits.input[level], splits.right[level] = inputs, np.packbits(cuts.right, 1, "little")
        children = np.stack([cuts.left, totals - cuts.left], 2)
        is_smaller = children[-1].argmin(1)[:, None] == [0, 1]
        slots = np.where(is_smaller, np.arange(nodes, dtype=np.int32)[:, None], -1).ravel()
        question = Question(base, splits, bits, slots)
        return Sapling(question, children.reshape(-1, 2 * nodes), histograms)

    def leaves(self, sapling: Sapling) -> Array:
        steps = np.clip(self._steps(sapling.totals, self.l2), -_LARGEST_STEP, _LARGEST_STEP)
        return np.asarray(self.learning_rate * steps.T, np.float32)

    def _best_cuts(self, histograms: Array, totals: Array) -> tuple[Array, _Cuts]:
        """And the input that each is on. A node with no cut worth making sends every row left."""
        least = self._merit(totals) * (1 + _LEAST_GAIN)
        best = _Cuts(least, np.zeros((len(least), max(self.shape.bins)), bool), totals.copy())
        inputs = np.zeros(len(least), np.int32)
        nodes = np.flatnonzero(totals[-1] >= 2 * self.min_leaf_rows)
        for input_, (start, stop) in enumerate(pairwise(self.shape.starts) if len(nodes) else ()):
            sums = histograms[:, nodes, start:stop]
            search = self._of_numbers if self.shape.is_ordered[input_] else self._of_labels
            for merit, right, left in search(sums):
                is_better = merit > best.merit[nodes]
                at = nodes[is_better]
                inputs[at], best.merit[at] = input_, merit[is_better]
                best.right[at], best.left[:, at] = False, left[:, is_better]
                best.right[at, : stop - start] = right[is_better]
        return inputs, best

    def _of_numbers(self, sums: Array) -> Iterator[_Cuts]:
        """The best thresholds with the missing values on the right, and then on the left."""
        lefts, missing = sums.cumsum(2), sums[..., -1:]
        totals, bins = lefts[..., -1:], np.arange(sums.shape[2])
        is_missing, is_unseen = bins == bins[-1], (bins == bins[-1]) & (missing[-1] == 0)
        yield self._best(lefts[..., :-1], totals, bins[None], is_unseen)
        if missing[-1].any():
            ranks = np.where(is_missing, 0, bins)[None]
            yield self._best(lefts[..., :-1] + missing, totals, ranks, is_unseen)

    def _of_labels(self, sums: Array) -> Iterator[_Cuts]:
        """For each score, the best subset: a prefix, in the order of the labels' own steps."""
        is_rare = sums[-1] < _RARE
        pooled = np.where(is_rare, (sums * is_rare).sum(2, keepdims=True), sums)
        for steps in self._steps(pooled, _LABEL_L2):
            order = np.argsort(steps, 1, kind="stable")
            lefts = np.take_along_axis(sums, order[None], 2).cumsum(2)
            is_tied = np.diff(np.take_along_axis(steps, order, 1)) == 0
            allowed = np.where(is_tied, 0, lefts[..., :-1])
            yield self._best(allowed, lefts[..., -1:], order.argsort(1), sums[-1] == 0)

    def _best(self, lefts: Array, totals: Array, ranks: Array, is_unseen: Array) -> _Cuts:
        """Cut `k` sends left the bins of rank `k` or less. An unseen bin follows most rows."""
        rights = totals - lefts
        is_allowed = np.minimum(lefts[-1], rights[-1]) >= self.min_leaf_rows
        merits = np.where(is_allowed, self._merit(lefts) + self._merit(rights), -np.inf)
        nodes, cuts = np.arange(len(merits)), merits.argmax(1)
        is_right_larger = rights[-1, nodes, cuts] > lefts[-1, nodes, cuts]
        right = np.where(is_unseen, is_right_larger[:, None], ranks > cuts[:, None])
        return _Cuts(merits[nodes, cuts], right, lefts[:, nodes, cuts])

    def _steps(self, sums: Array, l2: float) -> Array:
        """Newton's step for each score, if these rows were one leaf."""
        scores, damping = self.shape.scores, (l2 + _LEAST_HESSIAN) * losses.ONE
        return sums[:scores] / (-damping - sums[scores:-1])

    def _merit(self, sums: Array) -> Array:
        """In proportion to how far those steps lower the loss, to second order."""
        return np.asarray(-(self._steps(sums, self.l2) * sums[: self.shape.scores]).sum(0))
