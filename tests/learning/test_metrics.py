import jax
import numpy as np
import pytest
from sklearn import metrics as sklearn

import fedweave as fw
from fedweave.learning import Model, auc, confusion_matrix, evaluation

rng = np.random.default_rng(0)
Y = (rng.random(2000) < 0.1).astype(np.int32)
LOGITS = (rng.normal(size=2000) + Y - 8).astype(np.float32)  # as for a very rare class
DATA = fw.data.ClientData.from_arrays({"x": LOGITS, "y": Y}, np.digitize(LOGITS, [-9, -7.5]))


class Spread:
    """A user's metric: the variance of the scores."""

    def measure(self, w, batch):
        return w * batch["x"] + 8

    def tally(self, x):
        return {"n": (x * 0 + 1).sum(), "sum": x.sum(), "squares": (x**2).sum()}

    def report(self, total):
        return total["squares"] / total["n"] - (total["sum"] / total["n"]) ** 2


def model_with(**metrics):
    return Model(1.0, lambda w, batch: w * batch["x"], DATA.batch_type, metrics)


def test_metrics_are_those_of_the_pooled_rows():
    evaluate = evaluation(
        model_with(
            logits=auc(lambda w, b: (b["x"], b["y"])),
            probabilities=auc(lambda w, b: (jax.nn.sigmoid(b["x"]), b["y"] == 1)),
            confusion=confusion_matrix(lambda w, b: (b["x"] > -7, b["y"]), 2),
            variance=Spread(),
        )
    )
    found, area = evaluate(1.0, DATA.batches(64)), sklearn.roc_auc_score(Y, LOGITS)
    assert [found["logits"], found["probabilities"]] == pytest.approx([area] * 2, abs=1e-3)
    assert found["confusion"].tolist() == sklearn.confusion_matrix(Y, LOGITS > -7).tolist()
    assert found["variance"] == pytest.approx(LOGITS.var(), rel=1e-4)
    assert fw.explain(evaluate).phases[0].strategy == "one compiled loop, with short batches masked"


def test_ties_extremes_and_rows_that_do_not_count():
    metric = auc(None)
    scores = jax.numpy.array([-np.inf, 0, 1, 1, np.inf, np.nan, 0.5])
    labels = jax.numpy.array([0, 0, 0, 1, 1, 1, -1])
    area = jax.jit(lambda *pair: metric.report(metric.tally(pair)))
    assert area(scores, labels) == pytest.approx(5.5 / 6)
    assert np.isnan(area(scores, labels * 0))
    pair = jax.numpy.array([0, 1, 2, 1]), jax.numpy.array([1, -1, 0, 1])
    assert jax.jit(confusion_matrix(None, 2).tally)(pair).tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (auc(lambda w, b: b["x"]), "auc needs a pair"),
        (auc(lambda w, b: (b["x"][:, None], b["y"])), "of one shape"),
        (auc("scores"), "must be a function"),
        (confusion_matrix(lambda w, b: (b["x"], b["y"]), 2), "Take the argmax"),
    ],
)
def test_a_bad_metric_is_refused(metric, message):
    with pytest.raises(fw.FedweaveError, match=message):
        evaluation(model_with(bad=metric))
