"""Each algorithm against its paper's equations, in NumPy."""

import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave.aggregators import dp, dp_ftrl, secure
from fedweave.learning import (
    ClientStates,
    Model,
    Server,
    fed_avg,
    fed_nova,
    fed_per,
    fed_prox,
    fed_sgd,
    k_means,
    personal_evaluation,
    scaffold,
)
from tests.learning.problem import assert_close
from tests.learning.regression import (
    COHORT,
    DATA,
    FIRST,
    MODEL,
    SIZES,
    errors,
    gradient,
    poisoned,
    sgd,
    trained,
    vector,
)

SGD = optax.sgd(0.1)


@pytest.mark.parametrize(("strength", "expected"), [(1, 0.18), (0, 0.19)])
def test_fed_prox_pulls_towards_the_server(strength, expected):
    model = Model(0.0, lambda w, x: (w - x) ** 2 / 2, "float32[?]")
    process = fed_prox(model, SGD, proximal_strength=strength)
    state, metrics = process.next(process.initialize(), [[[1.0], [1.0]]])
    assert_close((process.get_params(state), metrics["loss"]), (expected, (1 + 0.81) / 4))


def test_server_adam_by_hand():
    process = fed_sgd(Model(0.0, lambda w, x: w * x, "float32[?]"), optax.adam(0.1))
    state, w, m, v = process.initialize(), 0, 0, 0
    for t, g in enumerate([1.0, -1.0, 1.0], 1):
        state, _ = process.next(state, [[[g]]])
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w -= 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        assert_close(process.get_params(state), w)


def test_schedules_go_by_round():
    schedules = {"client_schedule": lambda r: 0.5**r, "server_schedule": lambda r: 1 / (1 + r)}
    p = FIRST
    for r in range(3):
        ends = [sgd(p, batches, 0.1 * 0.5**r) for batches in COHORT]
        p = p - (p - np.average(ends, 0, SIZES)) / (1 + r)
    assert_close(trained(fed_avg(MODEL, SGD, **schedules)), p)


@pytest.mark.parametrize(("m", "effective"), [(0.5, None), (0, 4)])
def test_fed_nova(m, effective):
    p, share = FIRST, SIZES / SIZES.sum()
    steps = np.array([len(batches) for batches in COHORT])
    a = (steps - m * (1 - m**steps) / (1 - m)) / (1 - m)
    for _ in range(3):
        ends = []
        for batches in COHORT:
            q, velocity = p, 0
            for batch in batches:
                velocity = m * velocity + gradient(q, batch)
                q = q - 0.1 * velocity
            ends.append(q)
        p = p - (effective or share @ a) * (share / a) @ (p - ends)
    assert_close(trained(fed_nova(MODEL, optax.sgd(0.1, m), effective_steps=effective)), p)


@pytest.mark.parametrize("aggregator", [None, secure(8.0)], ids=["plain", "secure"])
def test_scaffold_with_sampled_cohorts(aggregator):
    process = scaffold(MODEL, SGD, aggregator=aggregator, num_clients=3)
    state, store = process.initialize(), ClientStates(process)
    p, c, own = FIRST, np.zeros(3), np.zeros((3, 3))
    for ids in [0, 1], [2, 1], [0], [2, 0]:
        state, _, after = process.next(state, DATA.select(ids).batches(2), store.get(ids))
        store.put(ids, after)
        ends, before = [], own.copy()
        for i in ids:
            q = p
            for batch in COHORT[i]:
                q = q - 0.1 * (gradient(q, batch) - before[i] + c)
            own[i] += -c + (p - q) / (len(COHORT[i]) * 0.1)
            ends.append(q)
        p, c = np.mean(ends, 0), c + (own - before).sum(0) / 3
    assert_close((vector(process.get_params(state)), vector(state.memory)), (p, c))
    assert_close(np.array([*map(vector, store.get(range(3)))]), own)


def test_fed_per_keeps_a_layer_and_counts_its_rounds(tmp_path):
    decaying = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(1.0))
    process = fed_per(MODEL, SGD, decaying, personal="b")
    state = process.set_params(process.initialize(), {"b": -1.0, "w": FIRST[1:]})
    store, w, b = ClientStates(process), FIRST[1:], np.full(3, -1.0)
    log = [[0, 1], [1], [1, 0], [0], [1]]
    for ids in log:
        with fw.using(fw.backends.Compiled(2)):
            state, _, after = process.next(state, DATA.select(ids).batches(2), store.get(ids))
        store.put(ids, after)
        ends = np.array([sgd(np.hstack([b[i], w]), COHORT[i], 0.1) for i in ids])
        b[ids], w = ends[:, 0], np.average(ends[:, 1:], 0, SIZES[ids]) - 0.1 * w
    params = process.get_params(state)
    assert_close(params, {"b": -1, "w": w})
    assert [own.rounds for own in store.get(range(3))] == [3, 4, 0]
    [phase] = fw.explain(process).phases
    assert sorted(item.bytes for up in phase.uploads for item in up.items) == [4, 4, 4, 4, 8]

    evaluate = personal_evaluation(MODEL, process, per_client=True)
    losses = [each["loss"] for each in evaluate(params, COHORT, store.get(range(3)))]
    wanted = [np.mean(errors(np.hstack([b[i], w]), DATA[i]) ** 2) / 2 for i in range(3)]
    assert_close(losses, wanted)


