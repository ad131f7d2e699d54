"""`map`, `take` and the fingerprint, on columns in memory and on disk."""

import mmap

import numpy as np
import pytest

import fedweave as fw
from fedweave.data import ClientData, store


@pytest.fixture(params=["in memory", "on disk"])
def data(request, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(store, "MEMORY_BYTES", 0)
        monkeypatch.setattr(store, "PIECE_BYTES", 16)
    return ClientData.from_arrays({"x": np.arange(6), "word": list("uvwuvw")}, list("bacbab"))


def rows(data, name="x"):
    return {client: data[client][name].tolist() for client in data}


def test_row_order_is_client_by_client(data):
    assert data.sizes.tolist() == [2, 3, 1]
    assert data.column("x").tolist() == [1, 4, 0, 3, 5, 2]
    assert data.select(["c", "a"]).column("word").tolist() == ["w", "v", "v"]


def test_map_keeps_the_clients_and_their_order(data):
    mapped = data.select(["c", "a"]).map(lambda b: {"x": b["x"] / 2, "w": b["word"] + "!"})
    assert str(mapped.batch_type) == "<w=str[?],x=float32[?]>"
    assert list(rows(mapped).items()) == [("c", [1.0]), ("a", [0.5, 2.0])]
    assert rows(mapped, "w") == {"c": ["w!"], "a": ["v!", "v!"]}


def test_map_refuses_another_number_of_rows(data):
    with pytest.raises(fw.FedweaveError, match="was given 6 rows"):
        data.map(lambda batch: {"x": batch["x"][1:]})


def test_take_keeps_clients_that_lose_all_their_rows(data):
    taken = data.take([5, 1, 0])
    assert rows(taken) == {"a": [4, 1], "b": [], "c": [2]}
    assert rows(taken.take([2])) == {"a": [], "b": [], "c": [2]}
    assert taken.batches(1).lengths.tolist() == [2, 0, 1]
    assert rows(data.take(data.column("x") > 3)) == {"a": [4], "b": [5], "c": []}
    assert rows(data.take([]).map(lambda batch: batch)) == {"a": [], "b": [], "c": []}


def test_take_gives_rows_to_new_owners(data):
    assert rows(data.take([0, 1, 2], ["q", "p", "q"])) == {"p": [4], "q": [1, 0]}
    assert rows(data.take([0, 1], [0, 2], ids=["z", "y", "x"])) == {"x": [4], "y": [], "z": [1]}


@pytest.mark.parametrize("arguments", [([6],), ([-1],), ([0.5],), ([True],), ([0], ["a", "b"])])
def test_take_refuses_what_names_no_rows(data, arguments):
    with pytest.raises(fw.FedweaveError):
        data.take(*arguments)


def test_the_fingerprint_follows_the_content_alone(data, monkeypatch):
    others = [
        data.map(lambda b: b | {"x": b["x"] + (b["x"] == 5)}),
        data.map(lambda b: b | {"word": np.where(b["x"] == 5, "v", b["word"])}),
        data.take(range(6), list("aaabbc")),
        data.select(["a", "b"]),
    ]
    assert len({each.fingerprint for each in [data, *others]}) == 5
    monkeypatch.setattr(store, "PIECE_BYTES", 40)
    assert data.take(range(6)).fingerprint == data.fingerprint


def test_computations_read_the_rows_wherever_they_lie(data, backend):
    def total(data, step):
        @fw.federated_computation(fw.at_clients(fw.SequenceType(data.batch_type)))
        def summed(cohort):
            each = fw.federated_map(lambda s: fw.sequence_reduce(s, 0, step), cohort)
            return fw.federated_sum(each)

        return summed(data.batches(2, shuffle=0))

    numbers = data.take(range(5)).map(lambda batch: {"x": batch["x"]})
    assert total(numbers, lambda n, batch: n + batch["x"].sum()) == 13
    count = fw.python_computation(
        lambda n, batch: n + list(batch["word"]).count("u"),
        "int32",
        data.batch_type,
        result="int32",
    )
    assert total(data, count) == 2


def test_large_data_stays_on_disk_through_map_and_take(monkeypatch):
    monkeypatch.setattr(store, "MEMORY_BYTES", 1000)
    data = ClientData.from_arrays({"x": np.arange(1000)}, np.arange(1000) % 7)
    for each in [data, data.take(range(500)), data.map(lambda batch: batch)]:
        [column] = each._store.columns
        assert isinstance(column.base.base.obj, mmap.mmap)
        assert column.ctypes.data % mmap.PAGESIZE == 0
