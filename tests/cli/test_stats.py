import csv
import json
from collections import Counter

import numpy as np
import pytest

from tests.experiment.experiments import command

NAMES = ["<script>", "o'neil\"; --", "=1+1", "\x1b[2J[bold]"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(columns):
    with open("t.csv", "w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return "t.csv"


def test_the_json_equals_numpy_on_the_pooled_rows(capsys):
    rng = np.random.default_rng(0)
    large = np.where(rng.random(600) < 0.1, np.nan, rng.normal(1e9, 1, 600))
    numbers = {"large": large, "whole": rng.integers(-9, 9, 600)}
    days = np.datetime64("2024-01-01") + (np.arange(600) % 3).astype("m8[D]")
    wards = rng.choice(["east", "west", ""], 600, p=[0.3, 0.6, 0.1]).tolist()
    others = {"site": rng.choice(list("abc"), 600, p=[0.8, 0.19, 0.01]), "blank": [""] * 600}
    table = write(numbers | others | {"day": days, "ward": wards})
    assert command("stats", table, "--client", "site", "--json") == 0
    found = json.loads(capsys.readouterr().out)

    assert list(found) == ["large", "whole", "blank", "day", "ward"]
    for name, values in numbers.items():
        x = values[~np.isnan(values)]
        assert found[name] == {
            "count": len(x),
            "missing": 600 - len(x),
            "mean": pytest.approx(x.mean(), rel=1e-13),
            "std": pytest.approx(x.std(), rel=1e-6),
            "min": x.min(),
            "max": x.max(),
        }
    assert found["blank"] == {"count": 0, "missing": 600} | dict.fromkeys(
        ["mean", "std", "min", "max"]
    )
    assert [found["day"][key] for key in ("min", "mean", "max")] == list(map(str, days[:3]))
    counts = Counter(filter(None, wards))
    expected = {"count": counts.total(), "missing": wards.count(""), "distinct": 2, "top": counts}
    assert found["ward"] == expected


def test_names_and_labels_stay_text(capsys):
    table = write({NAMES[1]: NAMES, NAMES[0]: NAMES[:3] + NAMES[:1], NAMES[2]: [1, 2, 3, 6]})
    assert command("stats", table, "--client", NAMES[1]) == 0
    _, labels, numbers = capsys.readouterr().out.splitlines()
    assert labels.split(maxsplit=3)[:3] == ["<script>", "4", "0"]
    assert "3 distinct, '<script>' (2)" in labels
    assert numbers.split() == ["=1+1", "4", "0", "3", "1.87083", "1", "6"]

    assert command("stats", write({NAMES[3]: [1, 2]})) == 0
    assert capsys.readouterr().out.splitlines()[1].startswith(r"\x1b[2J[bold]  ")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("absent.csv", "absent.csv"),
        ("t.csv --client sit", "Did you mean 'site'"),
        ("t.csv --separator ab", "separator"),
        ("t.csv --schema t.csv", "t.csv"),
        ("t.csv --client site --drop dose", "no column"),
    ],
)
def test_a_mistake_exits_2(args, message, capsys):
    write({"site": "ab", "dose": [1, 2]})
    assert command("stats", *args.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err[:7]) == ("", "Error: ")
    assert message in err
