import random
from collections.abc import Sequence

import numpy as np
import pytest

import fedweave as fw
from fedweave.data.samplers import as_sampler, dropouts, everyone, poisson, uniform

IDS = [f"c{k:02}" for k in range(20)]
RANDOM = {
    "uniform": lambda seed: uniform(6, seed),
    "poisson": lambda seed: poisson(0.3, seed),
    "dropouts": lambda seed: dropouts(0.7, seed=seed),
    "nested": lambda seed: dropouts(0.5, dropouts(0.25, poisson(0.8, seed), seed), seed),
}


def attendance(sampler, rounds=1500):
    cohorts = (sampler(IDS, number) for number in range(rounds))
    return np.array([[cohort.count(client) for client in IDS] for cohort in cohorts])


@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.parametrize(("seed", "slack"), [(0, 0.04), (None, 0.09)])
def test_every_client_has_the_stated_chance(name, seed, slack):
    sampler = RANDOM[name](seed)
    joined = attendance(sampler)
    assert joined.max() == 1
    assert sampler.expected_size(20) == pytest.approx(6)
    assert np.abs(joined.mean(axis=0) - 0.3).max() < slack  # unseeded: over 7 deviations
    variance = 0 if name == "uniform" else 20 * 0.3 * 0.7
    assert joined.sum(axis=1).var() == pytest.approx(variance, rel=3 * slack)


@pytest.mark.parametrize("make", RANDOM.values(), ids=RANDOM)
def test_a_cohort_depends_on_the_seed_and_round_alone(make):
    sampler = make(3)
    forwards = [sampler(IDS, number) for number in range(9)]
    assert [make(3)(IDS, number) for number in reversed(range(9))] == forwards[::-1]
    assert [make(4)(IDS, number) for number in range(9)] != forwards


def test_seeded_cohorts_stay_the_same_in_every_process_and_release():
    assert uniform(3, 0)(IDS, 1) == ["c00", "c07", "c10"]
    assert dropouts(0.5, poisson(0.4, 0), 0)(IDS, 1) == ["c03", "c06", "c07", "c12", "c13"]


@pytest.mark.parametrize("make", RANDOM.values(), ids=RANDOM)
def test_an_unseeded_round_cannot_be_replayed(make):
    sampler, ids, state = make(None), list(map(str, range(1000))), random.getstate()
    first = sampler(ids, 1)
    random.setstate(state)
    assert sampler(ids, 1) != first


class Trillion(Sequence):
    def __len__(self):
        return 10**12

    def __getitem__(self, position):
        return str(position)


def test_work_is_for_the_cohort_alone():
    assert len(uniform(100, 0)(Trillion(), 1)) == 100
    assert 30 < len(dropouts(0.5, poisson(1e-10, 0), 0)(Trillion(), 1)) < 70


def test_the_extremes():
    assert everyone()(IDS, 0) == poisson(1)(IDS, 0) == uniform(20)(IDS, 0) == IDS
    assert dropouts(0)(IDS, 0) == IDS
    assert poisson(5e-324, 0)(IDS, 0) == poisson(0.5)([], 0) == []


def test_only_poisson_sampling_claims_a_rate():
    def own(ids, number):
        return ids[:1]

    own.sampling_rate = 0.01
    claims = [
        (poisson(0.1), 0.1, True),
        (poisson(0.1, seed=0), 0.1, False),
        (dropouts(0.5, poisson(0.1), seed=0), 0.1, True),
        (dropouts(0.5, poisson(0.1, seed=0)), 0.1, False),
        (uniform(2), None, True),
        (everyone(), None, False),
        (dropouts(0.5), None, False),
        (as_sampler(own), None, False),
        (dropouts(0.5, own), None, False),
    ]
    assert [(s, s.sampling_rate, s.secret) for s, _, _ in claims] == claims


def test_one_clients_presence_does_not_change_who_else_drops_out():
    sampler = dropouts(0.5, seed=0)
    assert [c for c in sampler(IDS, 1) if c != IDS[0]] == sampler(IDS[1:], 1)


def test_a_users_function_may_shuffle_and_give_any_collection():
    def own(ids, number):
        ids.reverse()
        return np.array(ids[:number])

    ids = list(IDS)
    assert (as_sampler(own)(ids, 2), ids) == (["c19", "c18"], IDS)
    assert as_sampler(lambda ids, number: set(ids))(IDS, 0) == IDS


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: uniform(21)(IDS, 0), "Cannot choose 21 of 20"),
        (lambda: uniform(0.1), "size must be a whole number"),
        (lambda: poisson(10), "rate must lie in"),
        (lambda: poisson(0.1, seed=1.5), "seed must be a whole number"),
        (lambda: dropouts(1), "rate must lie in"),
        (lambda: everyone()(IDS, -1), "round must be at least 0"),
        (lambda: everyone()(set(IDS), 0), "a list such as data.client_ids"),
        (lambda: as_sampler("uniform"), "Expected a sampler"),
        (lambda: as_sampler(lambda ids, r: ids[0])(IDS, 0), "must give a list"),
        (lambda: as_sampler(lambda ids, r: ids[:1] * 2)(IDS, 4), "'c00' twice in round 4"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(fw.FedweaveError, match=message):
        call()
