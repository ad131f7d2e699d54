import lzma

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedweave as fw
from fedweave.data import store
from fedweave.data.formats import detection, tf_examples, tff_sqlite
from tests.data.published import ROOT, example, field, load, rows, write_sqlite

WRITTEN_BY_TFF = (ROOT / "tests/vectors/clients.sqlite").read_bytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("o'neil? #1 %20.sqlite", WRITTEN_BY_TFF),
        ("a.sqlite.lzma", lzma.compress(WRITTEN_BY_TFF, lzma.FORMAT_ALONE, preset=0)),
        ("a.sqlite.lzma", lzma.compress(WRITTEN_BY_TFF, lzma.FORMAT_XZ, preset=0)),
    ],
    ids=["plain", "lzma", "xz"],
)
def test_a_database_written_by_tff(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content)
    data = load(path)
    assert str(data.batch_type) == "<label=int64[?],pixels=float32[?,4],word=str[?]>"
    assert rows(data, "label") == {"007": [2**40], "o'neil": [3, -1]}
    assert rows(data, "word") == {"007": [""], "o'neil": ["tea", "café"]}
    assert data["o'neil"]["pixels"].tolist() == [[0.5, 1, 0, 0.25], [1, 1, 0, 0]]
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], content)


def test_mixed_rows_are_grouped_and_a_late_large_integer_widens_its_column(tmp_path, monkeypatch):
    monkeypatch.setattr(tff_sqlite, "_PART_BYTES", 50)
    monkeypatch.setattr(store, "MEMORY_BYTES", 1)
    examples = [("train", "bca"[k % 3], {"n": [k], "small": [k]}) for k in range(12)]
    examples += [("train", "c", {"small": [0], "n": [-(2**63)]}), ("test", "z", {"n": [1]})]
    path = write_sqlite(
        tmp_path / "a.db", examples, "INSERT INTO client_metadata VALUES ('d', 'train', 0)"
    )
    assert detection.splits_of(path) == ["test", "train"]
    data = load(path)
    assert str(data.batch_type) == "<n=int64[?],small=int32[?]>"
    expected = {"a": [2, 5, 8, 11], "b": [0, 3, 6, 9], "c": [1, 4, 7, 10, -(2**63)], "d": []}
    assert rows(data, "n") == expected
    assert rows(load(path, split="test"), "n") == {"z": [1]}


@settings(max_examples=40)
@given(st.data(), st.integers(1, 4), st.integers(0, 3))
def test_decoding_undoes_encoding(data, count, width):
    items = {
        "i": st.integers(-(2**63), 2**63 - 1),
        "f": st.floats(width=32, allow_nan=False),
        "é": st.text(max_size=3).map(str.encode),
    }
    row = st.fixed_dictionaries(
        {k: st.lists(v, min_size=width, max_size=width) for k, v in items.items()}
    )
    examples = data.draw(st.lists(row, min_size=count, max_size=count))
    unknown = b"\x10\xff\x01" + b"\x19" + b"\xff" * 8 + field(9, b"later")
    blobs = [
        example(dict(data.draw(st.permutations(list(e.items())))), data.draw(st.booleans()))
        + unknown
        for e in examples
    ]
    columns = tf_examples.decode(blobs, str, 0)
    for name in items:
        expected = [[v.decode() if name == "é" else v for v in e[name]] for e in examples]
        assert np.reshape(columns[name], (count, width)).tolist() == expected


GOOD = {"n": [1], "t": [b"a"]}


def holding(feature):
    return field(1, field(1, field(1, b"n") + field(2, feature)))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"n": [1, 2], "t": [b"a"]}, "'n' has 2 values here, but 1"),
        ({"n": [1.5], "t": [b"a"]}, "'n' should hold integers"),
        ({"n": [1]}, "needs the feature 't'"),
        ({"n": [1], "t": [b"\xff\xd8"]}, "'t' is not UTF-8"),
        (example(GOOD)[:-1], "not a tf.train.Example"),
        (b"\x0a" + b"\xff" * 9 + b"\x01", "not a tf.train.Example"),
        (b"", "no features"),
        (holding(field(3, field(1, b"\x80"))), "cut short"),
        (field(1, field(1, field(2, b""))), "no name"),
    ],
)
def test_a_bad_example_is_named(tmp_path, second, message):
    examples = [("train", "a", GOOD), ("train", "o'neil", GOOD), ("train", "o'neil", second)]
    with pytest.raises(fw.FedweaveError, match=f'example 1 of client "o\'neil".*{message}'):
        load(write_sqlite(tmp_path / "a.sqlite", examples))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("UPDATE client_metadata SET num_examples = 1e12", "should have 1,000,000,000,000"),
        ("DROP TABLE client_metadata", r"Expected TFF's tables.*\['examples'\]"),
        ("DROP TABLE examples; CREATE VIEW examples AS SELECT 1", "Expected TFF's tables"),
        ("DELETE FROM client_metadata; DELETE FROM examples", "no examples"),
        ("UPDATE examples SET client_id = NULL", "client_id is NULL"),
    ],
)
def test_a_bad_database_is_refused(tmp_path, script, message):
    with pytest.raises(fw.FedweaveError, match=message):
        load(write_sqlite(tmp_path / "a.sqlite", [("train", "a", GOOD)], script))
