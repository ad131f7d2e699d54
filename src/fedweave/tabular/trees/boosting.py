"""The process: a round adds one tree, with a round trip for the scores and one for each level."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fedweave as fw
from fedweave.aggregators import Aggregator, is_secure, side_sum
from fedweave.language.learning_process import LearningProcess
from fedweave.tabular.trees import histograms, losses
from fedweave.tabular.trees.forest import Forest, appended
from fedweave.tabular.trees.growth import Grower, Sapling
from fedweave.tabular.trees.histograms import Question, ScoreCache
from fedweave.tabular.trees.sums import summed


@dataclass(frozen=True)
class BoostingPlan:
    grower: Grower
    judge: "fw.learning.Model"  # gives a round's metrics, from batches of `outputs` and `y`
    cached_rows: int  # of each client, whose scores it keeps


class Boosting(LearningProcess):
    """What its clients keep is only a cache, and pooling their rows would change nothing."""


def boosting(
    model: "fw.learning.Model", aggregator: Aggregator | None = None, *, plan: BoostingPlan
) -> Boosting:
    """Its sums are exact, so all that matters of the `aggregator` is whether it is secure."""
    grower, judge, shape, secure = plan.grower, plan.judge, plan.grower.shape, is_secure(aggregator)
    no_scores = histograms.empty_cache(shape, plan.cached_rows)

    @fw.jax_computation
    def score(forest: Forest, carry: Any, offset: jax.Array, batch: Any) -> Any:
        cache, totals, tally = carry
        cache, scores = histograms.refreshed(forest, cache, offset, batch["x"])
        outputs = forest.base + (scores / losses.ONE).astype(jnp.float32)
        judged = {"outputs": losses.logits(outputs, shape.classes), "y": batch["y"]}
        targets = losses.targets(batch["y"], shape.classes)
        found = (targets.sum(0), jnp.int64(targets.shape[0])), judge.tally(judge.params, judged)
        return cache, *jax.tree.map(jnp.add, (totals, tally), found)

    @fw.jax_computation
    def up_to_date(cache: ScoreCache, forest: Forest) -> ScoreCache:
        return cache._replace(trees=forest.count)

    def scored(forest: fw.Value, cache: fw.Value, batches: fw.Value) -> Any:
        zero = cache, (np.zeros(shape.scores, np.int64), np.int64(0)), judge.empty_tally()
        cache, totals, tally = _folded(batches, zero, functools.partial(score, forest))
        return up_to_date(cache, forest), totals, tally

    @fw.jax_computation
    def count(
        forest: Forest, question: Question, cache: ScoreCache, sums: Any, offset: Any, batch: Any
    ) -> Any:
        return histograms.with_batch(sums, shape, forest, question, cache, offset, batch)

    def answered(forest: fw.Value, question: fw.Value, cache: fw.Value, batches: fw.Value) -> Any:
        slots: Any = question.slots.type_signature
        size = shape.answer(slots.shape[0].bit_length() - 1)
        zero = fw.jax_computation(lambda _: jnp.zeros(size, jnp.int64))(cache.scores)
        return _folded(batches, zero, functools.partial(count, forest, question, cache))

    @fw.python_computation(result=_sapling_type(grower, 0))
    def seed(forest: Forest, totals: Any) -> Sapling:
        targets, rows = totals
        base = forest.base if forest.count else losses.best_constant(targets, rows, shape.classes)
        return grower.seed(base, rows)

    @fw.python_computation(result=shape.type)
    def plant(forest: Forest, sapling: Sapling) -> Forest:
        base, splits, *_ = sapling.question
        return appended(forest, base, splits, grower.leaves(sapling))

    def deepened(level: int) -> fw.Computation:
        """A saved program knows a host kernel by its name, and each level's has its own type."""
        result = _sapling_type(grower, level)
        return fw.python_computation(grower.deepened, result=result, name=f"grow_level_{level}")

    @fw.federated_computation(
        fw.at_server(shape.type),
        fw.at_clients(fw.SequenceType(model.batch_type)),
        fw.at_clients(fw.infer_type(no_scores)),
    )
    def add_tree(state: fw.Value, cohort: fw.Value, caches: fw.Value) -> Any:
        forest = fw.federated_broadcast(state)
        caches, totals, tallies = fw.federated_map(scored, (forest, caches, cohort))
        sapling = fw.federated_map(seed, (state, summed(totals, secure)))
        for level in range(1, shape.depth + 1):
            question = fw.federated_broadcast(sapling.question)
            answers = fw.federated_map(answered, (forest, question, caches, cohort))
            sapling = fw.federated_map(deepened(level), (sapling, summed(answers, secure)))
        metrics = fw.federated_map(judge.report, side_sum(aggregator, tallies))
        return fw.federated_map(plant, (state, sapling)), metrics, caches

    process = Boosting(
        fw.federated_computation(lambda: fw.federated_value(shape.empty(), fw.SERVER)),
        add_tree,
        fw.federated_computation(lambda forest: forest, shape.type),
        fw.federated_computation(lambda _, forest: forest, shape.type, shape.type),
        fw.federated_computation(lambda: no_scores),
    )
    process.model, process.aggregator = model, aggregator
    return process


def _folded(batches: fw.Value, zero: Any, step: Callable[..., Any]) -> Any:
    """`step(carry, offset, batch)` for each batch, where `offset` is the number of rows before."""

    @fw.jax_computation
    def after(offset: jax.Array, y: jax.Array) -> jax.Array:
        return offset + y.shape[0]

    @fw.federated_computation
    def advance(carry: fw.Value, batch: fw.Value) -> Any:
        return step(*carry, batch), after(carry[1], batch["y"])

    return fw.sequence_reduce(batches, (zero, np.int32(0)), advance)[0]


def _sapling_type(grower: Grower, level: int) -> fw.Type:
    question, totals, parents = grower.seed(grower.shape.empty().base, rows=0)
    question = question._replace(slots=question.slots.repeat(2**level))
    above = max(2**level // 2, 1)
    return fw.infer_type(Sapling(question, totals.repeat(2**level, 1), parents.repeat(above, 1)))
