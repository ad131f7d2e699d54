import dataclasses

import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave.learning import Model
from tests.learning.problem import DATA, PARAMS, correct, logits, loss


def test_a_gradient_is_of_the_mean_and_a_tally_holds_sums():
    model = Model(2.0, lambda w, x: w * x, "float32[?]", metrics={"large": lambda w, x: x > 1})
    gradient, _, tally = model.gradient(model.params, np.float32([1, 2, 6]))
    assert gradient == 3
    assert tally == {"loss": 18, "large": 2, "num_examples": 3}
    assert model.report(tally) == pytest.approx({"loss": 6, "large": 2 / 3, "num_examples": 3})


def test_a_batch_may_be_a_dataclass(backend):
    batch = dataclasses.make_dataclass("Batch", ["x"])(np.array([1.0, 2.0, 6.0]))
    data = fw.data.ClientData.from_arrays(batch, [0, 0, 1])
    model = Model(np.float64(2), lambda w, batch: w * batch.x, data.batch_type)
    assert fw.learning.evaluation(model)(2.0, data.batches(2))["loss"] == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": lambda p, b: loss(p, b)[:, None]}, "loss must give one number for each example"),
        ({"loss": lambda p, b: None}, "loss must give one number for each example"),
        ({"metrics": {"logits": logits}}, r"logits must give one .* got the shape \[\?, 3\]"),
        ({"loss": lambda p, b: b["label"]}, "label"),
        ({"loss": "cross_entropy"}, "loss must be a function"),
        ({"metrics": [correct]}, "metrics must map names to functions"),
        ({"metrics": {"loss": correct}}, "always reported"),
        ({"params": PARAMS | {"steps": 0}}, "params.steps: expected floats"),
        ({"params": PARAMS | {"name": "softmax"}}, "params.name: expected floats"),
        ({"batch_type": "<x=float32[?,4],y=int32>"}, "batch_type"),
        ({"batch_type": fw.SequenceType(DATA.batch_type)}, "batch_type"),
    ],
)
def test_a_bad_model_is_refused_before_any_round(arguments, message):
    usual = {"params": PARAMS, "loss": loss, "batch_type": DATA.batch_type}
    with pytest.raises(fw.FedweaveError, match=message) as caught:
        fw.learning.fed_avg(Model(**usual | arguments), optax.sgd(0.1))
    assert caught.value.location.file == __file__


def test_a_loss_that_jax_cannot_trace_still_has_an_empty_tally():
    model = Model(2.0, lambda w, x: np.asarray(w * x), "float32[?]")
    assert model.empty_tally() == {"loss": 0, "num_examples": 0}