def test_k_means_is_lloyds_algorithm_far_from_the_origin():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(60, 2)) + rng.integers(2, size=(60, 1)) * 3 + 5000).astype(np.float32)
    data = fw.data.ClientData.from_arrays({"x": x}, rng.choice(3, 60, p=[0.1, 0.2, 0.7]))
    centroids = np.vstack([x[:2], [0, 0]])
    process = k_means(centroids, data.batch_type)
    state = process.initialize()
    for _ in range(3):
        state, metrics = process.next(state, data.batches(8))
        distances = ((x[:, None] - centroids) ** 2).sum(-1)
        centroids[:2] = [x[distances.argmin(1) == k].mean(0, np.float64) for k in range(2)]
        assert_close(process.get_params(state), centroids, atol=2e-3)
        assert_close(metrics["loss"], distances.min(1).mean(), atol=2e-3)


def test_k_means_finds_clusters_under_dp():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 1)) * 0.1 + rng.choice([-1, 1], (600, 1))
    data = fw.data.ClientData.from_arrays(x, np.arange(600) // 3)
    process = k_means([[-0.3], [0.2], [9.0]], data.batch_type, aggregator=dp(3.0, 1.0, 200))
    state = process.initialize()
    with fw.using(seed=0):
        for _ in range(8):
            state, _ = process.next(state, data.batches(3))
    assert_close(process.get_params(state).ravel(), np.array([-1, 1, 9]), atol=0.15)


def test_under_dp_an_empty_round_gets_noise_and_nothing_is_reported():
    process = fed_avg(MODEL, SGD, aggregator=dp(1.0, 1.0, 3))
    ends = []
    for cohort in [], [[]], [poisoned(COHORT[0])]:
        with fw.using(seed=0):
            state, metrics = process.next(process.initialize(), cohort)
        assert (metrics, state.round) == ({}, 1)
        ends.append(vector(process.get_params(state)))
    assert (np.abs(ends[0] - FIRST) > 1e-4).all()
    assert_close(ends[1:], [ends[0]] * 2, atol=0)


@pytest.mark.parametrize(
    "leak",
    [
        lambda server, state, local: fw.federated_sum(local.steps),
        lambda server, state, local: server.aggregate(state, local).delta,
    ],
)
def test_under_dp_a_users_algorithm_gets_one_release(leak):
    server = Server(MODEL, aggregator=dp(1.0, 1.0, 3))

    def next_round(state, cohort):
        local = MODEL.mean_gradient(server.broadcast(state), cohort)
        return server.update(state, server.aggregate(state, local)), leak(server, state, local)

    with pytest.raises(fw.FedweaveError, match="no guarantee would hold"):
        server.process(next_round)


def test_a_round_of_dp_ftrl_gives_the_clients_only_the_parameters():
    process = fed_avg(MODEL, SGD, aggregator=dp_ftrl(1.0, 1.0, 3, secure(1.0)))
    prepared = fw.compiler.to_map_reduce_form(process).prepare.type_signature.result
    assert sum(np.prod(leaf.shape) for leaf in prepared.leaves) == len(FIRST)


def test_under_dp_metrics_come_with_a_budget():
    process = fed_avg(MODEL, SGD, aggregator=dp(1.0, 0.0, 3, metrics_clip=100.0))
    _, metrics = process.next(process.initialize(), COHORT)
    assert (sorted(metrics), metrics["num_examples"]) == (["loss", "num_examples"], SIZES.sum())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fed_avg(MODEL, SGD, None, "examples", dp(1, 1, 3)), "same weight"),
        (lambda: fed_avg(MODEL, SGD, client_schedule=0.5), "client_schedule must be a function"),
        (lambda: fed_sgd(MODEL, server_schedule=lambda r: np.ones(2)), "must give one number"),
        (lambda: fed_prox(MODEL, SGD, proximal_strength=np.nan), "proximal_strength"),
        (lambda: fed_nova(MODEL, SGD, effective_steps=0), "effective_steps must be at least 1"),
        (lambda: scaffold(MODEL, SGD, num_clients=0), "num_clients must be at least 1"),
        (lambda: scaffold(MODEL, SGD, weighting="examples", num_clients=3), "same weight"),
        (lambda: fed_per(MODEL, SGD, personal="head"), r"'head' matches no array.*params\.b"),
        (lambda: fed_per(MODEL, SGD, personal=[0]), "personal must be names"),
        (lambda: fed_per(MODEL, SGD, personal="params"), "nothing is left to share"),
        (lambda: Server(MODEL, personal="params.b"), "full names"),
        (lambda: Server(MODEL, personal=["b"]), "full names"),
        (lambda: personal_evaluation(MODEL, fed_sgd(MODEL)), "what fed_per gave"),
        (lambda: k_means([1.0, 2.0], "float32[?,1]"), r"centroids: expected float32\[\?,\?\]"),
        (lambda: k_means([[np.nan]], "float32[?,1]"), "centroids must be finite"),
        (lambda: k_means([[1.0, 2.0]], DATA.batch_type), "points="),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(fw.FedweaveError, match=message) as caught:
        build()
    assert caught.value.location.file == __file__
