"""The DP aggregators: their formulas, their noise, and all that they release."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave import aggregators as a
from fedweave.ir import operator
from fedweave.ir.private import gaussian
from fedweave.ir.private.mechanisms import OverClients
from fedweave.passes import flatten
from fedweave.privacy import composition
from tests.aggregators.catalogue import (
    PRIVATE,
    ROWS,
    WEIGHTS,
    clip,
    once,
    process_of,
    run,
    uploads,
    vector,
)

SIZE = 20_000
LONG = f"float32[{SIZE}]"
HOSTILE = [
    (np.full(7, 3e38), 1),
    (np.full(7, np.nan), 1),
    ([np.inf, 1, 1, 1, 1, 1, 1], 1),
    (np.full(7, 2 / np.sqrt(7)), 1e30),
    ([0, 2, -0.1, 0.3, 0.3, 0.3, 0.3], np.inf),
    (np.ones(7), -5),
    (np.ones(7), np.nan),
    *((row, 1) for row in ROWS * 1.3),
]


def assert_standard(noise):
    """Within four standard errors."""
    assert abs(noise.mean()) < 4 / np.sqrt(noise.size)
    assert abs(noise.std() - 1) < 4 / np.sqrt(2 * noise.size)


@pytest.mark.parametrize("build", [a.dp, a.dp_ftrl])
def test_weights_are_uniform_and_the_divisor_is_public(build):
    result, metrics = once(build(2.0, 0.0, 8), ROWS, [1, 7, 0, 1e9, 0.5])
    np.testing.assert_allclose(result, clip(ROWS, 2)[[0, 1, 3, 4]].sum(0) / 8, atol=1e-6)
    assert metrics == {}


@pytest.mark.parametrize("inner", [None, a.secure(8.0)], ids=["plain", "secure"])
def test_the_adaptive_clip(inner):
    aggregator = a.dp_adaptive(2.0, 0.0, 8, inner, target_quantile=0.7, clip_learning_rate=0.4)
    norm = 2.0
    for result, metrics in run(aggregator, ROWS, WEIGHTS, rounds=4):
        np.testing.assert_allclose(result, clip(ROWS, norm).sum(0) / 8, atol=1e-5)
        votes = np.where(np.linalg.norm(ROWS, axis=1) <= norm, 0.5, -0.5)
        norm *= np.exp(-0.4 * (np.clip(0.5 + votes.sum() / 8, 0, 1) - 0.7))
        assert metrics == {"next_clip": pytest.approx(norm, rel=1e-5)}


def test_the_adaptive_clip_stops_at_the_secure_bound():
    rounds = run(PRIVATE["dp_adaptive_over_secure"], ROWS * 100, rounds=20)
    assert max(metrics["next_clip"] for _, metrics in rounds) == 4


@pytest.mark.parametrize(
    ("aggregator", "multiplier"),
    [
        (a.dp(3.0, 0.8, 4), 0.8),
        (a.dp(3.0, 0.8, 4, a.secure(3.0), metrics_clip=1, metrics_share=0.36), 1.0),
        (a.dp_adaptive(3.0, 0.8, 4, clip_learning_rate=0, clipped_count_stddev=0.5), 4 / 3),
    ],
)
def test_zeros_get_the_promised_noise_afresh_in_each_round(aggregator, multiplier):
    (first, _), (second, _) = run(aggregator, np.zeros((3, SIZE)), rounds=2, type_=LONG)
    for noise in first, second, (first + second) / np.sqrt(2):
        assert_standard(noise / (multiplier * 3 / 4))


def test_the_count_gets_its_noise():
    aggregator = a.dp_adaptive(1.0, 1.0, 100, clip_learning_rate=1, clipped_count_stddev=3)
    clips = [metrics["next_clip"] for _, metrics in run(aggregator, [], rounds=300)]
    assert_standard(np.diff(np.log(clips)) * 100 / 3)


def test_a_running_total_has_one_node_of_noise_for_each_binary_one():
    rounds = run(a.dp_ftrl(3.0, 0.5, 2, restart_every=12), [], rounds=15, type_=LONG)
    totals = np.cumsum([result for result, _ in rounds], axis=0) / 0.75

    def nodes(t):
        """Each by its last round."""
        if t > 12:
            return nodes(12) | {12 + end for end in nodes(t - 12)}
        return {t >> level << level for level in range(4) if t >> level & 1}

    shared = [[len(nodes(s) & nodes(t)) for s in range(1, 16)] for t in range(1, 16)]
    np.testing.assert_allclose(np.cov(totals), shared, atol=0.15)


def test_the_tree_is_not_broadcast():
    (phase,) = fw.explain(process_of(PRIVATE["dp_ftrl"])).phases
    assert all(item.type.shape == () and "secret" not in item.path for item in phase.broadcast)


@pytest.mark.parametrize("name", PRIVATE)
def test_one_hostile_client_moves_the_sum_by_at_most_the_clip(name):
    # One seed gives the same noise, and the other clients the same rounding.
    without, before = once(PRIVATE[name], ROWS)
    moved = []
    for row, weight in HOSTILE:
        result, after = once(PRIVATE[name], [*ROWS, row], [1] * 5 + [weight])
        moved.append(np.linalg.norm(result - without) * 4)
        assert after.keys() == ({"next_clip"} if "adaptive" in name else set())
        for metric in after:
            assert abs(np.log(after[metric] / before[metric])) <= 0.2 * 0.5 / 4 + 1e-6
    assert 1 < max(moved) <= 2 + 1e-5  # the slack is for rounding after the noise


@pytest.mark.parametrize("inner", [a.mean(), a.quantised(1), a.quantised(8), a.secure(1.0, bits=9)])
def test_rounding_raises_no_norm(inner):
    layer = a.dp(1.0, 1.0, 1, inner)
    total = fw.federated_computation(
        lambda x: layer.noisy_sum(x, 1.0, OverClients(0.0))[0], fw.at_clients(LONG)
    )
    rng = np.random.default_rng(0)
    spike = np.concatenate([[1, -1], np.zeros(SIZE - 2)])
    with fw.using(seed=0):
        for x in [spike, np.ones(SIZE), *rng.normal(size=(8, SIZE))]:
            assert 0.4 < np.linalg.norm(total([x])) <= 1


@pytest.mark.parametrize("name", [*PRIVATE, "metrics"])
def test_nothing_is_released_without_noise(name, monkeypatch):
    """With NaN for noise, any released number that noise did not reach would stay finite."""
    monkeypatch.setattr(gaussian, "standard_normal", lambda high, low: high * jnp.nan)
    monkeypatch.setattr(
        flatten, "lowering", operator.lowering.__wrapped__
    )  # and not one that is kept
    composed = PRIVATE.get(name, a.finite(a.dp(1, 1, 1, metrics_clip=1)))

    @fw.federated_computation("{float32[7]}@CLIENTS", "{float32}@CLIENTS")
    def released(value, weight):
        state = composed.initialize(fw.to_type("float32[7]"))
        return composed.aggregate(state, value, weight)[1:], a.side_sum(composed, weight)

    assert np.isnan(vector(released(list(ROWS), list(WEIGHTS)))).all()
    assert len(uploads(released)) == (2 if "adaptive" in name or name == "metrics" else 1)


def statistics(aggregator):
    type_ = fw.at_clients({"count": "int32", "sums": LONG})
    return fw.federated_computation(lambda x: a.side_sum(a.finite(aggregator), x), type_)


@pytest.mark.parametrize("inner", [None, a.secure(1.0)], ids=["plain", "secure"])
def test_metrics_with_a_budget_are_clipped_and_noised(inner):
    total = statistics(a.dp(1.0, 0.5, 4, inner, metrics_clip=100, metrics_share=0.25))

    def released(*sent):
        with fw.using(seed=0):
            return total([{"count": n, "sums": np.full(SIZE, x)} for n, x in sent])

    noise = released()
    assert_standard(noise["sums"] / 100)
    assert released((30, 0), (40, 0))["count"] - noise["count"] == 70
    for hostile, length in [((2**31 - 1, 0), 100), ((0, 1e38), 100), ((5, np.nan), 0)]:
        assert np.linalg.norm(vector(released(hostile)) - vector(noise)) == pytest.approx(
            length, abs=0.01
        )
    assert [sent.protection for sent in uploads(total)] == ["secure" if inner else "plain"]


def test_the_budget_pays_for_one_side_sum():
    composed = a.dp(1.0, 1.0, 4, metrics_clip=1)
    with pytest.raises(fw.FedweaveError, match="this is a second"):
        fw.federated_computation(
            lambda x: [a.side_sum(composed, x) for _ in "12"], "{float32}@CLIENTS"
        )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: a.dp(1, 1, 4, a.median()), "cannot be used inside DP"),
        (lambda: a.dp(1, 1, 4, a.geometric_median()), "cannot be used inside DP"),
        (lambda: a.dp_ftrl(1, 1, 4, a.finite(a.adaptive_clipped())), "cannot be used inside DP"),
        (lambda: a.dp(1, 1, 4, a.dp(1, 1, 4)), "cannot be used inside DP"),
        (lambda: a.dp(1, 1, 4, Wrapper(a.mean())), "Wrapper cannot be used inside DP"),
        (lambda: a.dp(2, 1, 4, a.secure(1.0)), "hide the saturation"),
        (lambda: a.dp(1, 1, 300, a.secure(1.0, bits=24)), "room for 256 clients"),
        (lambda: a.adaptive_clipped(1, Wrapper(a.dp(1, 1, 4))), "undo the DP"),
        (lambda: a.adaptive_zeroed(1, a.dp(1, 1, 4)), "undo the DP"),
        (lambda: a.geometric_median(1, a.dp(1, 1, 4)), "one unweighted sum"),
        (lambda: a.dp_adaptive(1, 1, 4, clipped_count_stddev=0.5), "whole budget"),
        (lambda: a.dp(1, -1, 4), "noise_multiplier"),
        (lambda: a.dp(1, 1, 0), "clients_per_round"),
    ],
)
def test_a_composition_that_breaks_dp_is_refused_when_it_is_built(build, message):
    with pytest.raises(fw.FedweaveError, match=message):
        build()


@dataclasses.dataclass(frozen=True)
class Wrapper:
    inner: object
    extra: object = lambda inner, state, value, weight: a.side_sum(inner, weight)

    def initialize(self, value_type):
        return self.inner.initialize(value_type)

    def aggregate(self, state, value, weight):
        extra = self.extra(self.inner, state, value, weight)
        state, result, metrics = self.inner.aggregate(state, value, weight)
        return state, result, metrics if extra is None else {"extra": extra}


class Replacing(Wrapper):
    """It sends as much as the DP would, but with no noise."""

    def aggregate(self, state, value, weight):
        return a.quantised().aggregate(state, value, weight)


@pytest.mark.parametrize(
    "composed",
    [
        Wrapper(a.dp(1, 1, 4), lambda inner, state, value, weight: fw.federated_sum(weight)),
        Wrapper(a.dp(1, 1, 4), lambda inner, *arguments: inner.aggregate(*arguments)[1]),
        Replacing(a.dp(1, 1, 4)),
    ],
)
def test_a_users_wrapper_that_leaks_is_refused(composed):
    model = fw.learning.Model(0.0, lambda w, x: (w - x) ** 2, "float32[?]")
    with pytest.raises(fw.FedweaveError, match="no guarantee would hold"):
        fw.learning.fed_avg(model, optax.sgd(0.1), aggregator=composed)
    with pytest.raises(fw.FedweaveError, match="no guarantee would hold"):
        fw.privacy.spent(composed, delta=1e-5, rounds=1)


@pytest.mark.parametrize("metrics_clip", [None, 1])
def test_a_users_wrapper_that_follows_the_convention_is_private(metrics_clip):
    def extra(inner, state, value, weight):
        total = a.side_sum(inner, weight)
        return total if inner.metrics_clip is None else total + total

    composed = a.finite(Wrapper(a.dp(1, 1, 4, metrics_clip=metrics_clip), extra))
    assert a.is_private(composed)
    assert list(once(composed, ROWS)[1]) == (["extra"] if metrics_clip else [])
    calibrated = fw.privacy.calibrated(composed, epsilon=1, delta=1e-5, rounds=1)
    assert [type(x) for x in composition.layers(calibrated)] == [
        type(x) for x in composition.layers(composed)
    ]
    assert calibrated.inner.inner.noise_multiplier > composed.inner.inner.noise_multiplier == 1


class Forwarding:
    """It keeps what it wraps under a name of its own, and passes every attribute on."""

    def __init__(self, wrapped):
        self._wrapped = wrapped

    def __getattr__(self, name):
        return getattr(self._wrapped, name)


def test_protection_is_seen_through_a_wrapper_that_forwards_its_attributes():
    tree = a.dp_ftrl(1, 1, 4, Forwarding(a.secure(1.0)), restart_every=8)
    assert a.is_private(Forwarding(tree))
    assert a.is_secure(Forwarding(tree))
    assert composition.tree_period(Forwarding(tree)) == 8


@pytest.mark.parametrize("name", PRIVATE)
def test_only_dp_ftrl_has_a_tree(name):
    assert (composition.tree_period(a.finite(PRIVATE[name])) is not None) == ("ftrl" in name)


@dataclasses.dataclass
class Scaled(a.WrappingAggregator, a.BoundedAggregator):
    """The protocols give `inner` no default, or a field without one could not follow it."""

    inner: a.Aggregator
    factor: float

    __hash__ = object.__hash__

    def initialize(self, value_type):
        return self.inner.initialize(value_type)

    def bounded_sum(self, value):
        scaled = fw.federated_map(lambda x: jax.tree.map(lambda y: y * self.factor, x), value)
        return self.inner.bounded_sum(scaled)


def test_a_users_aggregator_may_inherit_the_protocols():
    result, _ = once(a.dp(2.0, 0.0, 5, Scaled(a.mean(), 0.5)), ROWS)
    np.testing.assert_allclose(result, clip(ROWS, 2).mean(0) / 2, atol=1e-6)
