import collections

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedweave as fw
from fedweave.data import ClientData


def numbered(sizes):
    """Clients of these sizes, whose rows count from 0."""
    rows = np.concatenate([np.arange(size) for size in sizes])
    return ClientData.from_arrays({"row": rows}, np.repeat(np.arange(len(sizes)), sizes))


def rows_of(batches):
    return [batch["row"].tolist() for batch in batches]


@pytest.mark.parametrize(
    ("size", "options", "expected"),
    [
        (2, {}, [[0, 1], [2, 3], [4]]),
        (5, {}, [[0, 1, 2, 3, 4]]),
        (10**30, {}, [[0, 1, 2, 3, 4]]),
        (3, {"epochs": 2}, [[0, 1, 2], [3, 4]] * 2),
        (3, {"epochs": 0}, []),
        (2, {"drop_last": True}, [[0, 1], [2, 3]]),
        (6, {"drop_last": True}, []),
        (3, {"steps": 1}, [[0, 1, 2]]),
        (3, {"steps": 3}, [[0, 1, 2], [3, 4], [0, 1, 2]]),
        (2, {"steps": 3, "drop_last": True}, [[0, 1], [2, 3], [0, 1]]),
        (6, {"steps": 3, "drop_last": True}, []),
        (2, {"steps": 0, "shuffle": 1}, []),
    ],
)
def test_batches(size, options, expected):
    batches = numbered([3, 5])[1].batches(size, **options)
    assert rows_of(batches) == rows_of(batches) == expected
    assert len(batches) == len(expected)


def test_each_epoch_client_and_seed_has_its_own_order():
    data = numbered([30, 30])
    orders = [
        order
        for client in data
        for seed in (0, 1)
        for order in rows_of(data[client].batches(30, epochs=2, shuffle=seed))
    ]
    assert all(sorted(order) == list(range(30)) for order in orders)
    assert len(set(map(tuple, orders))) == 8


def test_every_order_is_about_as_likely():
    orders = rows_of(numbered([3])[0].batches(3, epochs=6000, shuffle=0))
    counts = collections.Counter(map(tuple, orders))
    assert len(counts) == 6
    assert all(900 < count < 1100 for count in counts.values())


@given(
    sizes=st.lists(st.integers(1, 20), min_size=1, max_size=5),
    size=st.integers(1, 24),
    options=st.fixed_dictionaries({"epochs": st.integers(0, 3)})
    | st.fixed_dictionaries({"steps": st.integers(0, 9)}),
    shuffle=st.none() | st.integers(0, 2**70),
    drop_last=st.booleans(),
    draws=st.data(),
)
def test_a_client_has_the_same_batches_in_any_cohort(
    sizes, size, options, shuffle, drop_last, draws
):
    data, options = numbered(sizes), options | {"shuffle": shuffle, "drop_last": drop_last}
    ids = draws.draw(st.lists(st.sampled_from(data.client_ids), max_size=6))
    for client, batches in zip(ids, data.select(ids).batches(size, **options), strict=True):
        rows = data[client]["row"]
        alone = ClientData.from_arrays({"row": rows}, [client] * len(rows))
        assert rows_of(batches) == rows_of(alone[client].batches(size, **options))
        assert all(0 < len(batch) <= size for batch in rows_of(batches))


def digest(total, batch):
    """Depends on the rows, their order and where the batches end."""
    rows = batch["row"]
    return (total * 31 + ((rows + 1) * (jnp.arange(rows.shape[0]) + 1)).sum()) % 1_000_003


@pytest.mark.parametrize(
    "options",
    [{"epochs": 2}, {"epochs": 2, "shuffle": 3}, {"steps": 5, "shuffle": 3, "drop_last": True}],
)
def test_a_backend_reads_each_clients_own_batches(backend, options):
    data, ids = numbered([1, 4, 11, 9]), ["2", "0", "3", "2", "1"]

    @fw.federated_computation(fw.at_clients(fw.SequenceType(data.batch_type)))
    def digests(cohort):
        return fw.sequence_reduce(cohort, 0, digest)

    expected = [0] * len(ids)
    for position, client in enumerate(ids):
        for batch in data[client].batches(4, **options):
            expected[position] = int(digest(expected[position], batch))
    assert list(digests(data.select(ids).batches(4, **options))) == expected
    assert list(digests([data[client].batches(4, **options) for client in ids])) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "batch size must be at least 1"),
        ({"size": 2.0}, "batch size must be a whole number"),
        ({"epochs": -1}, "epochs must be at least 0"),
        ({"steps": 1.5}, "steps must be a whole number"),
        ({"epochs": 2, "steps": 3}, "epochs or steps"),
        ({"shuffle": True}, "shuffle, which is a seed"),
        ({"epochs": 10**30}, "at most 536,870,912 rows"),
        ({"steps": 10**10}, "at most 536,870,912 rows"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(fw.FedweaveError, match=message):
        numbered([3]).batches(**{"size": 2} | options)
