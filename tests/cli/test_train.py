import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import tomli_w

from tests.experiment.experiments import DATA, PUBLIC, command, make_project

TABLE = "train", "visits.csv", "--client", "site", "--target", "sick"
QUICK = "--set", "training.baselines=false"
OWN = {
    "data": DATA | {"drop": ["sick"]},
    "model": {"function": "mine.py:on_columns", "inputs": "columns"},
    "training": {"baselines": False},
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(tmp_path))
    return tmp_path


def history(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def stored(run, name):
    return (json if name.endswith("json") else tomllib).loads(Path(run, name).read_text())


def save(**tables):
    Path("e.toml").write_text(tomli_w.dumps(tables))
    return "e.toml"


def test_a_table_trains_and_its_config_repeats_the_run_from_anywhere(project, monkeypatch, capsys):
    Path("runs/visits-1").mkdir(parents=True)
    assert command(*TABLE, "--rounds", 12) == 0
    said, run = capsys.readouterr().out, project / "runs/visits-2"
    assert history(run)[-1]["test_accuracy"] > 0.85
    assert f"accuracy {history(run)[-1]['test_accuracy']:.4g}" in said
    assert "Classification of 'sick'" in said
    assert "Report: runs/visits-2/report.html" in said
    assert stored(run, "summary.json")["details"]["baselines"]

    monkeypatch.chdir("runs")
    assert command("train", run / "config.toml", "--out", "again", *QUICK) == 0
    assert not stored("again", "summary.json")["details"].get("baselines")
    assert command("train", "again/config.toml", "--out", "again") == 2
    assert "holds an earlier run" in capsys.readouterr().err
    assert history("again") == history(run)


def test_ctrl_c_says_how_to_resume_and_only_the_rounds_may_change(capsys):
    file = save(**OWN, rounds=4, sampler={"function": "mine.py:in_turn", "stop_at": 3})
    assert command("train", file, "--out", "my run") == 130
    advice = shlex.split(capsys.readouterr().err.partition("run: fedweave ")[2])
    assert len(history("my run")) == 2
    Path("go on").touch()
    rows = Path("visits.csv").read_text()
    Path("visits.csv").write_text(rows + "s1,30,0.5,yes\n")
    assert command(*advice) == 2
    assert re.search(r"the data had \d+ .* rows, and now has", capsys.readouterr().err)
    Path("visits.csv").write_text(rows)
    assert command(*advice, "--set", "training.batch_size=5") == 2
    assert "run: training.batch_size was 32, and is now 5. Only" in capsys.readouterr().err
    Path("visits.csv").rename("moved.csv")
    assert command(*advice, "--set", "data.path=moved.csv", "--rounds", 5) == 0
    assert [row["round"] for row in history("my run")] == [1, 2, 3, 4, 5]


def test_more_rounds_keep_the_calibrated_noise_and_state_the_greater_epsilon(capsys):
    privacy, sampler = {"clip": 0.5, "epsilon": 0.2}, {"name": "poisson", "rate": 0.5}
    file = save(**OWN | {"data": OWN["data"] | PUBLIC}, privacy=privacy, sampler=sampler)

    def private(*args):
        assert command("train", *args) == 0
        return capsys.readouterr(), stored("run", "summary.json")["privacy"]

    first, spent = private(file, "--out", "run", "--rounds", 2)
    assert 0.19 < spent["epsilon"] <= 0.2
    assert not spent["simulated"]
    assert "secret Poisson" in spent["statement"]
    assert re.findall("Warning: ([^:]*)", first.err) == ["The noise will drown the signal"]
    assert "seed" not in stored("run", "config.toml")

    second, spent = private(file, "--out", "run", "--resume", "--rounds", 4)
    assert spent["epsilon"] > 0.25
    assert f"Privacy spent: {spent['statement']}" in second.out
    assert "The noise is set for 2 rounds, so 4 spend more" in second.err
    assert len(set(re.findall(r"Noise multiplier: \S+", first.out + second.out))) == 1
    assert stored("run", "config.toml")["privacy"]["rounds"] == 2
    for line in re.findall(r".*epsilon \d.*", first.out + second.out + second.err):
        assert re.search("delta 1e-06.*one whole client.*Trusted: the coordinator", line)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("absent.toml", "Cannot read .*absent.toml"),
        ("absent.csv --target y", "there is no .*absent.csv"),
        ("visits.csv --client site", "Name the target"),
        ("visits.csv --target sik", "Did you mean 'sick'"),
        ("visits.csv --target sick --resume", "Say which run to resume"),
        ("visits.csv --target sick --resume --out none", "no run to resume"),
        ("visits.csv --target sick --out .", "already exists"),
        (
            "e.toml --set model.function=mine.py:broken",
            r"ZeroDivision.*\n.*mine.py:\d+: return 1 /",
        ),
        ("e.toml --set model.function=mine.py:broken_loss", r"(?s)nothing.*mine.py:\d+: return fw"),
        ("e.toml --set model.function=bad.py:f", r"SyntaxError.*\n.*bad.py:2: def f\(:"),
        ("e.toml --set training.warm_start=mine.py", "mine.py"),
        ("e.toml --set '\"\\u001b[2J\"=1'", r"no key \\x1b\[2J"),
    ],
)
def test_a_mistake_exits_2_and_leaves_no_run(args, message, capsys):
    save(**OWN)
    Path("bad.py").write_text("import math\ndef f(:\n")
    assert command("train", *shlex.split(args)) == 2
    assert re.search(message, capsys.readouterr().err)
    assert list(Path().glob("runs/*")) == []


def test_users_text_stays_text(capsys):
    name = "[bold]\x1b[2J<script>=1+1"
    Path("visits.csv").write_text(Path("visits.csv").read_text().replace("sick", name))
    out = "[red]\x1b[31m"
    assert command("train", save(**OWN | {"data": DATA}), "--rounds", 1, "--out", out) == 0
    said = "".join(capsys.readouterr())
    assert r"'[bold]\x1b[2J<script>=1+1'" in said
    assert r"Run folder: [red]\x1b[31m" in said
    assert "\x1b" not in said


def test_the_example_learns():
    example = Path(__file__).parents[2] / "examples/digits.toml"
    assert command("train", example, "--rounds", 20, "--out", "run") == 0
    assert history("run")[-1]["test_accuracy"] > 0.8
    assert stored("run", "summary.json")["secure"]
