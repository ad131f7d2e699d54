import json
import os
import random
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave.data import samplers
from fedweave.experiment.storage.folder import RunFolder
from fedweave.experiment.storage.ledger import Ledger
from tests.experiment.runs import GOLDEN, Killed, dying, process, rows, train


def assert_same(found, expected):
    assert (found.history, found.privacy) == (expected.history, expected.privacy)
    for one, other in zip(*map(jax.tree.leaves, (found.state, expected.state)), strict=True):
        np.testing.assert_array_equal(one, other)


def newest(folder):
    return max((folder / "checkpoints").glob("*.fw"))


def ledger(folder):
    return [json.loads(line) for line in (folder / "ledger.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("kind", ["plain", "dp", "tree", "scaffold"])
def test_a_seeded_run_that_was_killed_equals_one_that_was_not(kind, tmp_path):
    chosen = samplers.uniform(4, 0)
    with pytest.raises(Killed):
        train(kind, sampler=dying(5, chosen), out=tmp_path)
    assert RunFolder(tmp_path).summary is None
    resumed = train(kind, sampler=dying(0, chosen), out=tmp_path, resume=True)
    assert_same(resumed, train(kind))
    assert RunFolder(tmp_path).history == resumed.history


def test_a_finished_run_takes_more_rounds(tmp_path):
    options = {"sampler": samplers.poisson(0.3, 0), "out": tmp_path}
    train("dp", rounds=5, **options)
    assert train("dp", rounds=5, resume=True, **options).history[-1]["round"] == 5
    resumed = train("dp", resume=True, **options)
    assert_same(resumed, train("dp", sampler=options["sampler"]))
    assert resumed.privacy.epsilon == fw.privacy.epsilon(4.0, 0.3, 10, 1e-6)
    assert "Simulated" in RunFolder(tmp_path).summary.privacy.statement
    assert set(resumed.history[-1]) == {
        "round",
        "epsilon",
        "delta",
        "test_loss",
        "test_num_examples",
    }
    assert {line["clients"] for line in ledger(tmp_path)} == {None}
    with pytest.raises(ValueError, match="has 10 rounds already, so it cannot end at 7"):
        train("dp", rounds=7, resume=True, **options)
    assert RunFolder(tmp_path).config["rounds"] == 10


def test_cohorts_that_are_not_secret_earn_no_amplification():
    chosen = samplers.poisson(0.3, 0)
    result = train("dp", seed=None, sampler=chosen)
    cohorts = [chosen(rows().client_ids, number) for number in range(1, 11)]
    most = max(sum(client in cohort for cohort in cohorts) for client in rows())
    assert result.privacy.epsilon == fw.privacy.epsilon(4.0, 1, most, 1e-6)
    assert not result.privacy.simulated


@pytest.mark.parametrize("kind", ["dp", "tree"])
def test_an_unseeded_round_that_is_redone_draws_afresh_and_is_charged_again(kind, tmp_path):
    options = {"seed": None, "sampler": samplers.everyone(), "out": tmp_path}
    first = train(kind, rounds=4, **options)
    newest(tmp_path).write_bytes(newest(tmp_path).read_bytes()[:-1] + b"?")
    with pytest.warns(UserWarning, match="altered or damaged.*Going on from round-00000003.fw"):
        second = train(kind, rounds=4, resume=True, **options)
    assert second.history[:3] == first.history[:3]
    assert second.params["b"] != first.params["b"]
    assert [line["round"] for line in ledger(tmp_path)] == [1, 2, 3, 4, 4]
    least = fw.privacy.spent(process(kind).aggregator, delta=1e-6, rounds=5).epsilon
    assert second.privacy.epsilon == least if kind == "dp" else second.privacy.epsilon > least
    assert len(list(tmp_path.glob("checkpoints/*.damaged"))) == 1


def test_a_seeded_round_that_is_redone_on_another_cohort_is_charged_again(tmp_path):
    train("dp", rounds=1, out=tmp_path, sampler=lambda ids, number: ids[:4])
    newest(tmp_path).unlink()
    result = train("dp", rounds=1, out=tmp_path, resume=True, sampler=lambda ids, number: ids[1:5])
    assert "at most 2 of 2" in str(result.privacy)
    assert result.history[-1]["epsilon"] == result.privacy.epsilon


@pytest.mark.parametrize("replays", [False, True])
def test_a_round_whose_line_is_lost_is_charged_to_everyone(tmp_path, replays):
    path = tmp_path / "ledger.jsonl"
    path.write_text('{"round":1,"clients":["a"]}\n?{"round":3}\n{"round":4,"clients":["b"]}\n')
    assert Ledger(path, replays).participations == [1, 2, 3, 3]


def test_a_damaged_ledger_never_understates(tmp_path):
    options = {"seed": None, "sampler": samplers.uniform(1), "out": tmp_path}
    train("dp", rounds=3, **options)
    (tmp_path / "ledger.jsonl").write_bytes(b"?\n?\n?\n{")
    assert "at most 4 of 4" in str(train("dp", rounds=3, resume=True, **options).privacy)
    (tmp_path / "ledger.jsonl").unlink()
    with pytest.raises(ValueError, match="has 0 lines, and had 3 at the checkpoint"):
        train("dp", rounds=4, resume=True, **options)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(rounds=2, out=(folder := tmp_path_factory.mktemp("finished")))
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 5}, "batch_size was 4, and is now 5"),
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"data": rows(2)}, "the data's clients, columns or values differ"),
        ({"data": rows().select(rows().client_ids[1:])}, "had 12 clients, and now has 11"),
        ({"sampler": samplers.uniform(5, 0)}, "cohort_size was 4, and is now 5"),
        ({"process": process(rate=0.2)}, "the round's program differs"),
        ({"config": {"model": {"depth": 2}}}, "model.depth was not set, and is now 2"),
        ({"resume": False}, "holds an earlier run"),
    ],
)
def test_a_change_is_named_and_nothing_is_touched(finished, tmp_path, change, message):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match=message):
        train(out=tmp_path, **{"resume": True} | change)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize("resume", [False, True])
