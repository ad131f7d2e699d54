"""Boosted trees on the public tables, beside scikit-learn's on the same rows, pooled."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn import ensemble, metrics

import fedweave as fw
from fedweave.clients import LocalClients
from fedweave.experiment import runner
from fedweave.experiment.config import file
from fedweave.experiment.task import TableSource
from fedweave.tabular.features import Classes
from fedweave.tabular.metadata import stored_in
from reproductions.findings import Finding

SEEDS, MARGIN = range(3), 0.02

_HEART = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"


class Problem(NamedTuple):
    path: str
    client: str | None
    target: str
    drop: tuple[str, ...] = ()
    positive: tuple[int, ...] = ()
    columns: list[str] | None = None


PROBLEMS = {
    "Heart disease": Problem("heart", None, "num", (), (1, 2, 3, 4), _HEART.split()),
    "Heart disease, five grades": Problem("heart", None, "num", columns=_HEART.split()),
    "Lung cancer": Problem("studies/lung.csv", "inst", "died"),
    "Infections": Problem("studies/cgd.csv", "center", "infection", ("patient",)),
    "Maths scores": Problem("studies/maths.csv", "school", "score"),
    "Gas prices": Problem("tables/anp_lpg_prices.csv", "Estado - Sigla", "Valor de Venda"),
    "Parkinson's": Problem(
        "tables/parkinsons_updrs.data", "subject#", "total_UPDRS", ("motor_UPDRS",)
    ),
    "Life expectancy": Problem("tables/gapminder-unfiltered.tsv", "country", "lifeExp"),
    "Continents": Problem("tables/gapminder-unfiltered.tsv", "country", "continent"),
    "Unemployment": Problem("tables/bls-metro-unemployment.parquet", "division", "unemployment"),
}


def reproduce(folder):
    for name, problem in PROBLEMS.items():
        [metric, *_], *scores = zip(*(compared(folder, problem, s) for s in SEEDS), strict=True)
        ours, theirs = map(np.array, scores)
        figure = f"{metric}; the worst split differs by {min(ours - theirs):+.3f}"
        is_met = ours.mean() >= theirs.mean() - MARGIN
        yield Finding(name, figure, f"{ours.mean():.3f}", f"{theirs.mean():.3f}", is_met)


def compared(folder, problem, seed, **settings):
    """The metric, our score and scikit-learn's, with a random fifth of the rows held out."""
    rows = fw.data.load(
        folder / problem.path, problem.client, columns=problem.columns, dtypes="float64"
    )
    is_held = np.random.default_rng(seed).permutation(rows.sizes.sum()) % 5 == 0
    train, test = rows.take(~is_held), rows.take(is_held)

    data = {key: getattr(problem, key) for key in ("target", "drop", "positive")}
    tables = {"data": data | {"path": folder}, "model": {"kind": "trees"} | settings}
    source = TableSource(LocalClients(train), fw.data.Schema(), {}, test, is_file=False)
    ready = runner.planned(file.read(tables), None, source)
    last = ready.train(None, resume=False, progress=False).history[-1]

    features = stored_in(ready.task.metadata, "the model").features
    x, x_test = _frames([each.column for each in features.inputs], train, test)
    y, y_test = (side.column(problem.target) for side in (train, test))
    if not isinstance(features.target, Classes):
        model = ensemble.HistGradientBoostingRegressor(random_state=0).fit(x, y)
        return "R²", last["test_r2"], model.score(x_test, y_test)
    if problem.positive:
        y, y_test = np.isin(y, problem.positive), np.isin(y_test, problem.positive)
    model = ensemble.HistGradientBoostingClassifier(random_state=0).fit(x, y)
    chances = zip(model.classes_, model.predict_proba(x_test).T, strict=True)
    auc = np.mean([metrics.roc_auc_score(y_test == label, each) for label, each in chances])
    return "AUC", last["test_auc"], auc


def _frames(names, train, test):
    """Text becomes a category, of at most the 255 labels that scikit-learn takes."""
    frames = [pd.DataFrame({name: side.column(name) for name in names}) for side in (train, test)]
    for name in (name for name in names if train.column(name).dtype == object):
        labels = frames[0][name].value_counts().index.drop("", errors="ignore")[:255]
        for frame in frames:
            frame[name] = pd.Categorical(frame[name].where(frame[name].isin(labels)), labels)
    return frames
