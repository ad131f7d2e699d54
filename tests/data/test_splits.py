import numpy as np
import pytest

import fedweave as fw
from fedweave.data.splits import split_clients, split_rows


def sized(*sizes, **columns):
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return fw.data.ClientData.from_arrays({"row": np.arange(len(owners)), **columns}, owners)


def test_each_client_gives_its_share_but_never_its_last_row():
    data = sized(10, 50, 1)
    train, test = split_rows(data)
    assert train.client_ids == test.client_ids == data.client_ids
    assert (train.sizes.tolist(), test.sizes.tolist()) == ([8, 40, 1], [2, 10, 0])
    assert sorted([*train.column("row"), *test.column("row")]) == list(range(61))
    assert split_rows(data, 0.999)[0].sizes.tolist() == [1, 1, 1]
    assert split_rows(data, 1e-9)[1].sizes.sum() == 1


def test_small_clients_give_the_share_between_them():
    assert split_rows(sized(*[2] * 100), 0.25)[1].sizes.sum() == 50


def test_a_selection_keeps_its_order():
    train, test = split_rows(sized(5, 10, 20).select([2, 0]))
    assert (test.client_ids, test.sizes.tolist()) == (["2", "0"], [4, 1])
    assert set(train[0]["row"]) < set(range(5))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [int, str])
def test_a_patient_seen_at_several_clients_stays_on_one_side(seed, kind):
    patient = np.random.default_rng(seed).permutation(np.arange(300) % 100).astype(kind)
    data = sized(100, 150, 50, patient=patient)
    for group in ("patient", patient):
        train, test = split_rows(data, group=group, seed=seed)
        assert not set(train.column("patient")) & set(test.column("patient"))
        assert (train.sizes.sum(), test.sizes.sum()) == (240, 60)
        assert test.sizes.min() > 0


def test_clients_are_held_out_whole():
    data = sized(*range(1, 11))
    train, test = split_clients(data, 0.3)
    assert (len(test), sorted(train.client_ids + test.client_ids)) == (3, data.client_ids)
    assert [len(test[c]) for c in test] == [len(data[c]) for c in test]
    assert [len(split_clients(data, share)[1]) for share in (0.001, 0.999)] == [1, 9]


@pytest.mark.parametrize("split", [split_rows, split_clients])
def test_the_seed_decides(split):
    first, again, other = (split(sized(*[5] * 20), seed=s)[1].fingerprint for s in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: split_rows(sized(1, 1)), "second row.*Split by client"),
        (lambda: split_rows(sized(2, 2), group=[1, 1, 2, 2]), "second group"),
        (lambda: split_rows(sized(4), group=[1, 2]), "one value for each of 4 rows"),
        (lambda: split_rows(sized(4), 20), r"test must lie in \(0, 1\)"),
        (lambda: split_clients(sized(4)), "needs two clients"),
        (lambda: split_clients(["a", "b"]), "Expected a ClientData"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(fw.FedweaveError, match=message):
        call()