def test_someone_elses_folder_is_left_alone(tmp_path, resume):
    (tmp_path / "config.toml").write_text("mine")
    with pytest.raises(ValueError, match="already exists, and holds no run"):
        train(out=tmp_path, resume=resume)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        ("config.toml", "mine")
    ]


def test_a_second_writer_is_refused(tmp_path):
    def intrude(params):
        with pytest.raises(fw.FedweaveError, match="Another run is writing"):
            train(out=tmp_path, resume=True)
        return {"refused": True}

    assert train(rounds=1, out=tmp_path, evaluate=intrude).history[0]["test_refused"]


def test_what_cannot_be_resumed_says_why(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("checkpoints/*"):
        path.write_bytes(b"")
    with pytest.raises(ValueError, match=r"No checkpoint in .* can be read"):
        train(out=tmp_path, resume=True)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ValueError, match="no checkpoint left"):
        train(out=tmp_path, resume=True)
    (tmp_path / "run.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match="format version 2"):
        train(out=tmp_path, resume=True)


@pytest.mark.parametrize("room", [0, 150, 700, 1100])
def test_a_disk_that_fills_leaves_the_last_checkpoint_usable(tmp_path, room):
    """The kernel's limit on a file's size fails writes part of the way, as a full disk does."""
    limits, chosen = resource.getrlimit(resource.RLIMIT_FSIZE), samplers.uniform(4, 0)

    def filling(ids, number):
        if number == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        return chosen(ids, number)

    try:
        with pytest.raises(OSError, match="Cannot write") as caught:
            train("dp", sampler=filling, out=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(caught.value, fw.FedweaveError)
    assert_same(train("dp", sampler=dying(0, chosen), out=tmp_path, resume=True), train("dp"))


def test_a_process_killed_at_random_moments_loses_no_spend(tmp_path):
    """A stopped process's folder is what a kill would leave, so one process gives many moments."""
    rng, folder, left = random.Random(0), tmp_path / "run", {}
    options = {"seed": None, "sampler": dying(0, samplers.uniform(4))}
    with pytest.raises(Killed):
        train("dp", seed=None, out=folder, sampler=dying(3, samplers.uniform(4)))
    command = [sys.executable, "-m", "tests.experiment.runs", str(folder), "100000", "None"]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, bufsize=0) as child:
        try:
            for moment in range(4):
                child.send_signal(signal.SIGCONT)
                announced = child.stdout.readline() + child.stdout.readline()
                time.sleep(rng.random() / 50)
                child.send_signal(signal.SIGSTOP)
                os.waitpid(child.pid, os.WUNTRACED)
                if select.select([child.stdout], [], [], 0)[0]:
                    announced += child.stdout.read(2**16)
                # Every round that was announced has ended, but for the last.
                path = shutil.copytree(folder, tmp_path / str(moment)) if moment < 3 else folder
                left[path] = int(announced.split()[-1]) - 1
        finally:
            child.kill()
    for path, ended in left.items():
        kept = RunFolder(path).history
        assert len(ledger(path)) >= len(kept) >= ended >= 3
        result = train("dp", len(kept) + 2, out=path, resume=True, **options)
        assert result.history[: len(kept)] == kept
        assert [row["round"] for row in result.history] == list(range(1, len(kept) + 3))
        assert len(ledger(path)) >= len(result.history)
        assert f"of {len(ledger(path))} rounds" in str(result.privacy)


@pytest.mark.parametrize("kind", ["dp", "scaffold"])
def test_golden_run_folders_resume(kind, tmp_path):
    folder = shutil.copytree(GOLDEN / kind, tmp_path / "run")
    summary = RunFolder(folder).summary
    assert summary.rounds == 2
    assert summary.privacy.ledger_lines == 2 if kind == "dp" else summary.details.skew.rows == 96
    stored = fw.experiment.load_weights(folder, {"w": np.zeros(2, "f4"), "b": 0.0})
    np.testing.assert_allclose(stored["w"], train(kind, rounds=2).params["w"], rtol=1e-4)
    resumed, straight = train(kind, rounds=4, out=folder, resume=True), train(kind, rounds=4)
    np.testing.assert_allclose(resumed.params["w"], straight.params["w"], rtol=1e-4)
    assert resumed.privacy == straight.privacy


@pytest.mark.filterwarnings("ignore:The clients' work leaves the compiled loop")
def test_a_round_that_cannot_be_saved_is_still_compared(tmp_path):
    data = fw.data.ClientData.from_arrays({"x": np.ones((8, 2, 2))}, np.arange(8) % 2)

    def loss(w, batch):
        return jax.nn.relu(batch["x"].reshape(len(batch["x"]), -1) @ w) ** 2

    def train(learning_rate, rounds):
        model = fw.learning.Model(np.ones(4), loss, data.batch_type)
        process = fw.learning.fed_avg(model, optax.sgd(learning_rate))
        options = {"out": tmp_path, "resume": rounds > 1, "batch_size": 2, "progress": False}
        return fw.experiment.train(process, data, rounds, **options)

    train(0.1, 1)
    with pytest.raises(fw.FedweaveError, match="the round's program differs"):
        train(5.0, 2)
    assert len(train(0.1, 2).history) == 2
