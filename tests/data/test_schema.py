import tomllib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedweave as fw
from fedweave.data import Column, Schema

GOLDEN = """version = 1
header = ["dose", "seen on", "smoker"]

[columns]
dose = { kind = "number", missing = ["?"], decimal = "," }
"seen on" = { kind = "date", order = "dmy", first_year = 1950 }
smoker = { kind = "category", labels = ["No", "Yes"] }
"""
SCHEMA = Schema(
    {
        "dose": Column("number", ("?",), ","),
        "seen on": Column("date", order="dmy", first_year=1950),
        "smoker": Column("category", labels=("No", "Yes")),
    },
    ("dose", "seen on", "smoker"),
)


def test_version_1_is_read_and_written(tmp_path):
    (tmp_path / "schema.toml").write_text(GOLDEN)
    assert Schema.of(tmp_path / "schema.toml") == SCHEMA
    assert SCHEMA.to_toml() == GOLDEN
    assert msgspec.json.decode(msgspec.json.encode(SCHEMA), type=Schema) == SCHEMA
    assert Schema.of(msgspec.to_builtins(SCHEMA)) == SCHEMA


@given(st.text(), st.text())
def test_any_text_survives_toml_and_is_printable(name, label):
    schema = Schema({name: Column("category", labels=(label,))})
    assert Schema.of(tomllib.loads(schema.to_toml())) == schema
    assert schema.to_toml().replace("\n", "").isprintable()


def test_a_file_may_come_from_windows_but_not_be_empty(tmp_path):
    path = tmp_path / "schema.toml"
    path.write_text(GOLDEN, "utf-8-sig", newline="\r\n")
    assert Schema.of(path) == SCHEMA
    path.write_text("")
    with pytest.raises(fw.FedweaveError, match="is empty"):
        Schema.of(path)


def test_short_forms():
    declared = Schema.of({"a": "date", "b": {"decimal": ","}, "c": Column(missing=("x",))})
    assert [column.kind for column in declared.columns.values()] == ["date", "number", None]


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"x": "text"}, "column 'x'.*A kind is 'number'"),
        ({"x": {"mising": []}}, "Did you mean 'missing'"),
        ({"x": {"kind": "date", "decimal": ","}}, "decimal is for a number"),
        ({"columns": {}, "version": 2}, "reads version 1"),
        ("nowhere.toml", "Cannot read the schema nowhere.toml"),
        (["x"], "a file or a dict"),
    ],
)
def test_mistakes(declared, message):
    with pytest.raises(fw.FedweaveError, match=message):
        Schema.of(declared)
