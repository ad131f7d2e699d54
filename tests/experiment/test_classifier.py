"""A classifier's AUC, balanced accuracy and calibration, against scikit-learn's on pooled rows."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from scipy.special import expit, softmax
from sklearn import calibration, metrics

import fedweave as fw
from fedweave.experiment import task
from fedweave.tabular.models import classifier, network
from tests.experiment.experiments import command

RARE = Path(__file__).with_name("rare_class.csv")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@jax.jit
def scores(logits, labels):
    return classifier.report(classifier.tally(logits, labels))


def drawn(classes, prior=0.0, rows=3000):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(rows, classes)) + prior * (np.arange(classes) == 1)
    return logits.astype(np.float32), (logits + rng.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize(("prior", "scale"), [(0, 1), (-6, 1), (0, 200), (-6, 100), (0, 0.01)])
def test_two_classes_even_if_one_is_rare_or_the_model_is_very_sure(prior, scale):
    logits, y = drawn(2, prior)
    found, odds = scores(logits * scale, y), logits[:, 1] - logits[:, 0]
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(y, odds), abs=1e-3)
    assert found["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(y, odds > 0))
    assert found["majority_accuracy"] == pytest.approx(np.bincount(y).max() / len(y))


@pytest.mark.parametrize(("classes", "scale"), [(3, 1), (3, 8), (70, 1)])
def test_many_classes_are_each_scored_against_the_rest(classes, scale):
    logits, y = drawn(classes)
    found, chances = scores(logits * scale, y), softmax(logits.astype(float) * scale, 1)
    expected = metrics.roc_auc_score(y, chances, multi_class="ovr")
    assert found["auc"] == pytest.approx(expected, abs=1e-3)
    best = logits.argmax(1)
    assert found["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(y, best))
    rows, predicted, observed = found["calibration"].T
    assert np.nansum(rows * predicted) / len(y) == pytest.approx(chances.max(1).mean(), abs=1e-3)
    assert np.nansum(rows * observed) == pytest.approx((best == y).sum())


def test_two_rows_in_one_bin_are_still_ordered_and_equal_ones_tie():
    logits = np.float32([[0, -3.2], [0, -3.1995], [0, 1], [0, 1]])
    assert classifier.tally(logits, np.zeros(4, int))["ranks"].astype(bool).sum() == 2
    assert scores(logits, np.array([0, 1, 0, 1]))["auc"] == 2.5 / 4
    assert scores(logits, np.array([1, 0, 0, 1]))["auc"] == 1.5 / 4


def test_calibration_is_by_tenths_of_risk():
    logits, y = drawn(2, -2)
    risks = expit(logits[:, 1] - logits[:, 0])
    expected = calibration.calibration_curve(y, risks, n_bins=10, strategy="quantile")
    rows, predicted, observed = scores(logits, y)["calibration"].T
    assert rows.sum() == len(y)
    np.testing.assert_allclose([observed, predicted], expected, atol=0.01)


def test_absent_classes_unseen_labels_and_broken_logits():
    with np.errstate(divide="ignore"):
        logits = np.log(np.float32([[1, 0, 0], [0.2, 0.7, 0.1], [0.6, 0.3, 0.1], [0.1, 0.8, 0.1]]))
    found = scores(logits, np.array([0, 1, 1, -1]))
    assert found["auc"] == pytest.approx((1 + 0.5) / 2)
    assert found["balanced_accuracy"] == pytest.approx((1 + 0.5 + 0) / 3)
    assert found["majority_accuracy"] == 0.5
    one_class = scores(logits, np.array([1, 1, 1, 1]))
    logits[2, 0] = np.nan
    for each in one_class, scores(logits, np.array([0, 1, 1, 2])):
        assert np.isnan([each["auc"], each["balanced_accuracy"]]).all()


def test_clients_with_short_batches_add_up_on_each_backend_and_in_secure_sums():
    logits, y = drawn(3, rows=45)
    data = fw.data.ClientData.from_arrays({"x": logits, "y": y}, np.arange(45) % 4)
    model = classifier.Classifier(1.0, lambda w, batch: w * batch["x"], data.batch_type).scoring
    plain, secure = (fw.learning.evaluation(model, x) for x in (None, fw.aggregators.secure(1.0)))
    found = [plain(1.0, data.batches(8)), secure(1.0, data.batches(8))]
    with fw.using(fw.backends.Reference()):
        found.append(plain(1.0, data.batches(8)))
    for name, expected in scores(logits, y).items():
        for each in found:
            np.testing.assert_allclose(each[name], expected, rtol=1e-5)


def test_a_rare_class_is_shown_beside_always_giving_the_commonest_label(capsys):
    flags = "--client=clinic", "--target=result", "--rounds=10", "--set=training.evaluate_every=5"
    assert command("train", RARE, *flags, "--out=run") == 0
    said, page = capsys.readouterr().out, Path("run/report.html").read_text()
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert re.search(r"accuracy 0.9583, auc 0.\d+, balanced_accuracy 0.5,", said)
    assert "Always giving the commonest label has accuracy 0.9583" in said
    assert "auc" not in last and all(np.isscalar(value) for value in last.values())
    assert "always the commonest label" in page and "result = positive" in page

    assert command("evaluate", "run", RARE, "--json") == 0
    found = json.loads(capsys.readouterr().out)
    rows = fw.data.load(RARE)
    expected = metrics.roc_auc_score(rows.column("result") == "positive", rows.column("marker"))
    assert found["auc"] in [pytest.approx(x, abs=1e-3) for x in (expected, 1 - expected)]
    assert found["majority_accuracy"] == pytest.approx(np.mean(rows.column("result") == "negative"))


def test_the_best_round_by_auc_is_kept_and_calibrated():
    data = task.DataConfig(path=str(RARE), client="clinic", target="result")
    ready = task.prepare(data, task.ModelConfig(), seed=0, private=False)
    process = fw.learning.fed_avg(ready.model, optax.sgd(0.05))
    stop = fw.experiment.early_stopping("test_balanced_accuracy", patience=2)
    options = {"test": ready.test, "evaluate_every": 1, "keep_best": "test_auc", "seed": 0}
    result = fw.experiment.train(
        process, ready.train, 9, callbacks=[stop], out="run", progress=False, **options
    )
    assert result.best_round == 1 + np.argmax([row["test_auc"] for row in result.history])
    assert result.best_round < len(result.history) < 9
    groups = json.loads(Path("run/summary.json").read_text())["calibration"]["groups"]
    risks = softmax(network.outputs(result.params, {"x": ready.test.column("x")}), 1)[:, 1]
    assert sum(n * p for n, p, _ in groups) == pytest.approx(risks.sum(), rel=1e-3)
