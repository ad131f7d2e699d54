"""`fedweave serve` and `fedweave join`, at sites that have a privacy budget."""

import json
from pathlib import Path

import pytest

from fedweave.errors import FedweaveRuntimeError
from fedweave.experiment.rounds import Rounds
from tests.deploy import operators
from tests.deploy.operators import SITES, command, in_thread, join, logged, serve, statuses

BUDGET = 'unit = "row"\nepsilon = 1\ndelta = 1e-5\n'


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    operators.found_federation(tmp_path)
    Path("policy.toml").write_text(BUDGET)
    return operators.free_address()


def joining(address):
    return [in_thread(*join(address, name, "--yes", "--policy=policy.toml")) for name in SITES]


def test_a_run_at_epsilon_1_fits_a_budget_of_1_and_a_second_does_not(address, capsys):
    privacy = {"unit": "row", "epsilon": 1.0, "delta": 1e-5, "expected_batch_size": 10}
    source = operators.write_experiment(data=operators.DECLARED, privacy=privacy)
    sites = joining(address)
    assert command(*serve(address, source, "--out=first")) == 0
    assert statuses(sites) == [0, 0]
    assert [line["content"] for line in logged("at-north", "private")] == [["data"]] * 3
    assert json.loads(Path("at-north/metrics.json").read_text())["num_examples"] > 0

    sites = joining(address)
    assert command(*serve(address, source, "--out=second", "--wait=5")) == 2
    assert statuses(sites) == [2, 2] and "budget cannot pay" in capsys.readouterr().err
    assert len(logged("at-north", "began")) == 3


def test_a_run_whose_last_round_was_paid_for_and_lost_can_end_before_it(address, monkeypatch):
    def losing_the_third(run, number, *more, advance=Rounds.advance):
        row = advance(run, number, *more)
        if number == 3:
            raise FedweaveRuntimeError("The answers are lost.")
        return row

    monkeypatch.setattr(Rounds, "advance", losing_the_third)
    privacy = {"unit": "row", "epsilon": 1.0, "delta": 1e-5}
    source = operators.write_experiment(data=operators.DECLARED, privacy=privacy)
    sites = joining(address)
    assert command(*serve(address, source, "--out=run")) == 2
    assert len(logged("at-north", "private")) == 3
    assert command(*serve(address, "run", "--resume", "--rounds=2")) == 0
    assert statuses(sites) == [0, 0] and len(logged("at-north", "private")) == 3
    assert Path("at-north/model.safetensors").exists()


def test_yes_does_not_approve_what_is_outside_the_budget(address, capsys):
    Path("policy.toml").write_text(BUDGET + "unverified = true")
    sites = joining(address)
    assert command(*serve(address, operators.write_experiment(), "--out=run", "--wait=5")) == 2
    assert statuses(sites) == [2, 2] and not logged("at-north", "approved")
    said = capsys.readouterr()
    assert "OUTSIDE THE BUDGET" in said.out and "--yes does not approve" in said.err
