import functools

import numpy as np
import pytest

import fedweave as fw
from fedweave.tabular.features import Binned
from fedweave.tabular.trees import bins

ROWS = 4000
rng = np.random.default_rng(0)
TINY, HUGE = np.finfo(float).smallest_subnormal, np.finfo(float).max
CONTINUOUS = {
    "normal": rng.normal(size=ROWS),
    "skewed": np.exp(20 * rng.normal(size=ROWS)),
    "far from zero, with outliers": np.append(1e9 + rng.random(ROWS - 2), [-1e300, 1e300]),
}
DISCRETE = {
    "codes": rng.integers(1000, 1250, ROWS),
    "one rare value": np.append(np.full(ROWS - 1, 100), 101),
    "neighbours": rng.choice([-HUGE, -TINY, -0.0, 0, TINY, 1, np.nextafter(1, 2), HUGE], ROWS),
    "constant": np.full(ROWS, 3),
    "missing": np.full(ROWS, np.nan),
}
COLUMNS = CONTINUOUS | DISCRETE | {"mostly zero": (rng.random(ROWS) < 0.2) * rng.normal(size=ROWS)}


@functools.cache
def edges(clients=3, secure=False):
    values, owners = np.stack([*COLUMNS.values()], 1), np.arange(ROWS) ** 2 % clients
    data = fw.data.ClientData.from_arrays({"values": values}, owners, {"values": "float64"})
    counter = bins.counter(data.batch_type, secure)
    found = bins.quantile_edges(lambda cuts: counter(cuts, data.batches(512)), [1] * len(COLUMNS))
    return {name: tuple(each.tolist()) for name, each in zip(COLUMNS, found, strict=True)}


def binned(name):
    return Binned(name, (0,), (1,), edges=(edges()[name],)).encode(COLUMNS[name])[:, 0]


@pytest.mark.parametrize("name", CONTINUOUS)
def test_the_bins_of_many_values_are_about_equally_full(name):
    counts = np.bincount(binned(name))
    assert len(counts) > 240 and counts.min() > 0 and counts.max() < 2 * ROWS / 255


@pytest.mark.parametrize("name", [*DISCRETE][:-1])
def test_each_of_few_values_has_a_bin_of_its_own(name):
    np.testing.assert_array_equal(binned(name), np.unique(COLUMNS[name], return_inverse=True)[1])


def test_a_missing_value_has_the_last_bin():
    assert edges()["missing"] == () and (binned("missing") == 1).all()


def test_a_common_value_stands_alone_and_leaves_the_others_their_bins():
    found, is_zero = binned("mostly zero"), COLUMNS["mostly zero"] == 0
    assert not {*found[is_zero]} & {*found[~is_zero]} and len({*found}) > 240


def test_the_edges_are_the_same_at_other_clients_and_under_a_secure_sum():
    assert edges(clients=11, secure=True) == edges()


def test_a_column_that_is_not_wanted_is_never_cut():
    data = fw.data.ClientData.from_arrays({"values": rng.normal(size=(50, 2))}, [0] * 50)
    counter, answers = bins.counter(data.batch_type, False), []

    def count(cuts):
        answers.append(counter(cuts, data.batches(64)))
        return answers[-1]

    assert [*map(len, bins.quantile_edges(count, [False, True]))] == [0, 49]
    assert not any(answer[0, 1:].any() for answer in answers)
