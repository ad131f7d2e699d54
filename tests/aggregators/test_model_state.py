"""A model's state does not pass through lossy compression."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave import aggregators

X = np.random.default_rng(0).normal(size=(64, 3)) * [100, 0.1, 1]
DATA = fw.data.ClientData.from_arrays({"x": X}, np.arange(64) % 3)


def normalised(params, batch, *, state):
    losses = (batch["x"] / jnp.sqrt(batch["x"].var(0) + 1e-5) @ params) ** 2
    return losses, 0.5 * state + 0.5 * batch["x"].var(0)


def variance_after(aggregator):
    model = fw.learning.Model(np.ones(3), normalised, DATA.batch_type, state=np.ones(3))
    process = fw.learning.fed_avg(model, optax.sgd(0.01), aggregator=aggregator)
    state = process.initialize()
    for _ in range(30):
        state, _ = process.next(state, DATA.batches(8))
    return process.get_params(state).non_trainable, fw.explain(process)


@pytest.mark.parametrize(
    "aggregator",
    [
        aggregators.quantised(),
        aggregators.top_k(0.2),
        aggregators.zeroed(1e9, aggregators.quantised(2)),
        aggregators.secure(1.0, bits=16, max_weight=32),
    ],
    ids=["quantised", "top_k", "wrapped", "secure"],
)
def test_a_running_variance_is_that_of_the_plain_mean(aggregator):
    found, explanation = variance_after(aggregator)
    np.testing.assert_allclose(found, variance_after(None)[0], rtol=1e-4)
    secure = {upload.protection == "secure" for upload in explanation.phases[0].uploads}
    assert secure == {aggregators.is_secure(aggregator)}
