import json

import pytest

import fedweave as fw
from fedweave.data import store
from fedweave.data.formats import detection
from tests.data.published import load, rows


def write(path, encoding="utf-8", extra=(), **users):
    data = {user: {"x": x, "y": y} for user, (x, y) in users.items()}
    whole = {"users": list(users), "num_samples": [99] * len(users), "user_data": data}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(whole | dict(extra), ensure_ascii=False, indent=1), encoding)
    return path


@pytest.mark.parametrize("memory", [1, store.MEMORY_BYTES])
def test_rows_are_counted_and_whole_labels_are_integers(tmp_path, monkeypatch, memory):
    monkeypatch.setattr(store, "MEMORY_BYTES", memory)
    users = {"b": ([[0.5, 1]], [4.0]), "007": ([[1, 2], [3, 4]], [0.0, 1]), "none": ([], [])}
    data = load(write(tmp_path / "a.json", **users))
    assert str(data.batch_type) == "<x=float32[?,2],y=int32[?]>"
    assert rows(data, "x") == {"007": [[1, 2], [3, 4]], "b": [[0.5, 1]], "none": []}
    assert rows(data, "y") == {"007": [0, 1], "b": [4], "none": []}


def test_one_fraction_makes_all_labels_floats(tmp_path):
    path = write(tmp_path / "a.json", a=([1], [2.0]), b=([1], [2.5]))
    assert rows(load(path), "y") == {"a": [2.0], "b": [2.5]}
    whole = load(write(path, a=([1], [2.0])), dtypes={"y": "float32"})
    assert str(whole.batch_type) == "<x=int32[?],y=float32[?]>"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_stays_text(tmp_path, encoding):
    path = write(tmp_path / "A.JSON", encoding, x=([["007", "café"], ["1", ""]], ["1", " "]))
    assert rows(load(path), "x") == {"x": [["007", "café"], ["1", ""]]}
    assert rows(load(path), "y") == {"x": ["1", " "]}


def test_numbers_in_quotes_are_ambiguous_until_a_dtype_is_given(tmp_path):
    path = write(tmp_path / "a.json", a=(["0.5", "007"], ["1", "4.0"]))
    with pytest.raises(fw.FedweaveError, match="number in quotes"):
        load(path)
    assert rows(load(path, dtypes={"x": "str"}), "x") == {"a": ["0.5", "007"]}
    data = load(path, dtypes={"x": "float32", "y": "int32"})
    assert (rows(data, "x"), rows(data, "y")) == ({"a": [0.5, 7]}, {"a": [1, 4]})


def test_a_listed_user_may_spell_its_accent_another_way(tmp_path):
    path = write(tmp_path / "a.json", extra={"users": ["cafe\u0301"]}, café=([1], [1]))
    assert load(path).client_ids == ["café"]


def test_splits_are_folders_whose_files_and_users_may_differ(tmp_path):
    write(tmp_path / "Train/0.json", b=([1], [1]))
    write(tmp_path / "Train/1.json", a=([2], [2]))
    write(tmp_path / "test/0.json", c=([3], [3]))
    (tmp_path / "Train/._0.json").write_bytes(b"\0\5")
    assert detection.splits_of(tmp_path) == ["test", "train"]
    assert rows(load(tmp_path), "y") == rows(load(tmp_path / "Train"), "y") == {"a": [2], "b": [1]}
    assert rows(load(tmp_path, split="test"), "y") == {"c": [3]}


def test_train_and_test_files_in_one_folder_are_not_mixed(tmp_path):
    write(tmp_path / "all_data_0_train_9.json", a=([1], [1]))
    write(tmp_path / "all_data_0_test_9.json", b=([2], [2]))
    assert (load(tmp_path).client_ids, load(tmp_path, split="test").client_ids) == (["a"], ["b"])


def test_a_user_in_two_files_is_refused(tmp_path):
    write(tmp_path / "0.json", a=([1], [1]))
    write(tmp_path / "0 (copy).json", a=([1], [1]))
    with pytest.raises(fw.FedweaveError, match=r"'a' is in both .*copy.* and .*0\.json"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("users", "message"),
    [
        ({"a": ([1, 2], [1])}, "2 rows of x, but 1 of y"),
        ({"a": ([[1], [1, 2]], [1, 1])}, r"x of user 'a'.*Row 1 is \[1, 2\]"),
        ({"a": ([1, "2"], [1, 1])}, "Row 1 is '2'"),
        ({"a": ([1, 2], [1, None])}, "y of user 'a'.*Row 1 is None"),
        ({"a": ([10**30], [1])}, "Row 0 is 1000"),
        ({"a": (1, [1])}, "expected a list of rows"),
        ({"a": ([[1]], [1]), "b": ([[1, 2]], [1])}, r"user 'b' has <x=number\[2\],y=number>"),
        ({"a": ([1], [1]), "b": ([1], ["1"])}, "user 'b' has <x=number,y=text>"),
        ({"a": ([1], [1]), "extra": {"users": ["a", "b"]}}, "lists 'b'"),
        ({"extra": {"user_data": {"a": {"X": [1], "Y": [1]}}}}, "User 'a': expected"),
        ({"extra": {"user_data": []}}, "Expected LEAF's"),
        ({"a": ([], [])}, "no examples"),
    ],
)
def test_bad_content_is_named(tmp_path, users, message):
    with pytest.raises(fw.FedweaveError, match=message):
        load(write(tmp_path / "a.json", **users))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"user_data": {"a": {"x": [1], "y": [1]}, "a": {"x": [], "y": []}}}', "appears twice"),
        ('{"users": ' + "[" * 100_000, "damaged"),
        ('{"users": ["a",]}', "line 1 column"),
        ('// mine\n{"users": []}', "not LEAF JSON.*line 1 column 1"),
    ],
    ids=["repeated", "deep", "comma", "comment"],
)
def test_bad_json_is_refused(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(fw.FedweaveError, match=message):
        load(tmp_path / "a.json")
