"""Finds the columns that nearly give away the target, from sums over the clients."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import fedweave as fw
from fedweave.analytics.columns import Batch, Columns
from fedweave.data import ClientData
from fedweave.names import quoted
from fedweave.tabular.features import Category, Classes, Features
from fedweave.tabular.survey import BATCH
from fedweave.types import Array

_SUSPECT = 0.8  # of the variance, which is a correlation of about 0.9
_FEWEST_ROWS = 20


def leaks(features: Features, train: ClientData) -> Iterator[str]:
    """A warning for each such column. `train` holds `x` and `y`."""
    if all(getattr(each, "shape", ()) for each in features.inputs):
        return
    sums, classes = _sums(features, train), isinstance(features.target, Classes)
    rows = sums["rows"]
    if rows < _FEWEST_ROWS:
        return
    cross = sums["xy"] - np.outer(sums["x"], sums["y"]) / rows
    spread_x = sums["xx"] - sums["x"] ** 2 / rows
    spread_y = (sums["yy"] - sums["y"] ** 2 / rows).sum()
    ends = np.cumsum([each.width for each in features.inputs])
    for each, end in zip(features.inputs, ends, strict=True):
        own = slice(end - each.width, end)
        if isinstance(each, Category):
            share = _between_labels(cross[own], sums["x"][own], rows, spread_y)
        elif each.shape:
            continue
        else:  # Of a number's variance, the share that the classes, or a line, account for.
            explained = _ratio(cross[own] ** 2, sums["y"] if classes else spread_y).sum(1)
            share = _ratio(explained, spread_x[own]).max()
        if share >= _SUSPECT:
            yield (
                f"{quoted(each.column)} nearly gives away {quoted(features.target.column)} "
                f"(R² {min(share, 1):.2f} by itself). If it is not known when you predict, drop it."
            )


def _between_labels(cross: Array, counts: Array, rows: float, spread: float) -> float:
    """The share of the target's variance between the labels, less what chance would put there."""
    cross, counts = np.vstack([cross, -cross.sum(0)]), np.append(counts, rows - counts.sum())
    share = _ratio(_ratio((cross**2).sum(1), counts).sum(), spread)
    spare = rows - np.count_nonzero(counts)
    return float(1 - (1 - share) * (rows - 1) / spare) if spare else 0.0


def _ratio(top: Any, bottom: Any) -> Array:
    return np.where(bottom > 1e-6, top / np.maximum(bottom, 1e-6), 0)


def _sums(features: Features, train: ClientData) -> dict[str, Any]:
    columns, target = Columns(train.batch_type, ["x", "y"]), features.target

    def terms(batch: Batch) -> dict[str, jax.Array]:
        x, y = batch[0].astype(jnp.float64), batch[1].astype(jnp.float64)[:, None]
        if isinstance(target, Classes):
            y = (y == np.arange(len(target.labels))).astype(jnp.float64)
        each = {"rows": jnp.ones_like(y[:, 0]), "x": x, "y": y, "xx": x * x, "yy": y * y}
        return {name: term.sum(0) for name, term in each.items()} | {"xy": x.T @ y}

    def added(a: Any, b: Any) -> Any:
        return jax.tree.map(jnp.add, a, b)

    @fw.federated_computation(fw.at_clients(fw.SequenceType(train.batch_type)))
    def pooled(cohort: fw.Value) -> fw.Value:
        return fw.federated_sum(columns.fold(cohort, terms, columns.zeros_like(terms), added))

    return {name: np.asarray(total) for name, total in pooled(train.batches(BATCH)).items()}
