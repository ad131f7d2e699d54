"""What NNX, Linen and Keras share, since JAX traces all three, and what is particular to each."""

import functools
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from flax import nnx
from keras import layers

import fedweave as fw
from fedweave.learning import Model, fed_avg
from tests.learning.frameworks.kinds import EYE, ON_JAX, logits, loss
from tests.learning.problem import DATA, assert_close

NNX, LINEN, KERAS = ON_JAX.values()
ROWS = {name: DATA.column(name)[:6] for name in "xy"}
BATCH, KEY = jax.device_put(ROWS), jax.random.key(0)
every_kind = pytest.mark.parametrize("kind", ON_JAX.values(), ids=ON_JAX)


def first(model):
    return model.join(model.params, model.state)


def step(model, key=KEY):
    return jax.jit(model.gradient)(first(model), BATCH, key)


@functools.cache
def tallying(model, train):
    return jax.jit(lambda weights, batch, key: model.tally(weights, batch, key, train)["loss"])


def loss_of(model, key=KEY, train=True):
    return float(tallying(model, train)(first(model), BATCH, key))


def pooled(x):
    x = nn.max_pool(x, (2, 2), (2, 2)) + nn.avg_pool(x, (2, 2), (2, 2))
    return x.reshape(x.shape[0], -1)


