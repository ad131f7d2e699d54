import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave.aggregators import dp, secure
from tests.learning import regression
from tests.learning.problem import DATA, MODEL, PARAMS, VECTORS, assert_close, params_of

evaluate = fw.learning.evaluation(MODEL)


@pytest.mark.parametrize("size", [4, 100])
def test_the_recorded_evaluations(backend, size):
    for case in VECTORS["evaluations"]:
        expected = {name: case[name] for name in ("loss", "accuracy", "num_examples")}
        assert_close(evaluate(params_of(case), DATA.batches(size)), expected)


def test_no_examples_have_no_mean(backend):
    metrics = evaluate(PARAMS, DATA.select([]).batches(4))
    assert metrics["num_examples"] == 0
    assert np.isnan(metrics["loss"])


def test_each_client_is_scored_alone():
    each = fw.learning.evaluation(MODEL, per_client=True)(PARAMS, DATA.batches(4))
    assert_close(list(each), [evaluate(PARAMS, DATA.select([c]).batches(4)) for c in DATA])


def test_evaluation_after_fine_tuning():
    tuned = fw.learning.fine_tuned_evaluation(regression.MODEL, optax.sgd(0.1))
    train, test = regression.DATA.batches(2, steps=1), regression.COHORT
    ends = [regression.sgd(regression.FIRST, batches, 0.1) for batches in train]
    errors = [regression.errors(q, regression.DATA[k]) for k, q in enumerate(ends)]
    assert_close(tuned(regression.PARAMS, train, test)["loss"], np.mean(np.hstack(errors) ** 2) / 2)


def test_secure_evaluation():
    hidden = fw.learning.evaluation(MODEL, secure(1.0))
    assert_close(hidden(PARAMS, DATA.batches(4)), evaluate(PARAMS, DATA.batches(4)))
    assert [upload.protection for upload in fw.explain(hidden).phases[0].uploads] == ["secure"]


def test_private_evaluation_is_noisy():
    private = fw.learning.evaluation(MODEL, dp(1.0, 1e-4, 5, metrics_clip=100.0))
    with fw.using(seed=0):
        first, second = (private(PARAMS, DATA.batches(4))["loss"] for _ in range(2))
    assert first != second
    assert_close(first, evaluate(PARAMS, DATA.batches(4))["loss"], atol=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"aggregator": dp(1.0, 1.0, 5)}, "metrics_clip"),
        ({"aggregator": secure(1.0), "per_client": True}, "one or the other"),
        ({"aggregator": "secure"}, "aggregator must have"),
    ],
)
def test_protection_that_cannot_be_given_is_refused(arguments, message):
    with pytest.raises(fw.FedweaveError, match=message):
        fw.learning.evaluation(MODEL, **arguments)
