import numpy as np
import pytest

import fedweave as fw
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
