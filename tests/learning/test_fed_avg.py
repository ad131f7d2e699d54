import collections
import dataclasses

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave.learning import Model, evaluation, fed_avg
from tests.learning.problem import (
    BATCH_SIZE,
    DATA,
    MODEL,
    PARAMS,
    VECTORS,
    assert_close,
    loss,
    params_of,
)

FIRST_ROUND = params_of(VECTORS["cases"][0]["rounds"][0])


def by_hand(optimizer, server_optimizer, cohort, rounds):
    """FedAvg as plain loops over optax."""

    @jax.jit
    def step(params, state, batch):
        def value_fn(params):
            return loss(params, batch).mean()

        value, grad = jax.value_and_grad(value_fn)(params)
        updates, state = optax.with_extra_args_support(optimizer).update(
            grad, state, params, value=value, grad=grad, value_fn=value_fn
        )
        return optax.apply_updates(params, updates), state

    params, server = PARAMS, server_optimizer.init(PARAMS)
    for _ in range(rounds):
        ends, sizes = [], [sum(len(batch["y"]) for batch in batches) for batches in cohort]
        for batches in cohort:
            carry = params, optimizer.init(params)
            for batch in batches:
                carry = step(*carry, batch)
            ends.append(carry[0])
        delta = {k: params[k] - np.average([q[k] for q in ends], 0, sizes) for k in params}
        updates, server = jax.jit(server_optimizer.update)(delta, server, params)
        params = optax.apply_updates(params, updates)
    return params


OPTIMIZERS = {
    "chain": optax.chain(
        optax.clip_by_global_norm(0.5), optax.adamw(optax.cosine_decay_schedule(0.1, 5), eps=1e-3)
    ),
    "partition": optax.multi_transform(
        {"w": optax.sgd(0.1, momentum=0.9), "b": optax.set_to_zero()}, {"w": "w", "b": "b"}
    ),
    "injected": optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.5, 0.1, 3)),
    "accumulated": optax.MultiSteps(optax.sgd(0.3), 2),
}


@pytest.mark.parametrize(
    ("client", "server"),
    [
        *(pytest.param(both, both, id=name) for name, both in OPTIMIZERS.items()),
        pytest.param(optax.sgd(0.1), optax.noisy_sgd(0.1, key=0), id="noisy at the server"),
        pytest.param(optax.polyak_sgd(0.5), optax.sgd(1.0), id="given the loss"),
        pytest.param(
            optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)),
            optax.sgd(1.0),
            id="line search",
        ),
    ],
)
def test_any_optax_optimizer(client, server):
    process, cohort = fed_avg(MODEL, client, server), DATA.select([2, 3]).batches(6, epochs=2)
    state = process.initialize()
    for _ in range(3):
        state, _ = process.next(state, cohort)
    assert_close(process.get_params(state), by_hand(client, server, cohort, 3))


Named = collections.namedtuple("Named", "w b")
Plain = dataclasses.make_dataclass("Plain", ["w", "b"])
Registered = jax.tree_util.register_dataclass(dataclasses.make_dataclass("Registered", ["w", "b"]))
Attrs = attrs.make_class("Attrs", ["w", "b"])
CONTAINERS = {
    "array": (lambda w, b: np.vstack([w, b]), lambda p: (p[:-1], p[-1])),
    "nested": (lambda w, b: [(w, None), {"b": b}], lambda p: (p[0][0], p[1]["b"])),
    "ordered": (lambda w, b: collections.OrderedDict(w=w, b=b), lambda p: tuple(p.values())),
    "named": (lambda w, b: {1: Named(w, b)}, lambda p: (p[1].w, p[1].b)),
    "registered": (Registered, lambda p: (p.w, p.b)),
    "dataclass": (Plain, dataclasses.astuple),
    "attrs": (lambda w, b: {"layer": Attrs(w, b)}, lambda p: attrs.astuple(p["layer"])),
}


