"""With default settings, the built-in model learns from real tables."""

import numpy as np
import pytest

from fedweave.experiment import runner
from fedweave.experiment.config import file as config
from tests.needs import public_data

HEART = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"


def trained(path, **data):
    experiment = config.read({"seed": 0, "data": {"path": str(public_data(path)), **data}}, [])
    plan = runner.planned(experiment, None)
    return plan, plan.train(None, resume=False, progress=False).history[-1]


@pytest.mark.parametrize(
    ("file", "client", "target", "drop", "least"),
    [
        ("anp_lpg_prices.csv", "Estado - Sigla", "Valor de Venda", [], 0.25),
        ("parkinsons_updrs.data", "subject#", "total_UPDRS", ["motor_UPDRS"], 0.10),
        ("gapminder-unfiltered.tsv", "country", "lifeExp", [], 0.45),
    ],
)
def test_a_regression_explains_enough_of_the_held_out_rows(file, client, target, drop, least):
    plan, last = trained(f"tables/{file}", client=client, target=target, drop=drop)
    assert last["test_r2"] >= least
    assert plan.warnings == []


def test_the_heart_hospitals_beat_the_commonest_label_by_15_points():
    plan, last = trained("heart", columns=HEART.split(), target="num", positive=[1, 2, 3, 4])
    labels = plan.task.test.rows.column("y")
    assert last["test_accuracy"] >= np.bincount(labels).max() / len(labels) + 0.15
