"""Run folders that release 0.1.0 wrote resume, and end as its own unbroken runs did."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.release import runs

GOLDEN = Path(__file__).parent / "golden_0.1.0"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def figures(row):
    """With a key for each number of a list, since `approx` takes no nested ones."""
    return {(key, at): x for key, value in row.items() for at, x in enumerate(np.ravel(value))}


@pytest.mark.parametrize("name", runs.NAMES)
def test_a_released_run_resumes_and_ends_as_an_unbroken_one_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(GOLDEN / "files", tmp_path / "project"))
    run, unbroken = Path(name), GOLDEN / "unbroken" / name
    shutil.copytree(GOLDEN / "stopped" / name, run)
    assert "fedweave 0.1.0," in json.loads((run / "run.json").read_text())["software"]
    checkpoint = max(run.glob("checkpoints/*"))
    written = checkpoint.stat().st_mtime_ns

    runs.train(name, run, runs.UNBROKEN, resume=True)

    assert checkpoint.stat().st_mtime_ns == written  # A seeded run from scratch would end alike.
    history, expected = lines(run / "metrics.jsonl"), lines(unbroken / "metrics.jsonl")
    assert len(history) == len(expected) == runs.UNBROKEN
    for row, then in zip(history, expected, strict=True):
        shared = figures({key: row[key] for key in then})
        assert shared == pytest.approx(figures(then), rel=1e-4, abs=1e-6)
    weights, expected = (load_file(folder / "model.safetensors") for folder in (run, unbroken))
    assert weights.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(weights[key], expected[key], rtol=1e-4, atol=1e-6)
    if name == "private":
        assert lines(run / "ledger.jsonl") == lines(unbroken / "ledger.jsonl")
    assert (run / "report.html").exists()
