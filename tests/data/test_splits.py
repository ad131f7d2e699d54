import numpy as np
import pytest

import fedweave as fw
from fedweave.data.splits import held_out_by_hash, split_clients, split_ids_by_hash, split_rows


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


def test_by_hash_removing_a_client_that_trains_moves_no_other():
    for ids, test in ([f"c{k}" for k in range(100)], 0.2), (list("abcd"), 1e-9):
        train, held = split_ids_by_hash(ids, test, seed=0)
        assert abs(len(held) - max(test * len(ids), 1)) <= test * 50
        for gone in train:
            rest = [name for name in ids if name != gone]
            assert split_ids_by_hash(rest, test, seed=0)[1] == held
    ids = [f"c{k}" for k in range(1000)]
    first, second = ({*split_ids_by_hash(ids, 0.5, seed)[1]} for seed in (0, 1))
    assert len(first & second) == pytest.approx(250, abs=40)
    with pytest.raises(ValueError, match="none would train"):
        split_ids_by_hash(["a", "b"], 1 - 1e-9, seed=0)


def test_by_hash_a_rows_side_depends_on_its_own_values_alone():
    def held(columns, owners, names=("pixels", "ward"), seed=0):
        data = fw.data.ClientData.from_arrays(columns | {"row": np.arange(len(owners))}, owners)
        return held_out_by_hash(data, names, 0.25, seed)[np.argsort(data.column("row"))]

    rng = np.random.default_rng(0)
    pixels = rng.choice([0.0, 1.0, 2.0, np.nan], (2000, 2, 4))
    wards = rng.choice(["east", "west", "3", ""], 2000).astype(object)
    columns = {"pixels": pixels, "ward": wards}
    first = held(columns, np.arange(2000) % 7)
    assert first.mean() == pytest.approx(0.25, abs=0.03)
    assert (held(columns, np.arange(2000) % 7, seed=1) != first).mean() > 0.3
    assert (held(columns | {"pixels": pixels[:, ::-1]}, ["a"] * 2000) != first).mean() > 0.3

    some = rng.permutation(2000)[:1500]
    spelled = np.array([ward.upper().replace("3", "3.0") for ward in wards[some]], object)
    signed = np.where(pixels[some] > 0, pixels[some], -pixels[some])  # -0, and another NaN
    again = held({"ward": spelled, "pixels": signed}, ["a"] * 1500, ("ward", "pixels"))
    assert again.tolist() == first[some].tolist()
