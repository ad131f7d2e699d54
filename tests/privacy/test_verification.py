"""The guarantee that is derived from the built-in aggregators, and what is taken on trust."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave import aggregators as a
from fedweave.privacy import spent, sum_over_clients, verify
from tests.aggregators.catalogue import PRIVATE, process_of
from tests.privacy.test_operators import DATA, descent, loaded, over

TERMS = {"delta": 1e-5, "rounds": 20, "participations": 3}
MODEL = fw.learning.Model(
    {"w": 0.0, "b": 0.0}, lambda p, x: (p["w"] - p["b"] * x) ** 2, "float32[?]"
)
GOLDEN = Path(__file__).with_name("private_v2.fw")


def fed_avg(aggregator):
    return fw.learning.fed_avg(MODEL, optax.sgd(0.1), aggregator=aggregator)


@pytest.mark.parametrize(
    "aggregator",
    [
        *PRIVATE.values(),
        a.zeroed(9.0, a.dp(1, 2, 4, a.clipped(0.5, a.finite(a.secure(1.0))), metrics_clip=5)),
        a.dp_adaptive(1, 2, 4, metrics_clip=5),
        a.dp_ftrl(1, 2, 4, a.top_k(0.5), metrics_clip=5, restart_every=8),
    ],
)
def test_each_aggregator_verifies_as_it_declares_and_after_saving(aggregator, tmp_path):
    process, declared = fed_avg(aggregator), spent(aggregator, **TERMS)
    for program in process, loaded(process, tmp_path), process.next:
        derived = verify(program, **TERMS)
        assert derived.verified and declared.verified
        assert derived.epsilon == pytest.approx(declared.epsilon, rel=1e-9)
        assert (derived.unit, derived.trusted) == ("one whole client", declared.trusted)


def test_a_budget_that_is_not_used_is_not_charged():
    aggregator = a.dp(1, 2, 4, metrics_clip=5, metrics_share=0.36)
    expected = fw.privacy.epsilon(2.5, 1, 3, 1e-5)
    assert verify(process_of(aggregator), **TERMS).epsilon == pytest.approx(expected)


class OwnSum:
    def initialize(self, value_type):
        return fw.federated_value((), fw.SERVER)

    def aggregate(self, state, value, weight):
        return state, fw.federated_mean(value, weight), {}

    def bounded_sum(self, value):
        return a.mean().bounded_sum(fw.federated_zip({"b": value["b"], "w": value["w"]}))


@pytest.mark.parametrize("build", [a.dp, a.dp_adaptive, a.dp_ftrl])
def test_a_users_own_sum_keeps_its_epsilon_and_is_not_verified(build, tmp_path):
    aggregator = build(1, 2, 4, a.clipped(1.0, OwnSum()))
    process, declared = fed_avg(aggregator), spent(aggregator, **TERMS)
    for program in process, loaded(process, tmp_path):
        spend = verify(program, **TERMS)
        assert spend.epsilon == pytest.approx(declared.epsilon)
        assert not spend.verified and not declared.verified
        assert "Not verified: an aggregator's own bounded_sum" in str(spend)


def test_a_program_with_no_operator_has_only_what_its_aggregator_declares():
    aggregator = a.dp(1, 2, 4)
    form = fw.compiler.to_map_reduce_form(fed_avg(aggregator))  # whose parts are plain kernels
    process = form.as_process()
    with pytest.raises(fw.FedweaveError, match="outside a private sum"):
        verify(process, **TERMS)
    process.aggregator = aggregator
    spend = verify(process, **TERMS)
    assert spend.epsilon == spent(aggregator, **TERMS).epsilon
    assert not spend.verified and "no private operator" in spend.reason


def tree_round(finish):
    aggregator = a.dp_ftrl(1, 2, 4)
    initialize = fw.federated_computation(lambda: aggregator.initialize(fw.to_type("float32")))

    @fw.federated_computation(initialize.type_signature.result, "{float32}@CLIENTS")
    def one_round(state, value):
        return finish(*aggregator.aggregate(state, value, value)[:2])

    return fw.IterativeProcess(initialize, one_round), aggregator


def test_a_tree_is_secret():
    assert verify(tree_round(lambda tree, mean: (tree, mean))[0], **TERMS).verified
    process, process.aggregator = tree_round(lambda tree, mean: (tree, tree["secret_nodes"]))
    with pytest.raises(fw.FedweaveError, match="the tree's noise is broadcast or returned"):
        verify(process, **TERMS)


def test_a_tree_that_passes_through_a_kernel_is_taken_on_trust_only_if_it_is_declared():
    process, aggregator = tree_round(lambda *both: tuple(fw.federated_map(lambda *x: x, both)))
    with pytest.raises(fw.FedweaveError, match="straight to the next round's state"):
        verify(process, **TERMS)
    process.aggregator = aggregator
    assert "straight to the next round's state" in verify(process, **TERMS).reason


def test_a_tree_must_start_at_its_first_round():
    process, _ = tree_round(lambda tree, mean: (tree, mean))

    @fw.federated_computation
    def late():
        return fw.federated_map(lambda t: jax.tree.map(lambda x: x + 5, t), process.initialize())

    assert "first round" in verify(fw.IterativeProcess(late, process.next), **TERMS).reason


def test_explain_gives_the_guarantee_or_the_leak():
    @fw.federated_computation("{float32}@CLIENTS")
    def both(x):
        return sum_over_clients(x, clip=1, noise_multiplier=1), fw.federated_max(x)

    private = fw.explain(fed_avg(a.dp(1, 1, 4)))
    assert "Privacy of one call: epsilon 4.378 at delta 1e-05" in repr(private)
    assert "epsilon 4.378" in private._repr_html_()
    assert "no guarantee would hold: federated_max" in fw.explain(both).privacy
    assert fw.explain(fed_avg(None)).privacy is None


def test_only_a_file_with_a_private_operator_has_version_2(tmp_path):
    for aggregator, version in (None, 1), (a.dp(1, 1, 4), 2):
        fw.save(fed_avg(aggregator), tmp_path / "round.fw")
        assert (tmp_path / "round.fw").read_bytes()[8] == version


def golden_program():
    """It has every mechanism: over units, over clients with a grid, and with a tree."""
    tree = a.dp_ftrl(9, 2, 1, a.secure(9.0), restart_every=4)

    def body(cohort):
        own = fw.federated_value(1.0, fw.CLIENTS)
        mean = tree.aggregate(tree.initialize(fw.to_type("float32")), own, own)[1]
        total = fw.privacy.operators.claimed(mean, epsilon=1, delta=0, reason="it is a test")
        return descent(cohort), total

    return over(DATA, body)


def test_the_golden_file_keeps_its_meaning_and_its_price():
    program = fw.load(GOLDEN)
    with fw.using(seed=3):
        np.testing.assert_allclose([*program(DATA.batches(2))], [5.2399178, 28.2283], rtol=1e-5)
    spend = verify(program, delta=1e-5)
    assert (spend.unit, spend.verified) == ("one patient", True)
    assert spend.epsilon == fw.privacy.epsilon(1, 0.5, 6, 1e-5)
