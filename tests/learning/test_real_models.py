"""State, randomness and frozen parameters."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave.aggregators import clipped, dp
from fedweave.learning import ClientStates, Model, ModelWeights, evaluation, fed_avg, fed_per
from tests.learning import regression
from tests.learning.problem import assert_close

SGD, COLUMN = optax.sgd(0.1), "float32[?]"
Norm = dataclasses.make_dataclass("Norm", ["mean", "batches"])


def normalised(w, x, *, state, train):
    if train:
        state = Norm(x.mean(), state.batches + 1)
    return (w * (x - state.mean)) ** 2, state


BATCH_NORM = Model(
    1.0, normalised, COLUMN, predict=lambda w, x, state: x - state.mean, state=Norm(0.0, 2**24 + 1)
)
ZERO_AND_TEN = [[[0.0, 0.0]], [[10.0], [10.0]]]


def test_state_is_averaged_and_counters_stay_integers(backend):
    process = fed_avg(BATCH_NORM, SGD, optax.adam(1.0))
    state, _ = process.next(process.initialize(), ZERO_AND_TEN)
    weights = process.get_params(state)
    assert weights == ModelWeights(1.0, Norm(5.0, 2**24 + 3))
    assert weights.non_trainable.batches.dtype == np.int32
    assert evaluation(BATCH_NORM)(weights, [[[7.0]]])["loss"] == 4
    assert BATCH_NORM.predict(weights, np.float32([7.0])) == 2
    other = ModelWeights(2.0, Norm(3.0, 4))
    assert process.get_params(process.set_params(state, other)) == other


def test_statistics_are_clipped_with_the_update_and_counters_are_not():
    process = fed_avg(BATCH_NORM, SGD, aggregator=clipped(2.0))
    state, _ = process.next(process.initialize(), ZERO_AND_TEN)
    assert_close(state.model_state.mean, 1.0)
    assert state.model_state.batches == 2**24 + 3


def test_state_may_stay_at_the_clients_even_under_dp():
    with pytest.raises(fw.FedweaveError, match=r"state\.mean.*fed_per"):
        fed_avg(BATCH_NORM, SGD, aggregator=dp(1.0, 0.0, 2))
    process = fed_per(BATCH_NORM, SGD, aggregator=dp(1.0, 0.0, 2), personal="state")
    state, _, own = process.next(
        process.initialize(), ZERO_AND_TEN, ClientStates(process).get([0, 1])
    )
    assert [each.arrays["state.mean"] for each in own] == [0, 10]
    assert [each.arrays["state.batches"] - 2**24 for each in own] == [2, 3]
    assert state.model_state.mean == 0


def test_a_client_whose_personal_arrays_are_not_finite_is_left_out():
    def loss(w, x, state):
        return w * x, jnp.log(x).sum()

    process = fed_per(Model(0.0, loss, COLUMN, state=0.0), SGD, personal="state")
    fresh = [process.initialize_client()] * 2
    state, metrics, own = process.next(process.initialize(), [[[1.0]], [[-5.0]]], fresh)
    assert_close(state.params, -0.1)
    assert (metrics["num_non_finite"], own[1]) == (1, fresh[1])


def test_each_client_round_and_step_has_its_own_key():
    def loss(w, x, *, key, state):
        return w * x, jnp.roll(state, 1).at[0].set(jax.random.uniform(key))

    process = fed_per(Model(0.0, loss, COLUMN, state=np.zeros(4)), SGD, personal="state")

    def draws(workers):
        state, own = process.initialize(), [process.initialize_client()] * 3
        with fw.using(fw.backends.Compiled(workers), seed=0):
            for _ in range(2):
                state, _, own = process.next(state, [[[1.0], [1.0]]] * 3, own)
        return [draw for each in own for draw in each.arrays["state"]]

    assert len(set(draws(1))) == 12
    assert draws(1) == draws(3)


def test_dropout_is_on_in_training_alone_and_stays_in_the_compiled_loop():
    def kept(w, x, *, key, train):
        return w * x * (jax.random.bernoulli(key, 0.5, x.shape) if train else 1)

    model, cohort = Model(1.0, kept, COLUMN, {"again": kept}), [[np.ones(400), np.ones(300)]]
    process = fed_avg(model, optax.sgd(0.0))
    with fw.using(seed=0):
        _, metrics = process.next(process.initialize(), cohort)
    assert 0.4 < metrics["loss"] == metrics["again"] < 0.6
    assert evaluation(model)(1.0, cohort)["loss"] == 1
    assert fw.explain(process).phases[0].strategy == "one compiled loop, with short batches masked"


def test_a_model_that_wants_no_key_draws_no_entropy():
    def loss(w, x, key):
        return w * x * key

    process = fed_avg(Model(1.0, functools.partial(loss, key=2.0), COLUMN), SGD)
    assert "federated_entropy" not in fw.compiler.called_intrinsics(process.next)
    assert len(fw.compiler.to_map_reduce_form(process).work.type_signature.parameter) == 2


def test_frozen_parameters_do_not_travel_or_decay():
    def loss(params, batch):
        return regression.loss(params["layer"], batch) * params["scale"]

    first = {"layer": regression.PARAMS, "scale": 1}
    model = Model(first, loss, regression.DATA.batch_type, frozen=["layer.w", "sc*"])
    decaying = optax.chain(optax.add_decayed_weights(0.5), SGD)
    process, batches = fed_avg(model, decaying, decaying), list(regression.COHORT[0])
    state, _ = process.next(process.initialize(), [batches])
    step = 0.1 * (regression.gradient(regression.FIRST, batches[0])[0] + 0.5 * 0.5)
    b = 0.5 - 0.1 * (step + 0.5 * 0.5)
    params = process.get_params(state)
    assert_close(params, {"layer": {"b": b, "w": None}, "scale": None})
    assert_close(model.export(params), first | {"layer": first["layer"] | {"b": b}})
    assert evaluation(model)(params, [batches])["num_examples"] == 2
    [phase] = fw.explain(process).phases
    assert [item.path for item in phase.broadcast] == ["argument.state.params.layer.b"]
    assert {item.bytes for upload in phase.uploads for item in upload.items} == {4}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"state": None}, "loss takes state. Give its initial value"),
        ({"loss": lambda w, x: x}, "its loss does not take it"),
        ({"loss": lambda w, x, state: x}, r"return \(losses, state\)"),
        ({"loss": lambda w, x, state: (x, state / 2)}, "expected int32, found float32"),
        ({"loss": lambda w, x, state: (x, x)}, "State must keep its shapes"),
        ({"state": "text"}, "state: expected floats or integers"),
        ({"predict": 3}, "predict must be a function"),
        ({"frozen": lambda name: True}, "nothing to train"),
    ],
)
def test_a_bad_model_is_refused(arguments, message):
    usual = {"params": 1.0, "loss": lambda w, x, state: (x, state), "state": 0}
    with pytest.raises(fw.FedweaveError, match=message) as caught:
        fed_avg(Model(batch_type=COLUMN, **usual | arguments), SGD)
    assert caught.value.location.file == __file__