@pytest.mark.parametrize(("pack", "unpack"), CONTAINERS.values(), ids=CONTAINERS)
def test_parameters_in_any_container(pack, unpack):
    def packed_loss(params, batch):
        return loss(dict(zip("wb", unpack(params), strict=True)), batch)

    first = pack(PARAMS["w"], PARAMS["b"])
    model = Model(first, packed_loss, DATA.batch_type)
    process = fed_avg(model, optax.sgd(0.1), optax.sgd(1.0, momentum=0.9))
    state, _ = process.next(process.initialize(), DATA.batches(BATCH_SIZE))
    params, expected = process.get_params(state), FIRST_ROUND
    assert type(first) is np.ndarray or type(params) is type(first)
    assert_close(unpack(params), (expected["w"], expected["b"]))
    restored = process.get_params(process.set_params(state, first))
    metrics = evaluation(model)(restored, DATA.batches(BATCH_SIZE))
    assert_close(metrics["loss"], VECTORS["evaluations"][0]["loss"])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_parameters_keep_their_dtype(dtype):
    model = Model({k: v.astype(dtype) for k, v in PARAMS.items()}, loss, DATA.batch_type)
    process = fed_avg(model, optax.sgd(0.1), optax.sgd(1.0, momentum=0.9))
    state, _ = process.next(process.initialize(), DATA.batches(BATCH_SIZE))
    w = process.get_params(state)["w"]
    assert w.dtype == dtype
    assert_close(w.astype(np.float32), FIRST_ROUND["w"], atol=0.01)


@pytest.mark.parametrize("weighting", ["examples", "uniform"])
def test_clients_with_no_examples_change_nothing(backend, weighting):
    process = fed_avg(MODEL, optax.sgd(0.1), optax.adamw(0.1, weight_decay=0.1), weighting)
    batches = list(DATA["2"].batches(4))
    state, _ = process.next(process.initialize(), [batches])
    beside_idle, _ = process.next(process.initialize(), [[], batches, []])
    assert_close(beside_idle, state)
    for cohort in [], [[], []], DATA.select([]).batches(4), DATA.batches(99, drop_last=True):
        after, metrics = process.next(state, cohort)
        assert_close(after, state, atol=0)
        assert metrics["num_examples"] == 0


def test_setting_parameters_keeps_the_optimizers_state(backend):
    process = fed_avg(MODEL, optax.sgd(0.1), optax.adam(0.1))
    state, _ = process.next(process.initialize(), DATA.select([2]).batches(4))
    changed = process.set_params(state, PARAMS)
    assert_close((changed.params, changed.optimizer), (PARAMS, state.optimizer), atol=0)


class Counting:
    """A user's aggregator: the largest update, and a count of the rounds."""

    def __init__(self, name):
        self.name = name

    def initialize(self, value_type):
        return fw.federated_value(0, fw.SERVER)

    def aggregate(self, state, value, weight):
        state = fw.federated_map(lambda count: count + 1, state)
        return state, fw.federated_max(value), {self.name: state}


def test_a_users_aggregator_keeps_state_and_adds_metrics(backend):
    model = Model(0.0, lambda w, x: w * x, "float32[?]", metrics={"top-1": lambda w, x: x})
    process = fed_avg(model, optax.sgd(1.0), aggregator=Counting("rounds"))
    state = process.initialize()
    for _ in range(2):
        state, metrics = process.next(state, [[[1.0]], [[5.0]]])
    assert process.get_params(state) == -10
    assert metrics == {"loss": -15, "top-1": 3, "num_examples": 2, "num_non_finite": 0, "rounds": 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": loss}, "model must be a fw.learning.Model"),
        ({"client_optimizer": optax.sgd}, "client_optimizer must be an optax optimizer"),
        ({"server_optimizer": 0.0}, "server_optimizer must be an optax optimizer"),
        ({"server_optimizer": optax.polyak_sgd()}, "value"),
        ({"weighting": "rows"}, "must be 'examples' or 'uniform', got 'rows'"),
        ({"aggregator": fw.aggregators.mean}, "aggregator must have initialize and aggregate"),
        ({"aggregator": Counting("accuracy")}, r"both report \['accuracy'\]"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(fw.FedweaveError, match=message) as caught:
        fed_avg(**{"model": MODEL, "client_optimizer": optax.sgd(0.1)} | arguments)
    assert caught.value.location.file == __file__
