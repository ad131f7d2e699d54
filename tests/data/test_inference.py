"""What a column's cells mean, and where the reader must stop and ask."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedweave as fw
from fedweave.data import Column, load
from fedweave.data.tables import spellings
from tests.data.tables import contents, write


@pytest.fixture
def read(tmp_path):
    def read(cells, **declared):
        text = "c;x\n" + "".join(f"a;{cell}\n" for cell in cells.split("|"))
        return load(write(tmp_path / "t.csv", text), "c", schema={"x": declared}, dtypes="float64")

    return read


@pytest.mark.parametrize(
    ("cells", "declared", "values"),
    [
        ("1.234|2.5|.5|3e-005|+7.", {}, [1.234, 2.5, 0.5, 3e-5, 7]),
        ("1,234|2,5|1.000|1.234,5|1 234,5", {}, [1.234, 2.5, 1000, 1234.5, 1234.5]),
        ("1,234|1,234,567|12,34,567|1'234.5", {}, [1234, 1234567, 1234567, 1234.5]),
        ("1.234|1.234.567", {}, [1234, 1234567]),
        ("0,125|1234,125", {}, [0.125, 1234.125]),
        ("2.5|2,5", {}, [2.5, 2.5]),
        ("1.234", {"decimal": ","}, [1234]),
        ("\u22123|(4.5)|5-|\uff11\uff12", {}, [-3, -4.5, -5, 12]),
        ("1|?|n/a|NaN|-| |NULL", {}, [1, *[None] * 6]),
        ("1|-999.0|Unknown", {"missing": [-999, "unknown"]}, [1, None, None]),
        ("5|1", {"missing": [1]}, [5, None]),
        ("13/01/1970|01/02/1970|1970-01-03", {}, [12, 31, 2]),
        ("1/13/1970|1/2/1970", {}, [12, 1]),
        ("01.01.1970|02.02.1970", {}, [0, 32]),
        ("2 Jan 1970|January 3rd, 1970|04-JAN-1970|1970/1/5|NA", {}, [1, 2, 3, 4, None]),
        ("1970-01-02 12:00:00|1970-01-02T14:00+02:00|1970-01-02 6:00 PM", {}, [1.5, 1.5, 1.75]),
        ("01/02/70|01/01/69", {"order": "mdy", "first_year": 1950}, [1, -365]),
        (
            "1970-01-02|0|1900-01-01",
            {"kind": "date", "missing": [0, "1900-01-01"]},
            [1, None, None],
        ),
        ("1970-01-02|1970-01-03|-9", {"missing": [-9]}, [1, 2, None]),
        ("Yes| yes|Yes|NO|N/A||None", {}, ["Yes", "Yes", "Yes", "NO", "", "", "None"]),
        (
            "3.0|3|3,00|007|7|0.50|.5",
            {"kind": "category"},
            ["3", "3", "3", "007", "7", "0.5", "0.5"],
        ),
        ("Aa|AA|NA|b", {"labels": ["Aa", "AA", "NA", "B"]}, ["Aa", "AA", "NA", "B"]),
        ("don't|Don\u2019t|don't", {}, ["don't"] * 3),
        ("low|high|3", {}, ["low", "high", "3"]),
    ],
)
def test_values(cells, declared, values, read):
    data = read(cells, **declared)
    assert contents(data)[1]["x"] == values


@pytest.mark.parametrize(
    ("cells", "declared", "line", "message"),
    [
        ("5|1.234", {}, 3, """'1.234' may be 1.234 or 1234. Declare { decimal = "." }"""),
        ("5|7,250", {}, 3, "'7,250' may be 7250 or 7.25"),
        ("2.5|1.234|2,5", {}, 4, """'2,5' needs decimal = ",", but '2.5'"""),
        ("1,234|2,5", {"decimal": "."}, 3, "but the schema says"),
        ("1|2|abou 3", {}, 4, 'is not a number. Correct it, or declare { missing = ["abou 3"] }'),
        ("1|2|1_000", {}, 4, "is not a number"),
        ("1|2|inf", {}, 4, "is not a number"),
        ("1|2|1e999", {}, 4, "is not a number"),
        ("1|2|10²", {}, 4, "is not a number"),
        ("$5|$6.50", {}, 2, "is a number with a unit"),
        ("low|high", {"kind": "number"}, 2, "is not a number"),
        ("01/01/2024|01/02/2024", {}, 3, 'day or its month first. Declare { order = "dmy" }'),
        ("13/01/2024|01/13/2024", {}, 3, """needs order = "mdy", but '13/01/2024'"""),
        ("13/01/24", {}, 2, "has a year of two digits"),
        ("2024-01-01|2023-02-29", {}, 3, "is not a date"),
        ("2024-01-01|2024-01-02|soon", {}, 4, "is not a date"),
        ("2024-01-01 00:00:00|2024-13-01 00:00:00", {}, 3, "is not a date"),
    ],
)
def test_doubt_stops_with_the_place_and_the_mend(cells, declared, line, message, read):
    with pytest.raises(fw.FedweaveError, match=f"line {line}, column 'x': .*{re.escape(message)}"):
        read(cells, **declared)


def test_a_draft_says_what_it_found_and_no_more(read):
    assert read("1,5|?").schema.columns == {"x": Column("number", ("?",), ",")}
    assert read("1|2").schema.columns == {"x": Column("number")}
    assert read("13/1/2024").schema.columns == {"x": Column("date", order="dmy")}
    assert read("b|a|NA").schema.columns == {"x": Column("category", ("NA",), labels=("a", "b"))}


def test_other_columns_and_the_separator_are_evidence(tmp_path):
    path = write(tmp_path / "t.csv", "x;y;from;to\n1.250;2,5;01/02/1970;13/02/1970\n")
    assert contents(load(path))[1] == {"x": [1250], "y": [2.5], "from": [31], "to": [43]}
    assert contents(load(write(path, "x,y\n1.250,2\n")))[1]["x"] == [1.25]
    with pytest.raises(fw.FedweaveError, match=r"may be 1250 or 1\.25"):
        load(write(path, 'x,y\n"1,250",2\n'))


def test_a_number_that_float32_cannot_hold_is_refused(tmp_path):
    with pytest.raises(fw.FedweaveError, match=r"line 3.*'1e39' cannot be read as float32"):
        load(write(tmp_path / "t.csv", "x\n1\n1e39\n"))


@given(st.data(), st.sampled_from(list(spellings.ALIKE)))
def test_an_example_shows_the_same_marks_as_the_texts_that_it_stands_for(data, example):
    def evidence(text):
        found = spellings.readings(text)
        return set(found), len(set(found.values()))

    text = data.draw(st.from_regex(spellings.ALIKE[example], fullmatch=True))
    assert evidence(text) == evidence(example)
