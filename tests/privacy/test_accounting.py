import itertools
import math

import dp_accounting as dpa
import pytest

import fedweave as fw
from fedweave import aggregators as a
from fedweave.privacy import calibrated, epsilon, noise_multiplier, spent


@pytest.mark.parametrize(("noise", "rate", "rounds"), [(1, 0.01, 1000), (3, 0.2, 50), (9, 1, 20)])
def test_epsilon_is_the_pld_accountants(noise, rate, rounds):
    event = dpa.PoissonSampledDpEvent(rate, dpa.GaussianDpEvent(noise))
    expected = dpa.pld.PLDAccountant().compose(event, rounds).get_epsilon(1e-5)
    assert epsilon(noise, rate, rounds, 1e-5) == pytest.approx(expected, rel=1e-4)


def test_the_extremes():
    assert epsilon(0, 0.1, 1, 1e-5) == epsilon(1e-9, 0.1, 1, 1e-5) == math.inf
    assert epsilon(1, 0, 9, 1e-5) == epsilon(0, 0.1, 0, 1e-5) == 0
    assert 5000 < epsilon(0.1, 1, 100, 1e-5) < 5500


def test_the_noise_for_an_epsilon_is_the_least():
    noise = noise_multiplier(0.5, 0.05, 100, 1e-5)
    assert epsilon(noise, 0.05, 100, 1e-5) <= 0.5 < epsilon(noise / 1.002, 0.05, 100, 1e-5)


def test_only_secret_poisson_cohorts_amplify():
    private, terms = a.finite(a.dp(1, 1, 10)), {"delta": 1e-5, "rounds": 1000}
    assert spent(private, **terms, sampling_rate=0.01).epsilon == epsilon(1, 0.01, 1000, 1e-5)
    assert spent(private, **terms, participations=10).epsilon == pytest.approx(17.86, abs=0.01)
    assert spent(private, **terms).epsilon == epsilon(1, 1, 1000, 1e-5)


def test_the_text_states_the_whole_guarantee():
    private = a.dp_adaptive(1, 1, 10, a.secure(1.0))
    assert str(spent(private, delta=1e-5, rounds=1000, sampling_rate=0.01, simulated=True)) == (
        "epsilon 1.829 at delta 1e-05, for adding or removing one whole client (PLD, 1000 secret "
        "Poisson cohorts at rate 0.01). Trusted: the coordinator, which adds the noise and sees "
        "only the sum of the clipped values. "
        "Simulated: whoever knows the seed can remove the noise."
    )
    assert str(spent(a.dp(1, 0, 1), delta=1e-5, rounds=1)).startswith("epsilon inf at")


@pytest.mark.parametrize("rounds", [1, 7, 8, 100])
def test_a_tree_is_the_rdp_accountants_and_is_never_amplified(rounds):
    accountant = dpa.rdp.RdpAccountant(neighboring_relation=dpa.NeighboringRelation.REPLACE_SPECIAL)
    accountant.compose(dpa.SingleEpochTreeAggregationDpEvent(4.0, rounds))
    found = spent(
        a.dp_ftrl(1, 4, 9), delta=1e-5, rounds=rounds, participations=1, sampling_rate=0.1
    )
    assert found.epsilon == pytest.approx(accountant.get_epsilon(1e-5))


@pytest.mark.parametrize(("period", "joined"), [(16, 2), (16, 5), (6, 3), (3, 11)])
def test_a_trees_account_covers_every_pattern_of_participation(period, joined):
    places = [t % period + 1 for t in range(11)]
    nodes = [set(range(t + 1 - (n & -n), t + 1)) for t, n in enumerate(places)]
    patterns = itertools.combinations(range(11), joined)
    worst = max(sum(len(node.intersection(p)) ** 2 for node in nodes) for p in patterns)
    exact = dpa.rdp.RdpAccountant().compose(dpa.GaussianDpEvent(9), worst).get_epsilon(1e-5)
    private = a.dp_ftrl(1, 9, 9, restart_every=period)
    assert (
        exact <= spent(private, delta=1e-5, rounds=11, participations=joined).epsilon < 1.5 * exact
    )


@pytest.mark.parametrize("build", [a.dp, a.dp_adaptive, a.dp_ftrl])
def test_an_aggregator_is_calibrated_in_the_same_terms(build):
    terms = {"delta": 1e-6, "rounds": 64, "participations": 3}
    private = calibrated(a.zeroed(5, build(1, 0, 10, a.secure(1.0))), epsilon=0.5, **terms)
    assert 0.499 < spent(private, **terms).epsilon <= 0.5
    assert a.is_secure(private)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: spent(a.clipped(1), delta=1e-5, rounds=1), "has no DP"),
        (lambda: spent(a.dp(1, 1, 1), delta=1e-5, rounds=1, participations=2), "participations"),
        (lambda: calibrated(a.dp(1, 1, 1), epsilon=1, delta=1e-5, rounds=0), "No client"),
        (lambda: epsilon(1, 1.5, 1, 1e-5), "sampling_rate"),
        (lambda: epsilon(1, 0.5, 1, 0), "delta"),
        (lambda: noise_multiplier(0, 0.5, 1, 1e-5), "epsilon"),
    ],
)
def test_bad_questions(ask, message):
    with pytest.raises(fw.FedweaveError, match=message):
        ask()
