"""Each plain aggregator against its paper's equations."""

import numpy as np
import pytest

import fedweave as fw
from fedweave import aggregators as a
from tests.aggregators.catalogue import PLAIN, ROWS, WEIGHTS, clip, once, run, upload_bytes

LENGTHS = np.linalg.norm(ROWS, axis=1)


def assert_mean(found, rows, weights=WEIGHTS):
    np.testing.assert_allclose(found, np.average(rows, axis=0, weights=weights), atol=1e-5)


def test_mean():
    assert_mean(once(PLAIN["mean"], ROWS, WEIGHTS)[0], ROWS)


def test_finite_leaves_out_and_counts():
    rows, weights = ROWS.copy(), WEIGHTS.copy()
    rows[0, 3], rows[1, 0], weights[2] = np.nan, -np.inf, np.inf
    result, metrics = once(PLAIN["finite"], rows, weights)
    assert_mean(result, ROWS[3:], WEIGHTS[3:])
    assert metrics == {"num_non_finite": 3}


def test_clipped():
    result, metrics = once(PLAIN["clipped"], ROWS, WEIGHTS)
    assert_mean(result, clip(ROWS, 2))
    assert 0 < metrics["num_clipped"] == (LENGTHS > 2).sum() < 5


def test_clipping_keeps_zero_and_the_direction_of_a_huge_value():
    rows = np.array([[0] * 7, [1e30] * 7, [0.1] * 7])
    assert_mean(once(PLAIN["clipped"], rows)[0], clip(rows, 2), None)


def test_adaptive_clipped():
    norm = 2.0
    for result, metrics in run(PLAIN["adaptive_clipped"], ROWS, WEIGHTS, rounds=4):
        assert_mean(result, clip(ROWS, norm))
        norm *= np.exp(-0.2 * (np.mean(norm >= LENGTHS) - 0.8))
        assert metrics["next_clip"] == pytest.approx(norm, rel=1e-5)


def test_an_empty_round_leaves_an_adaptive_clip_alone():
    assert once(PLAIN["adaptive_clipped"], [])[1]["next_clip"] == 2


def test_zeroed():
    rows = ROWS * np.array([[1], [9], [1], [np.nan], [1]])
    result, metrics = once(PLAIN["zeroed"], rows, WEIGHTS)
    kept = np.linalg.norm(rows, axis=1) <= 3
    assert_mean(result, np.where(kept[:, None], rows, 0))
    assert metrics == {"num_zeroed": (~kept).sum()}


def test_adaptive_zeroed():
    rows, estimate = ROWS * np.array([[1], [900], [1], [3], [1]]), 1.0
    lengths = np.linalg.norm(rows, axis=1)
    for result, metrics in run(PLAIN["adaptive_zeroed"], rows, WEIGHTS, rounds=3):
        assert_mean(result, rows * (lengths <= 2 * estimate + 1)[:, None])
        estimate *= 10 ** (0.98 - np.mean(lengths <= estimate))
        assert metrics["next_zeroing_norm"] == pytest.approx(2 * estimate + 1, rel=1e-5)


@pytest.mark.parametrize("bits", [1, 5, 16])
def test_quantised_rounds_to_a_neighbouring_level_without_bias(bits):
    x = np.concatenate([[-1, 2], np.full(20_000, 0.3)]).astype(np.float32)
    found = once(a.quantised(bits), [x], type_="float32[20002]")[0]
    step = 3 / (2**bits - 1)
    below = -1 + np.floor(1.3 / step) * step
    np.testing.assert_allclose(np.unique(found[2:]), [below, below + step], atol=1e-6)
    np.testing.assert_allclose(found[:2], [-1, 2])
    assert abs(found[2:].mean() - x[2]) < 4 * step / 2 / np.sqrt(20_000)


def test_quantised_weighs():
    found = once(PLAIN["quantised"], ROWS.round().clip(0, 1), WEIGHTS)[0]
    assert_mean(found, ROWS.round().clip(0, 1))


def test_top_k():
    second_largest = np.sort(abs(ROWS))[:, [-2]]
    assert_mean(once(PLAIN["top_k"], ROWS, WEIGHTS)[0], ROWS * (abs(ROWS) >= second_largest))


@pytest.mark.parametrize(
    ("aggregator", "share"),
    [
        (a.quantised(8), 1 / 4),
        (a.quantised(1), 1 / 32),
        (a.top_k(0.01), 0.015),
        (a.secure(1.0, bits=22, max_weight=600), 1),
        (a.secure(1.0), 2),
    ],
)
def test_the_size_of_an_upload(aggregator, share):
    assert upload_bytes(aggregator, "float32[50000]") / 200_000 == pytest.approx(share, rel=0.01)


def test_geometric_median():
    centre = np.zeros(7)
    for _ in range(3):
        nearness = WEIGHTS / np.maximum(1e-3, np.linalg.norm(ROWS - centre, axis=1))
        centre = np.average(ROWS, axis=0, weights=nearness)
    np.testing.assert_allclose(once(PLAIN["geometric_median"], ROWS, WEIGHTS)[0], centre, atol=1e-5)


@pytest.mark.parametrize("weights", [[1, 2, 3, 4, 5], [1, 0, 3, 4, 5], [0, 0, 9, 0, 0]])
def test_median(weights):
    expected = np.median(ROWS[np.array(weights) > 0], axis=0)
    np.testing.assert_allclose(once(PLAIN["median"], ROWS, weights)[0], expected, atol=1e-6)


def test_trimmed_mean():
    assert_mean(once(PLAIN["trimmed_mean"], ROWS, WEIGHTS)[0], np.sort(ROWS, axis=0)[1:-1], None)


@pytest.mark.parametrize("name", ["geometric_median", "median", "trimmed_mean"])
def test_a_hostile_fifth_cannot_drag_a_robust_aggregate_away(name):
    rows = np.vstack([1 + ROWS[:4] / 10, np.full(7, -1e30)])
    assert abs(once(PLAIN[name], rows)[0] - 1).max() < 0.3


def test_nested_wrappers_keep_both_their_metrics():
    metrics = once(a.clipped(100.0, a.clipped(0.1)), ROWS)[1]
    assert metrics == {"num_clipped": 0, "inner_num_clipped": 5}


@pytest.mark.parametrize(
    "aggregator", [a.clipped(1e9), a.quantised(), a.top_k(1), a.secure(7e4), a.dp(1e9, 0, 2)]
)
def test_half_precision_values_cannot_overflow(aggregator):
    found = once(aggregator, [[6e4], [6e4]], [50, 50], type_="float16[1]")[0]
    assert found == pytest.approx([6e4])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: a.clipped(0), "norm must lie in"),
        (lambda: a.clipped(float("nan")), "norm must lie in"),
        (lambda: a.zeroed("1"), "norm must be a number"),
        (lambda: a.clipped(1, a.mean), "inner must have initialize and aggregate"),
        (lambda: a.adaptive_clipped(target_quantile=2), "target_quantile"),
        (lambda: a.quantised(17), "bits"),
        (lambda: a.top_k(10), "fraction"),
        (lambda: a.trimmed_mean(0.5), "fraction"),
        (lambda: a.geometric_median(0), "iterations"),
        (lambda: once(a.top_k(0.5), [], type_="float32[?]"), "known shape"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(fw.FedweaveError, match=message):
        build()
