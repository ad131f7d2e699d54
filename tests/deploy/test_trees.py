"""Real sites grow the very trees that a simulation does."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedweave.deploy.coordinator import tables
from tests.deploy import operators
from tests.deploy.operators import SITES, command, in_thread, join, lines_of, serve, statuses

TREES = {"kind": "trees", "depth": 2, "min_leaf_rows": 5}


@pytest.fixture(autouse=True)
def address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    operators.found_federation(tmp_path)
    return operators.free_address()


def at_sites(address, *more, policy="plain = true"):
    Path("policy.toml").write_text(policy)
    sites = [in_thread(*join(address, name, "--yes", "--policy=policy.toml")) for name in SITES]
    assert command(*serve(address, *more)) == 0
    assert statuses(sites) == [0] * len(SITES)


def test_a_resumed_run_under_secure_sums_equals_a_plain_simulation(address, capsys):
    at_sites(address, operators.write_experiment(model=TREES, aggregator="secure"), "--out=real")
    assert "ranges so narrow that they show the values" in capsys.readouterr().out
    survey = Path("real", tables.SURVEY).read_bytes()
    at_sites(address, "real", "--resume", "--rounds=5")
    assert Path("real", tables.SURVEY).read_bytes() == survey

    local = "--set=data.path=tables", "--set=training.baselines=false", "--set=aggregator=mean"
    assert command("train", "e.toml", *local, "--rounds=5", "--out=simulated") == 0
    real, expected = (load_file(f"{run}/model.safetensors") for run in ("real", "simulated"))
    assert expected["count"] == 5 and expected["splits.right"][4].any()
    np.testing.assert_equal(real, expected)
    last, expected = (lines_of(f"{run}/metrics.jsonl")[-1] for run in ("real", "simulated"))
    assert last == pytest.approx(expected, abs=1e-5) and last["test_auc"] > 0.8


def test_with_declared_ranges_nothing_leaves_a_site_in_the_clear(address):
    data, model = operators.DECLARED, TREES | {"depth": 1}
    experiment = operators.write_experiment(data=data, model=model, aggregator="secure")
    at_sites(address, experiment, "--no-survey", "--out=real", policy="plain = false")
    assert lines_of("real/metrics.jsonl")[-1]["test_auc"] > 0.7
