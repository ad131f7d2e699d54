import itertools
import json
import statistics

import pytest

from fedweave.cli import main
from fedweave.cli.digits import ROUNDS, Digits


def run(*args):
    with pytest.raises(SystemExit) as caught:
        main([str(arg) for arg in args])
    return caught.value.code


def test_five_seeds_average_94_percent(tmp_path, capsys):
    finals = []
    for seed in range(5):
        out = tmp_path / "[bold]runs" / f"[/{seed}]"
        assert run("demo", "--seed", seed, "--out", out) == 0
        rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        assert [row["round"] for row in rows] == list(range(1, ROUNDS + 1))
        assert rows[-1]["loss"] < rows[0]["loss"] / 5
        finals.append(rows[-1]["test_accuracy"])
        printed = capsys.readouterr().out
        assert f"359 held-out images: {finals[-1]:.1%}" in printed
        assert str(out) in printed
    assert statistics.mean(finals) >= 0.94
    assert len(set(finals)) > 1
    assert list(itertools.islice(Digits(4).rounds(), 3)) == rows[:3]


def test_clients_are_uneven_and_hold_no_held_out_image():
    digits = Digits(0)
    sizes = [len(digits.train[client]) for client in digits.train]
    assert sum(sizes) + len(digits.test["held out"]) == 1797
    assert max(sizes) > 5 * min(sizes)
    seen = {image.tobytes() for client in digits.train for image in digits.train[client]["x"]}
    assert seen.isdisjoint(image.tobytes() for image in digits.test["held out"]["x"])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--out", "."], ". already exists"),
        (["--out", "metrics.jsonl"], "metrics.jsonl already exists"),
        (["--out", "metrics.jsonl/[/red]"], "Not a directory: 'metrics.jsonl/[/red]'"),
        (["--seed", "one"], "--seed"),
        (["--seed", "-1"], "--seed"),
        (["--rounds", "3"], "No such option"),
    ],
)
def test_a_mistake_exits_2_and_loses_nothing(args, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (earlier := tmp_path / "metrics.jsonl").write_text("an earlier run")
    assert run("demo", *args) == 2
    assert message in capsys.readouterr().err
    assert earlier.read_text() == "an earlier run"
