"""One way to change the local objective or step, and what a client's optimizer may do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave.learning import Adjustment, Model, Server, fed_avg
from tests.learning.problem import DATA, MODEL, PARAMS, assert_close, loss

COHORT, SGD = DATA.batches(4), optax.sgd(0.1)


def algorithm(options, model=MODEL, optimizer=SGD):
    """FedAvg, with what `options(start)` gives for `train`."""
    server = Server(model)

    def next_round(state, cohort):
        start = server.broadcast(state)
        pooled = server.aggregate(state, model.train(start, cohort, optimizer, **options(start)))
        return server.update(state, pooled), pooled.metrics

    return server.process(next_round)


def reached(process):
    state, store = process.initialize(), None
    if process.initialize_client:
        store = fw.learning.ClientStates(process).get(DATA.client_ids)
    for _ in range(2):
        state, _, *kept = process.next(state, COHORT, *([] if store is None else [store]))
        store = next(iter(kept), None)
    return process.get_params(state)


def test_penalties_add_up_and_optimizers_wrap(backend):
    decay = Adjustment(penalty=lambda params, _: 0.25 * optax.tree.norm(params, squared=True))

    def scaled(start):
        def scale(optimizer, number):
            return optax.chain(optimizer, optax.scale(1 / (1 + number)))

        return {"adjust": [decay, Adjustment(start.round, optimizer=scale), decay]}

    decayed = optax.chain(optax.add_decayed_weights(1.0), SGD)
    expected = fed_avg(MODEL, decayed, client_schedule=lambda number: 1 / (1 + number))
    assert_close(reached(algorithm(scaled)), reached(expected))


def test_the_keyword_for_each_algorithm_still_works():
    proximal = algorithm(lambda start: {"proximal_strength": 0.5})
    assert_close(
        reached(proximal), reached(fw.learning.fed_prox(MODEL, SGD, proximal_strength=0.5))
    )

    def shifted(params, batch):
        return loss(params, batch) + optax.tree.vdot(params, PARAMS)

    expected = reached(fed_avg(Model(PARAMS, shifted, DATA.batch_type), SGD))
    constant = algorithm(lambda _: {"correction": fw.federated_value(PARAMS, fw.CLIENTS)})
    assert_close(reached(constant), expected)

    # A momentum that is held at PARAMS adds that to every gradient too.
    heavy = optax.sgd(0.1, momentum=1.0)
    held = heavy.update(PARAMS, heavy.init(PARAMS))[1]
    fixed = algorithm(
        lambda _: {"optimizer_state": fw.federated_value(held, fw.CLIENTS)}, optimizer=heavy
    )
    assert_close(reached(fixed), expected)


class Overriding(Model):
    def train(self, start, cohort, optimizer, **options):
        self.given = {*options}
        return super().train(start, cohort, optimizer, **options)


@pytest.mark.parametrize(
    ("name", "options", "keyword"),
    [
        ("fed_prox", {"proximal_strength": 0.5}, "proximal_strength"),
        ("scaffold", {"num_clients": 7}, "correction"),
        ("mime_lite", {}, "optimizer_state"),
    ],
)
def test_a_subclass_that_knows_only_those_keywords_gets_them(name, options, keyword):
    model, make = Overriding(PARAMS, loss, DATA.batch_type), getattr(fw.learning, name)
    assert_close(*(reached(make(m, optax.sgd(0.1, 0.5), **options)) for m in (model, MODEL)))
    assert model.given == {"schedule", keyword}


def test_an_adjustment_is_never_dropped():
    with pytest.raises(fw.FedweaveError, match=r"Overriding\.train must declare adjust="):
        algorithm(lambda _: {"adjust": Adjustment()}, Overriding(PARAMS, loss, DATA.batch_type))
    with pytest.raises(fw.FedweaveError, match="adjust must be"):
        algorithm(lambda _: {"adjust": loss})


def drawing(key_of, init):
    def update(grads, state, params=None):
        return jax.tree.map(lambda g: jax.random.normal(key_of(state), g.shape), grads), state

    return optax.GradientTransformation(lambda params: init, update)


NOISE = optax.chain(optax.scale(0.0), optax.add_noise(1.0, 0.0, key=0))


@pytest.mark.parametrize("optimizer", [NOISE, drawing(lambda key: key, jax.random.PRNGKey(0))])
def test_an_optimizers_noise_is_fresh_for_each_client_and_round(backend, optimizer):
    @fw.federated_computation(fw.at_clients(fw.SequenceType(DATA.batch_type)))
    def deltas(cohort):
        start = fw.learning.Start(*fw.federated_value((PARAMS, ()), fw.CLIENTS))
        return MODEL.train(start, cohort, optimizer).delta["b"]

    def two_rounds():
        with fw.using(seed=0):
            return np.concatenate([[*deltas(DATA.batches(2, steps=1))] for _ in range(2)])

    drawn = two_rounds()
    assert len(np.unique(drawn)) == drawn.size
    assert_close(two_rounds(), drawn, atol=0)


def test_noise_that_cannot_be_made_fresh_is_refused():
    with pytest.raises(fw.FedweaveError, match="a key that is not in its state"):
        fed_avg(MODEL, drawing(jax.random.key, jnp.int32(0)))
    with pytest.raises(fw.FedweaveError, match="would all draw the same"):
        fw.learning.mime_lite(MODEL, NOISE)


@pytest.mark.parametrize("side", ["client_schedule", "server_schedule"])
@pytest.mark.parametrize(
    "schedule", [lambda r: 1.0 if r < 10 else 0.1, lambda r: [1.0, 0.5][r], lambda r: np.exp(-r)]
)
def test_a_schedule_that_needs_a_python_number_is_refused_with_the_fix(side, schedule):
    with pytest.raises(fw.FedweaveError, match=rf"{side} is compiled.*jnp\.where") as caught:
        fed_avg(MODEL, SGD, **{side: schedule})
    assert caught.value.location.file == __file__
