import sys

import h5py
import numpy as np
import pytest

import fedweave as fw
from fedweave.data import store
from fedweave.data.formats import detection
from tests.data.published import load, rows


def write(path, **clients):
    with h5py.File(path, "w") as file:
        for client, features in clients.items():
            group = file.require_group("examples").create_group(client)
            for name, value in features.items():
                if callable(value):
                    value(group, name)
                else:
                    group[name] = value
    return path


def test_clients_are_read_in_parts_with_their_text(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PIECE_BYTES", 1)
    monkeypatch.setattr(store, "MEMORY_BYTES", 1)
    clients = {
        "o'neil": {
            "n": lambda group, name: group.create_dataset(name, data=[1, 2**40], compression=4),
            "word": ["tea", "café"],
            "x": np.ones((2, 2, 3), ">f8"),
        },
        "007": {"n": [3], "word": np.array(["é".encode()]), "x": np.zeros((1, 2, 3))},
        "empty": {"n": [], "word": [], "x": []},
        "bare": {},
    }
    data = load(write(tmp_path / "a.h5", **clients))
    assert str(data.batch_type) == "<n=int64[?],word=str[?],x=float32[?,2,3]>"
    assert rows(data, "n") == {"007": [3], "bare": [], "empty": [], "o'neil": [1, 2**40]}
    assert data.column("word").tolist() == ["é", "tea", "café"]
    assert data.column("x").sum(axis=(1, 2)).tolist() == [0, 6, 6]


def test_a_folder_has_a_file_for_each_split(tmp_path):
    write(tmp_path / "fed_emnist_train.h5", a={"n": [1]})
    write(tmp_path / "fed_emnist_test.h5", b={"n": [2]})
    assert detection.splits_of(tmp_path) == ["test", "train"]
    assert rows(load(tmp_path), "n") == {"a": [1]}
    assert rows(load(tmp_path, split="test"), "n") == {"b": [2]}


def unwritten(**options):
    return lambda group, name: group.create_dataset(name, (10**6, 10**6), "f4", **options)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"x": [1, 2], "y": [1]}, "Client 'a': expected arrays with a row for each"),
        ({"x": 1}, "Client 'a': expected arrays"),
        ({"x": h5py.Empty("f4")}, "Client 'a': expected arrays"),
        ({"x": unwritten()}, "does not hold its values"),
        ({"x": unwritten(chunks=(10, 10))}, "does not hold its values"),
        ({"x": unwritten(external="other.bin")}, "does not hold its values"),
        ({"x": h5py.ExternalLink("other.h5", "examples/a/x")}, "no dataset 'x' of its own"),
        ({"x": np.zeros(2, "i4,f4")}, "expected numbers or text"),
    ],
)
def test_bad_content_is_named(tmp_path, features, message):
    write(tmp_path / "other.h5", a={"x": [1]})
    with pytest.raises(fw.FedweaveError, match=message):
        load(write(tmp_path / "a.h5", a=features))


def test_another_kind_of_hdf5_is_refused(tmp_path):
    with pytest.raises(fw.FedweaveError, match="no group 'examples'"):
        load(write(tmp_path / "weights.h5"))


def test_the_missing_package_is_named(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", a={"n": [1]})
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(fw.FedweaveError, match="pip install 'h5py>="):
        load(path)
