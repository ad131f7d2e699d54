import numpy as np
import pytest

import fedweave as fw
from fedweave import aggregators as a
from fedweave.aggregators import fixed_point
from tests.aggregators.catalogue import PLAIN, ROWS, SECURE, WEIGHTS, once, uploads, vector

NARROW = a.secure(8.0, bits=16, max_weight=60_000, max_clients=10)


def test_by_default_it_is_the_mean_to_float32():
    result, metrics = once(SECURE["secure"], ROWS, WEIGHTS)
    np.testing.assert_allclose(result, np.average(ROWS, axis=0, weights=WEIGHTS), atol=1e-6)
    assert metrics == {"num_saturated": 0}


def test_the_geometric_median_works_over_it():
    found = once(SECURE["geometric_median_over_secure"], ROWS, WEIGHTS)[0]
    np.testing.assert_allclose(found, once(a.geometric_median(2), ROWS, WEIGHTS)[0], atol=1e-5)


@pytest.mark.parametrize(("other", "mean"), [(100, 4.5), (-np.inf, -3.5), (np.nan, 0.5)])
def test_saturation_is_reported(other, mean):
    result, metrics = once(SECURE["secure"], [[1] * 7, [other] * 7])
    np.testing.assert_allclose(result, mean, atol=1e-6)
    assert metrics == {"num_saturated": 1}


@pytest.mark.parametrize("number", [8, -8])
def test_ten_large_sites_at_the_bound(number):
    result, metrics = once(NARROW, np.full((10, 7), number), [60_000] * 10)
    assert (result == number).all()
    assert metrics == {"num_saturated": 0}


def test_the_error_is_half_a_step_for_each_client():
    weights = WEIGHTS * 12_000
    error = abs(once(NARROW, ROWS, weights)[0] - once(PLAIN["mean"], ROWS, weights)[0])
    step = 8 * 60_000 / (2**15 - 1)
    assert 0 < error.max() <= 5 * step / 2 / weights.sum()


@pytest.mark.parametrize("weight", [60_001, -1, np.nan])
def test_a_weight_out_of_range_is_refused(weight):
    with pytest.raises(fw.FedweaveError, match="weight_from_0_to_max_weight"):
        once(NARROW, ROWS[:1], [weight])


def test_one_client_too_many_is_refused_whatever_the_values(backend):
    with pytest.raises(fw.FedweaveError, match="clients_up_to_max_clients"):
        once(NARROW, np.zeros((11, 7)))


def test_the_bit_budget_is_checked_when_it_is_built():
    with pytest.raises(fw.FedweaveError, match="needs 65 bits"):
        a.secure(1.0, bits=52, max_clients=4097)


def test_a_secure_side_sum_is_the_plain_one(backend):
    type_ = fw.at_clients({"count": "int32", "sums": "float32[4]"})
    total = fw.federated_computation(lambda x: a.side_sum(a.finite(NARROW), x), type_)
    found = total([
        {"count": 2**30, "sums": [1e12, -1e-4, np.nan, 1e20]},
        {"count": -3, "sums": [1e12, -2e-4, 1, 1]},
    ])  # fmt: skip
    assert total.type_signature.result == fw.at_server(type_.member)
    assert found["count"] == 2**30 - 3
    np.testing.assert_allclose(found["sums"], [2e12, -3e-4, np.nan, np.nan], rtol=1e-5)
    assert not vector(total([])).any()
    assert [upload.protection for upload in uploads(total)] == ["secure"]


def test_the_totals_of_a_secure_side_sum_do_not_show_the_negative_numbers(monkeypatch):
    monkeypatch.setattr(fixed_point, "_decode", lambda total, leaf: total)
    seen = fw.federated_computation(lambda x: a.side_sum(NARROW, x), "{float32}@CLIENTS")
    assert seen([5.0, -2.0]).tolist() == seen([1.0, 2.0]).tolist() != seen([1.0, 3.0]).tolist()


@pytest.mark.parametrize("words", [3, 10])
def test_more_words_reach_further_at_both_ends(words, backend):
    total = fw.federated_computation(
        lambda x: fixed_point.secure_sum(x, words), "{float64[4]}@CLIENTS"
    )
    large, step = 2.0 ** (20 * words + 7) / 3, 2.0 ** (8 - 20 * words)
    found = total(
        [[large, 3 * step, large, 7 * large], [-large / 2, -step, -large, 0], [0, 0, step, 0]]
    )
    np.testing.assert_array_equal(found, [large / 2, 2 * step, step, np.nan])
