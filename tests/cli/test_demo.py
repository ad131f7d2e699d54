import json
import statistics
from pathlib import Path

import pytest

import fedweave as fw
from fedweave.cli.demo import EXPERIMENT
from fedweave.experiment import runner
from fedweave.experiment.config import file
from tests.experiment.experiments import command


def test_five_seeds_average_94_percent(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("runs/demo-1").mkdir(parents=True)
    assert command("demo", "--seed", 4) == 0
    out = Path("runs/demo-2")
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row["round"] for row in rows] == list(range(1, 101))
    assert rows[-1]["loss"] < rows[0]["loss"] / 5
    assert {"model.safetensors", "report.html", "checkpoints"} < {f.name for f in out.iterdir()}
    finals, printed = [rows[-1]["test_accuracy"]], capsys.readouterr().out
    assert f"accuracy {finals[0]:.4g}" in printed
    assert str(out / "report.html") in printed
    for seed in range(4):
        overrides = {"seed": seed, "training.evaluate_every": 100}
        result = fw.experiment.run(out / "config.toml", overrides=overrides, progress=False)
        finals.append(result.history[-1]["test_accuracy"])
    assert statistics.mean(finals) >= 0.94
    assert len(set(finals)) > 1


def test_clients_are_uneven_and_hold_no_held_out_image():
    task = runner.planned(file.read(EXPERIMENT), None).task
    assert task.train.rows.sizes.sum() + task.test.rows.sizes.sum() == 1797
    assert task.train.rows.sizes.max() > 5 * task.train.rows.sizes.min()
    seen = {image.tobytes() for image in task.train.rows.column("x")}
    assert seen.isdisjoint(image.tobytes() for image in task.test.rows.column("x"))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--out", "."], ". already exists"),
        (["--out", "metrics.jsonl"], "metrics.jsonl already exists"),
        (["--out", "metrics.jsonl/[/red]"], "metrics.jsonl/[/red], since metrics.jsonl is a file"),
        (["--seed", "one"], "--seed"),
        (["--seed", "-1"], "--seed"),
        (["--rounds", "3"], "No such option"),
    ],
)
def test_a_mistake_exits_2_and_loses_nothing(args, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (earlier := tmp_path / "metrics.jsonl").write_text("an earlier run")
    assert command("demo", *args) == 2
    assert message in capsys.readouterr().err
    assert earlier.read_text() == "an earlier run"
