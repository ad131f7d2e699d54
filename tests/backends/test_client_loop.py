"""Which clients go through the compiled loop, and what happens at the borders of its chunks."""

import weakref

import jax.numpy as jnp
import numpy as np
import pytest

import fedweave as fw
from fedweave.backends.compiled import shards
from fedweave.backends.shards import tables
from tests.backends.workloads import (
    BATCH,
    START,
    Unsized,
    client_data,
    on_reference,
    rows,
    training,
)
from tests.programs import assert_same

ROUND = training()


@pytest.fixture(autouse=True)
def two_workers():
    with fw.using(fw.backends.Compiled(2)):
        yield


@fw.federated_computation(fw.at_clients(fw.SequenceType(BATCH)))
def totals(cohort):
    summary = fw.sequence_map(lambda batch: (batch["y"].sum(), batch["y"].shape[0]), cohort)
    each = fw.sequence_sum(summary)
    return each, fw.federated_sum(each)


def assert_totals(cohort, columns):
    each, total = totals(cohort)
    assert [count for _, count in each] == [len(y) for y in columns]
    np.testing.assert_allclose([y for y, _ in each], [y.sum() for y in columns], 1e-3, 1e-3)
    assert total[1] == sum(map(len, columns))


@pytest.mark.parametrize("options", [{}, {"shuffle": 3, "epochs": 2}, {"drop_last": True}])
def test_short_batches_of_ordinary_code_are_masked(options, driven):
    cohort = client_data([1, 4, 7, 9, 2]).batches(4, **options)
    assert_same(ROUND(START, cohort), on_reference(ROUND, START, cohort))
    assert driven == []


def test_unmaskable_code_runs_from_the_host_at_exact_shapes(driven):
    trimmed = training(lambda errors: jnp.fft.fft(errors).real[-1])
    cohort = client_data([1, 4, 7, 9, 2]).batches(4)
    with pytest.warns(UserWarning, match="(?s)leaves the compiled loop.*jnp.fft.fft") as said:
        found = trimmed(START, cohort)
        assert sorted(driven) == [0, 1, 2, 3, 4]
        trimmed(START, cohort)
    assert len(said) == 1
    assert_same(found, on_reference(trimmed, START, cohort))


def test_every_kind_of_client_value_gives_the_same(backend):
    cohort = client_data([5, 1, 8]).batches(3)
    listed = [list(batches) for batches in cohort]
    same = fw.federated_computation(lambda x: x, cohort.type_signature)
    copied = fw.federated_computation(
        lambda x: fw.sequence_map(lambda batch: batch, x), cohort.type_signature
    )
    kinds = [listed, tuple(cohort), Unsized([*map(Unsized, listed)]), same(cohort), copied(listed)]
    for clients in kinds:
        assert_same(ROUND(START, clients), ROUND(START, cohort))


def test_a_result_at_the_clients_passes_to_either_backend(backend):
    double = fw.federated_computation(lambda xs: xs + xs, "{<a=int32,b=float32[?]>}@CLIENTS")
    once = double([{"a": 1, "b": [1.0]}, {"a": 2, "b": [2.0, 3.0]}])
    for twice in (double(once), on_reference(double, once)):
        assert [(each.a, list(each.b)) for each in twice] == [(4, [4]), (8, [8, 12])]


def test_tensors_of_unrelated_lengths_stay_in_the_loop(driven):
    @fw.federated_computation("{<float32[?],float32[?]>}@CLIENTS")
    def gaps(pairs):
        return fw.federated_map(lambda a, b: a.mean() - b.mean(), pairs)

    assert gaps([([1, 3], [1]), ([5], [1, 2, 3]), ([1, 1], [4, 4]), ([2], [2, 0])]) == [1, 3, -3, 1]
    assert driven == []


def test_tied_lengths_that_differ_name_the_client(backend):
    @fw.federated_computation("{<float32[?],float32[?]>}@CLIENTS")
    def products(pairs):
        return fw.federated_map(lambda a, b: a @ b, pairs)

    with pytest.raises(ValueError, match=r"(?s)equal leading sizes.*client 1"):
        products([([1], [1]), ([1, 2], [1]), ([3], [3])])


def test_only_the_clients_with_empty_arrays_leave_the_loop(driven):
    sizes = [0, 3, 3, 0, 0, 3, 3, 3, 3, 0]
    batches = [[rows(3), rows(size)] for size in sizes]
    assert_totals(batches, [np.append(a["y"], b["y"]) for a, b in batches])
    assert sorted(driven) == [0, 3, 4, 9]


@pytest.mark.parametrize(
    ("sizes", "batch"),
    [
        ([1, 2, 3] * tables.MAX_CLIENTS, 2),
        ([3, 2 * tables.USUAL_BATCHES + 5, 1, 2 * tables.USUAL_BATCHES - 1], 2),
        ([2] * 300 + [100_000] + [3] * 300, 100_000),
    ],
    ids=["many clients", "many batches", "skewed"],
)
def test_chunk_borders(sizes, batch):
    data = client_data(sizes)
    columns = np.split(rows(sum(sizes))["y"], np.cumsum(sizes)[:-1])
    assert_totals(data.batches(batch), columns)
    assert_totals([list(own) for own in data.batches(batch)], columns)


def test_small_clients_are_not_padded_to_the_size_of_a_huge_one():
    table = client_data([2] * 300 + [100_000]).batches(100_000).table(np.arange(300))
    assert table.tight(300).width == 4


def test_values_too_big_to_stack_go_one_client_at_a_time():
    @fw.federated_computation("{float32[400000]}@CLIENTS")
    def doubled(xs):
        return xs + xs, fw.federated_sum(xs)

    given = np.arange(5, dtype=np.float32)[:, None] + np.ones(400_000, np.float32)
    each, total = doubled(list(given))
    np.testing.assert_array_equal(list(each), 2 * given)
    np.testing.assert_array_equal(total, 15)


def test_a_long_lazy_sequence_is_never_held_whole():
    alive, counts = weakref.WeakValueDictionary(), []

    class Lazy:
        def __len__(self):
            return 1000

        def __iter__(self):
            for k in range(len(self)):
                counts.append(len(alive))
                yield alive.setdefault(k, np.ones(100_000, np.float32))

    @fw.federated_computation("{float32[100000]*}@CLIENTS")
    def total(clients):
        return fw.federated_sum(fw.sequence_sum(clients))

    np.testing.assert_array_equal(total([Lazy()]), 1000)
    assert max(counts) < 100


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("work", [[], [1], [1, 1000, 1], [1000, *[1] * 500], [3, 1, 4, 1, 5, 9]])
def test_shards_hold_each_client_once(work, ordered):
    parts = shards(np.array(work, float), 3, ordered)
    positions = [k for part in parts for k in part]
    assert (positions if ordered else sorted(positions)) == list(range(len(work)))
    assert len(parts) <= 3
    assert all(map(len, parts))
