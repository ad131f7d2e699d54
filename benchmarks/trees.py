"""Boosted trees on a million rows, beside scikit-learn's on the same rows, pooled."""

from collections.abc import Iterator

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import fedweave as fw
from benchmarks.measuring import Row, timed
from fedweave.clients import LocalClients
from fedweave.experiment import runner
from fedweave.experiment.config import file
from fedweave.experiment.task import TableSource
from fedweave.tabular.trees.model import Trees

ROWS, HELD_OUT, COLUMNS, CLIENTS, ROUNDS = 1_000_000, 20_000, 20, 100, 100


def million() -> Iterator[Row]:
    """Both start from arrays in memory. Our time includes the survey, the bins and compiling."""
    rng, same = np.random.default_rng(0), Trees()
    x = rng.normal(size=(ROWS + HELD_OUT, COLUMNS))
    y = x[:, 0] * x[:, 1] + np.sin(x[:, 2:8]).sum(1) + rng.normal(size=len(x)) > 0
    columns = {f"x{k}": column for k, column in enumerate(x.T)} | {"y": y.astype(int)}
    data = fw.data.ClientData.from_arrays(columns, np.sort(rng.integers(CLIENTS, size=len(x))))
    is_held = np.arange(len(x)) % (len(x) // HELD_OUT) == 0

    pooled = HistGradientBoostingClassifier(
        learning_rate=same.learning_rate,
        max_iter=ROUNDS,
        max_depth=same.depth,
        max_leaf_nodes=None,
        min_samples_leaf=same.min_leaf_rows,
        l2_regularization=same.l2,
        early_stopping=False,
    )
    theirs, _ = timed(pooled.fit, x[~is_held], y[~is_held])
    ours, auc = timed(_trained, data.take(~is_held), data.take(is_held))
    detail = f"{ours:.3g} s against {theirs:.3g} s"
    yield Row("Trees, against scikit-learn", ours / theirs, 5, "times", detail)
    reference = roc_auc_score(y[is_held], pooled.decision_function(x[is_held]))
    yield Row("  AUC below its own", reference - auc, 0.02, "", f"{auc:.4f} and {reference:.4f}")


def _trained(train: fw.data.ClientData, test: fw.data.ClientData) -> float:
    tables = {"rounds": ROUNDS, "data": {"path": ".", "target": "y"}, "model": {"kind": "trees"}}
    source = TableSource(LocalClients(train), fw.data.Schema(), {}, test, is_file=False)
    ready = runner.planned(file.read(tables), None, source)
    return ready.train(None, resume=False, progress=False).history[-1]["test_auc"]