class NnxLayers(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(1, 2, (2, 2), rngs=rngs), nnx.BatchNorm(2, rngs=rngs)
        self.dropout, self.embed = nnx.Dropout(0.5, rngs=rngs), nnx.Embed(3, 2, rngs=rngs)
        self.lstm = nnx.RNN(nnx.OptimizedLSTMCell(2, 2, rngs=rngs))
        self.head = nnx.Linear(2, 3, rngs=rngs)

    def __call__(self, inputs):
        x = self.dropout(pooled(self.norm(self.conv(inputs[0]))))
        return self.head(x + self.lstm(self.embed(inputs[1]))[:, -1])


class LinenLayers(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        x = nn.Dropout(0.5)(pooled(nn.BatchNorm()(nn.Conv(2, (2, 2))(inputs[0]))))
        cell = nn.OptimizedLSTMCell(2, recurrent_kernel_init=nn.initializers.ones)
        return nn.Dense(3)(x + nn.RNN(cell)(nn.Embed(3, 2)(inputs[1]))[:, -1])


def keras_layers():
    ones = {"kernel_initializer": "ones"}  # A random one is compiled for each shape.
    lstm = layers.LSTM(2, dropout=0.1, recurrent_initializer="ones", **ones)
    images, tokens = keras.Input((2, 2, 1)), keras.Input((4,), dtype="int32")
    x = layers.BatchNormalization()(layers.Conv2D(2, 2, padding="same", **ones)(images))
    x = layers.Flatten()(layers.MaxPool2D(2)(x) + layers.AveragePooling2D(2)(x))
    x = layers.Dropout(0.5)(x) + lstm(layers.Embedding(3, 2, "ones")(tokens))
    return keras.Model([images, tokens], layers.Dense(3, **ones)(x))


@pytest.mark.parametrize(
    ("kind", "make"),
    [(NNX, lambda: NnxLayers(nnx.Rngs(0))), (LINEN, LinenLayers), (KERAS, keras_layers)],
    ids=ON_JAX,
)
def test_the_usual_layers_stay_in_the_compiled_loop(kind, make):
    def both(module, batch):
        inputs = [batch["x"].reshape(-1, 2, 2, 1), (batch["x"] > 0).astype(jnp.int32)]
        return loss(module, batch | {"x": inputs})

    [phase] = fw.explain(fed_avg(kind.model(make(), both), optax.sgd(0.1))).phases
    assert phase.strategy == "one compiled loop, with short batches masked"


@functools.cache
def dropping(kind):
    module = kind.normed(0.5)
    return module, kind.model(module)


@every_kind
def test_dropout_draws_in_training_only_and_the_module_is_left_alone(kind):
    module, model = dropping(kind)
    other = jax.random.key(1)
    assert model.wants_key
    assert loss_of(model) == loss_of(model) != loss_of(model, other)
    assert loss_of(model, train=False) == loss_of(model, other, train=False)
    if kind is not LINEN:
        assert_close(kind.mean(module), 0, atol=0)


def test_each_client_and_step_has_a_random_stream():
    _, model = dropping(KERAS)
    same = {name: np.concatenate([column] * 2) for name, column in ROWS.items()}
    twins = fw.data.ClientData.from_arrays(same, [*"aaaaaabbbbbb"])

    @fw.federated_computation(
        fw.at_server(model.params_type), fw.at_clients(fw.SequenceType(DATA.batch_type))
    )
    def tallies(weights, cohort):
        start = fw.learning.Start(*fw.federated_map(model.split, fw.federated_broadcast(weights)))
        return model.train(start, cohort, optax.sgd(0.0)).tally

    def after(steps):
        with fw.using(fw.backends.Compiled(1), seed=0):
            return tallies(first(model), twins.batches(6, steps=steps))

    one, two = after(1), after(2)
    assert abs(one[0]["loss"] - one[1]["loss"]) > 1e-3
    assert abs(two[0]["loss"] - 2 * one[0]["loss"]) > 1e-3


@every_kind
def test_threads_trace_at_once_in_different_modes(kind):
    _, model = dropping(kind)

    def traced(train):
        program = jax.make_jaxpr(lambda w: model.tally(w, BATCH, KEY, train))(first(model))
        return [step.primitive.name for step in program.eqns]

    alone = [traced(False), traced(True)]
    assert alone[0] != alone[1]
    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(traced, [False, True] * 6)] == alone * 6


@every_kind
def test_a_frozen_batch_norm_uses_its_statistics_and_keeps_them(kind):
    module = kind.normed()
    model = kind.model(module, frozen=kind.norm)
    assert not model.has_state
    assert not any(kind.norm in name for name in model.to_arrays(model.params))
    assert_close(loss_of(model), loss_of(model, train=False))
    assert_close(kind.mean(model.export(model.params)), 0, atol=0)
    whole = kind.model(module)
    assert_close(model.from_arrays(whole.to_arrays(first(whole))), model.params, atol=0)
    assert abs(loss_of(whole) - loss_of(model)) > 0.01


def test_functions_get_the_keywords_that_they_declare():
    def noisy(module, batch, *, key, train):
        return loss(module, batch) + train * 100 + jax.random.uniform(key)

    def classes(module, batch):
        return logits(module, batch).argmax(1), batch["y"]

    metrics = {"confusion": fw.learning.confusion_matrix(classes, 3)}
    model = LINEN.model(LINEN.linear(), noisy, metrics=metrics)
    assert_close(loss_of(model) - loss_of(model, train=False), 600, atol=1e-3)
    assert loss_of(model) != loss_of(model, jax.random.key(1))
    assert jax.jit(model.tally)(model.params, BATCH, KEY)["confusion"].sum() == 6


class Tied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.one, self.two = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
        self.two.kernel = self.one.kernel
        self.scale, self.seen = jnp.ones(4), nnx.Variable(jnp.int32(0))

    def __call__(self, x):
        self.seen[...] += 1
        return self.two(self.one(x * self.scale))


def test_nnx_ties_constants_and_counters():
    module = Tied()
    model = NNX.model(module)
    expected = nnx.jit(nnx.grad(lambda copy: loss(copy, BATCH).mean()))(nnx.clone(module))
    grads, state, _ = step(model)
    assert_close(grads["one.kernel"], expected["one"]["kernel"][...])
    weights = model.join(grads, state)
    assert [*model.to_arrays(weights)] == ["one.bias", "one.kernel", "two.bias", "seen"]
    assert module.seen[...] == 0
    assert model.export(weights) is module
    assert module.two.kernel is module.one.kernel
    assert_close(module.two.kernel[...], weights.trainable["one.kernel"], atol=0)
    assert (module.seen[...], module.seen.dtype) == (1, np.int32)


class Inner(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5)(x)


class ByField(nn.Module):
    training: bool = False

    @nn.compact
    def __call__(self, x):
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        self.sow("losses", "size", x.sum())
        return nn.Dense(3, kernel_init=boxed)(nn.Dropout(0.5, deterministic=not self.training)(x))


@pytest.mark.parametrize("module", [ByField(), nn.Sequential([nn.jit(Inner)(), nn.Dense(3)])])
def test_linen_modes_reach_fields_and_jitted_modules(module):
    model, other = LINEN.model(module), jax.random.key(1)
    assert not model.has_state
    assert loss_of(model) != loss_of(model, other)
    assert loss_of(model, train=False) == loss_of(model, other, train=False)


def test_linen_takes_variables_or_a_bound_module():
    variables = {"params": {"kernel": EYE[:, :3], "bias": np.ones(3, np.float32)}}
    given = LINEN.model(nn.Dense(3), variables=variables)
    for model in given, LINEN.model(nn.Dense(3).bind(variables)):
        assert_close(model.export(model.params), variables, atol=0)
        assert_close(model.predict(model.params, BATCH), BATCH["x"][:, :3] + 1)


def test_what_keras_does_not_train_is_constant():
    module = KERAS.normed()
    module.layers[1].trainable = module.layers[0].kernel.trainable = False
    model = KERAS.model(module)
    stored = ["sequential/dense/bias", "sequential/dense_1/bias", "sequential/dense_1/kernel"]
    assert [*model.to_arrays(model.params)] == stored
    assert_close(loss_of(model), loss_of(model, train=False))


def test_keras_names_that_the_user_chose_stay_and_repeats_are_told_apart():
    def block(name):
        inputs = keras.Input((4,))
        return keras.Model(inputs, layers.Dense(4, use_bias=False, name=name)(inputs))

    module = keras.Sequential([keras.Input((4,)), *map(block, ["part_2", "part_2", "part_5"])])
    assert [*KERAS.model(module).params] == ["part_2.kernel", "part_2.kernel_1", "part_5.kernel"]


def test_a_keras_loss_reaches_inner_layers_and_regularizers():
    dense = layers.Dense(3, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(1))
    module = keras.Sequential([keras.Input((4,)), layers.Dropout(0.5), dense])
    model = KERAS.model(module, lambda m, batch: 0 * loss(m, batch) + sum(m.losses))
    assert_close(step(model)[0]["sequential.dense.kernel"], 2)
    inner = KERAS.model(module, lambda m, batch: m.layers[0](batch["x"]).sum(1))
    assert loss_of(inner) != loss_of(inner, train=False) == pytest.approx(np.sum(ROWS["x"]), 1e-4)


def test_keras_may_go_on_to_fit_what_was_exported():
    module = KERAS.linear()
    model = KERAS.model(module, frozen="bias")
    before = model.predict(model.params, BATCH)
    model.export(model.params).compile("sgd", "sparse_categorical_crossentropy")
    module.train_on_batch(BATCH["x"], BATCH["y"])
    assert_close(model.predict(model.params, BATCH), before, atol=0)


def test_keras_on_another_backend_is_refused(monkeypatch):
    module = KERAS.linear()
    monkeypatch.setattr(keras.backend, "backend", lambda: "tensorflow")
    with pytest.raises(fw.FedweaveError, match=r"on tensorflow\. Set KERAS_BACKEND=jax"):
        KERAS.model(module)


def built(kind, function):
    return fed_avg(kind.model(kind.normed(), function), optax.sgd(0.1))


@every_kind
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (None, r"function of \(module, batch\)"),
        (lambda module, batch, state: 0, "holds its own"),
        (lambda module, batch: module(batch["x"]), "one number for each example"),
        (lambda module, batch: module(batch["z"]), r"(?s)'z'.*test_traced.py"),
    ],
)
def test_a_wrong_loss(kind, function, message):
    with pytest.raises(fw.FedweaveError, match=message):
        built(kind, function)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: NNX.model(nnx.Linear), "Expected an nnx.Module or a linen.Module"),
        (lambda: NNX.model(NNX.linear(), variables={}), "is for Linen"),
        (lambda: NNX.model(NNX.linear(), frozen="head"), "matches no array"),
        (lambda: NNX.model(NNX.linear(), frozen="params"), "nothing to train"),
        (lambda: LINEN.model(nn.Dense(3), variables={"kernel": EYE}), "'params' collection"),
        (lambda: KERAS.model(NNX.linear()), "Expected a keras.Model"),
        (lambda: KERAS.model(keras.Sequential([layers.Dense(3)])), "not built"),
        (lambda: Model.from_keras(KERAS.linear(), loss, "float32"), "batch_type must"),
    ],
)
def test_other_mistakes(mistake, message):
    with pytest.raises(fw.FedweaveError, match=message):
        mistake()
