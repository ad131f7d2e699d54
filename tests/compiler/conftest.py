import jax
import numpy as np
import optax
import pytest

import fedweave as fw


def loss(params, batch):
    logits = batch["x"] @ params["w"] + params["b"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])


def training_data():
    rng = np.random.default_rng(0)
    arrays = {"x": rng.normal(size=(35, 4)), "y": rng.integers(0, 3, 35)}
    return fw.data.ClientData.from_arrays(arrays, np.repeat([*"abcde"], [1, 3, 8, 10, 13]))


@pytest.fixture(scope="package")
def cohort():
    return training_data().batches(4)


@pytest.fixture(scope="package")
def fed_avg(cohort):
    params = {"w": np.full((4, 3), 0.1, np.float32), "b": np.zeros(3, np.float32)}
    model = fw.learning.Model(params, loss, cohort.batch_type)
    return fw.learning.fed_avg(model, optax.sgd(0.1), optax.adam(0.05))


@pytest.fixture(scope="package")
def trained(fed_avg, cohort):
    """The leaves of the state and the metrics after one round, on the reference backend."""
    with fw.using(fw.backends.Reference()):
        return jax.tree.leaves(fed_avg.next(fed_avg.initialize(), cohort))
