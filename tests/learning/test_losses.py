"""Losses as people write them: a batch's mean, a mean over tokens, and a dict of metrics."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave.learning import Model, Total, evaluation, fed_avg, fed_sgd
from tests.learning.problem import DATA, MODEL, PARAMS, assert_close, correct, loss

COHORT, SGD = DATA.batches(4), optax.sgd(0.1)
POOLED = {name: DATA.column(name) for name in "xy"}


def model_of(function, **options):
    return Model(PARAMS, function, DATA.batch_type, **options)


def one_round(process, cohort=COHORT):
    state, metrics = process.next(process.initialize(), cohort)
    return process.get_params(state), metrics


FORMS = {
    "mean": lambda p, b: {"loss": loss(p, b).mean(), "accuracy": correct(p, b).mean()},
    "examples": lambda p, b: {"loss": loss(p, b), "accuracy": correct(p, b)},
    "total": lambda p, b: {
        "loss": Total(loss(p, b).sum(), b["y"].shape[0]),
        "accuracy": Total(correct(p, b), jnp.ones_like(b["y"])),
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_trains_and_scores_as_one_loss_for_each_example_does(backend, form):
    model = model_of(FORMS[form])
    assert_close(one_round(fed_avg(model, SGD)), one_round(fed_avg(MODEL, SGD)))
    assert_close(evaluation(model)(PARAMS, COHORT), evaluation(MODEL)(PARAMS, COHORT))
    assert "one compiled loop" in fw.explain(fed_avg(model, SGD)).phases[0].strategy


def over_some(params, batch):
    """Only rows of class 0 count, as only some tokens do. Some batches have none."""
    return Total(jnp.where(batch["y"] == 0, loss(params, batch), 0).sum(), (batch["y"] == 0).sum())


@pytest.mark.parametrize("aggregator", [None, fw.aggregators.secure(8.0)], ids=["plain", "secure"])
def test_a_total_is_a_mean_over_its_own_terms(aggregator):
    expected = np.mean(loss(PARAMS, POOLED)[POOLED["y"] == 0])
    found = evaluation(model_of(over_some), aggregator)(PARAMS, DATA.batches(2))
    assert_close([found["loss"], found["num_examples"]], [expected, len(POOLED["y"])])


def test_a_clients_mean_gradient_is_over_its_terms_and_a_batch_may_have_none():
    own = {name: DATA["3"][name] for name in "xy"}
    assert not all((batch["y"] == 0).any() for batch in DATA["3"].batches(2))
    gradient = jax.grad(lambda p: loss(p, own)[own["y"] == 0].mean())(PARAMS)
    params, _ = one_round(fed_sgd(model_of(over_some)), DATA.select(["3"]).batches(2))
    assert_close(params, optax.tree.sub(PARAMS, gradient))


def test_a_loss_may_report_more_in_training_than_in_evaluation():
    def chatty(params, batch, *, train):
        return {"loss": loss(params, batch)} | (
            {"size": jnp.abs(params["b"]).sum()} if train else {}
        )

    model = model_of(chatty)
    assert "size" in one_round(fed_avg(model, SGD))[1]
    assert "size" not in evaluation(model)(PARAMS, COHORT)


def test_a_loss_with_state_may_take_any_form():
    def counting(params, batch, *, state):
        return FORMS["total"](params, batch), state + 1

    weights, metrics = one_round(fed_avg(model_of(counting, state=0), SGD))
    assert_close((weights.trainable, metrics), one_round(fed_avg(MODEL, SGD)))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda p, b: {"cost": loss(p, b)}, {}, "one of them 'loss'"),
        (lambda p, b: {"loss": loss(p, b), "logits": b["x"]}, {}, r"logits must.*\[\?, 4\]"),
        (lambda p, b: Total(b["x"], 1), {}, "loss must give"),
        (lambda p, b: 1.0, {}, "got float 1.0"),
        (FORMS["mean"], {"metrics": {"accuracy": correct}}, "reported already"),
        (lambda p, b, state: over_some(p, b), {"state": 0}, r"return \(losses, state\)"),
    ],
)
def test_another_form_is_refused(function, options, message):
    with pytest.raises(fw.FedweaveError, match=message):
        fed_avg(model_of(function, **options), SGD)
