import gzip
import struct

import numpy as np
import pytest

import fedweave as fw
from fedweave.data.formats import detection
from tests.data.published import load, rows

IMAGES = np.arange(244, 256, dtype="u1").reshape(3, 2, 2)


def encoded(array, code=0x08, shape=None):
    shape = shape or array.shape
    return struct.pack(f">2xBB{len(shape)}I", code, len(shape), *shape) + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(encoded(IMAGES)))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(encoded(np.array([7, 8, 9], "u1")))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(encoded(IMAGES[:1]))
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(encoded(np.array([-300], ">i2"), 0x0B))
    np.savez(tmp_path / "writer_ids.npz", train=[5, 10, 5], test=[1])
    return tmp_path


def test_data_with_no_clients_is_one_client(folder):
    assert detection.splits_of(folder) == ["test", "train"]
    assert rows(load(folder), "x") == {"all": IMAGES.tolist()}
    assert rows(load(folder, split="test"), "y") == {"all": [-300]}


@pytest.mark.parametrize("name", ["t10k-images.idx3-ubyte", "t10k-labels.idx1-ubyte"])
def test_a_file_stands_for_its_pair(folder, name):
    data = load(folder / name)
    assert (rows(data, "x"), rows(data, "y")) == ({"all": IMAGES[:1].tolist()}, {"all": [-300]})


def test_writers_become_clients(folder):
    for client in ("writer", "writer_ids.npz", str(folder / "writer_ids.npz")):
        assert rows(load(folder, client=client), "y") == {"10": [8], "5": [7, 9]}
    assert load(folder, client="writer", split="test").client_ids == ["1"]
    with pytest.raises(fw.FedweaveError, match=r"Beside the images are \['writer_ids.npz'\]"):
        load(folder, client="hospital")
    np.savez(folder / "writer_ids.npz", train=[1, 2])
    with pytest.raises(fw.FedweaveError, match="an owner for each of 3 images"):
        load(folder, client="writer")
    with pytest.raises(fw.FedweaveError, match="no array 'test'"):
        load(folder, client="writer", split="test")


def test_several_data_sets_in_a_folder_keep_their_names(tmp_path):
    for name in ("digits-train", "letters-train"):
        (tmp_path / f"{name}-images-idx3-ubyte").write_bytes(encoded(IMAGES))
    with pytest.raises(fw.FedweaveError, match=r"\['digits-train', 'letters-train'\]"):
        load(tmp_path)
    assert str(load(tmp_path, split="digits-train").batch_type) == "<x=int32[?,2,2]>"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encoded(IMAGES, shape=(2**32 - 1,) * 3), "but it holds 12"),
        (encoded(IMAGES, shape=(2**32 - 1, 0)), "gives the shape"),
        (encoded(IMAGES) + b"\0", "but it holds more"),
        (encoded(IMAGES[:2]), "has 2 rows, but .*labels.* 3"),
        (b"<!DOCTYPE html>", "begins with b'<!DO'"),
    ],
)
def test_a_lying_file_is_refused(folder, content, message):
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
    with pytest.raises(fw.FedweaveError, match=message):
        load(folder)
