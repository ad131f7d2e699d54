"""A model's batches may hold text that it does not read, such as a patient's id."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave.learning import Model, evaluation, fed_avg, fed_sgd, k_means
from tests.learning.problem import assert_close
from tests.learning.regression import COHORT, MODEL, OWNERS, PARAMS, X, Y, loss

NAMES = np.array([f"p{k // 2}" for k in range(len(X))])
DATA = fw.data.ClientData.from_arrays({"name": NAMES, "x": X, "y": Y}, OWNERS)
NAMED = Model(PARAMS, loss, DATA.batch_type, predict=lambda p, batch: batch["x"] @ p["w"])
SGD = optax.sgd(0.1)


def one_round(process, cohort):
    state, metrics = process.next(process.initialize(), cohort)
    return process.get_params(state), metrics


@pytest.mark.parametrize("build", [lambda model: fed_avg(model, SGD), fed_sgd])
def test_it_trains_as_it_does_without_the_text(backend, build):
    assert_close(one_round(build(NAMED), DATA.batches(2)), one_round(build(MODEL), COHORT))


def test_it_evaluates_and_predicts():
    assert_close(evaluation(NAMED)(PARAMS, DATA.batches(2)), evaluation(MODEL)(PARAMS, COHORT))
    [batch] = DATA["0"].batches(2)
    assert_close(NAMED.predict(PARAMS, batch), X[:2] @ PARAMS["w"])
    assert_close(NAMED.report(NAMED.tally(PARAMS, batch))["loss"], loss(PARAMS, batch).mean())
    assert NAMED.empty_tally() == MODEL.empty_tally()


def test_it_survives_saving(tmp_path):
    fw.save(process := fed_avg(NAMED, SGD), tmp_path / "process.fw")
    found, _ = one_round(fw.load(tmp_path / "process.fw"), DATA.batches(2))
    assert_close([*found], [*one_round(process, DATA.batches(2))[0].values()])


class Visit(NamedTuple):
    who: Any
    measured: Any


def test_the_text_may_be_nested_in_any_container():
    data = fw.data.ClientData.from_arrays(Visit((NAMES, NAMES), {"x": X, "y": Y}), OWNERS)
    model = Model(PARAMS, lambda params, batch: loss(params, batch.measured), data.batch_type)
    expected = one_round(fed_avg(MODEL, SGD), COHORT)
    assert_close(one_round(fed_avg(model, SGD), data.batches(2)), expected)


def test_k_means_passes_it_by():
    def centroids(data, **options):
        return one_round(k_means(X[:2], data.batch_type, **options), data.batches(2))[0]

    points = fw.data.ClientData.from_arrays({"x": X}, OWNERS)
    assert_close(centroids(DATA, points=lambda batch: batch["x"]), centroids(points))


@pytest.mark.parametrize(
    "read",
    [
        lambda text: text == "p0",
        lambda text: text != "p0",
        lambda text: text.astype(int),
        lambda text: text[0],
        lambda text: jnp.ones(1) * len(text),
        lambda text: np.asarray(text) == "p0",
    ],
)
def test_a_loss_that_reads_the_text_is_refused_at_its_line(read):
    model = Model(PARAMS, lambda p, batch: loss(p, batch) * read(batch["name"]), DATA.batch_type)
    with pytest.raises(fw.FedweaveError, match=r"(?s)batch.name is text.*lambda text"):
        fed_avg(model, SGD)
