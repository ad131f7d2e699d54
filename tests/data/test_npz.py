import zipfile

import numpy as np
import pytest

import fedweave as fw
from fedweave.data.formats import detection
from tests.data.published import load, rows


def write(folder, **arrays):
    np.savez_compressed(folder / "a.npz", **arrays)
    return folder / "a.npz"


def test_arrays_are_columns_and_one_may_name_the_clients(tmp_path):
    x = np.asfortranarray([[1.0, 2], [3, 4], [5, 6]])
    path = write(tmp_path, x=x, test_score=[1, 2, 3], site=[b"b", b"007", b"b"])
    assert rows(load(path), "site") == {"all": ["b", "007", "b"]}
    data = load(path, client="site")
    assert str(data.batch_type) == "<test_score=int32[?],x=float32[?,2]>"
    assert rows(data, "x") == {"007": [[3, 4]], "b": [[1, 2], [5, 6]]}
    with pytest.raises(fw.FedweaveError, match=r"no array 'Site'.*'site'"):
        load(path, client="Site")


@pytest.mark.parametrize("form", ["{column}_{split}", "{split}_{column}"])
def test_names_may_hold_the_split(tmp_path, form):
    columns = {"train": {"x": [1, 2], "y": [3, 4]}, "test": {"x": [5], "y": [6]}}
    arrays = {form.format(split=s, column=c): v for s in columns for c, v in columns[s].items()}
    path = write(tmp_path, **arrays)
    assert detection.splits_of(path) == ["test", "train"]
    assert rows(load(path), "y") == {"all": [3, 4]}
    assert rows(load(path, split="test", client="y"), "x") == {"6": [5]}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    with pytest.raises(fw.FedweaveError, match="'x' holds pickled objects"):
        load(write(tmp_path, x=np.array([Trap(tmp_path / "sprung")])))
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("arrays", [{"x": [1, 2], "y": [1]}, {"x": 1}, {"x": []}, {}])
def test_every_array_needs_a_row_for_each_example(tmp_path, arrays):
    with pytest.raises(fw.FedweaveError, match="a row for each example"):
        load(write(tmp_path, **arrays))


@pytest.mark.parametrize("shape", [(10**12,), (10**12, 0)])
def test_a_header_that_claims_too_much_is_refused(tmp_path, shape):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as file, file.open("x.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(fw.FedweaveError, match="'x' claims the shape"):
        load(tmp_path / "a.npz")
