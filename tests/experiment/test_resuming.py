import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import fedweave as fw
from fedweave.data import samplers
from fedweave.experiment.folder import RunFolder
from tests.experiment.runs import process, rows, train

GOLDEN = Path(__file__).parent / "golden_run_v1"


class Killed(BaseException):
    pass


def dying(at, inner):
    def sampler(ids, number):
        if number == at:
            raise Killed
        return inner(ids, number)

    return sampler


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


def test_a_damaged_ledger_never_understates(tmp_path):
    options = {"seed": None, "sampler": samplers.uniform(1), "out": tmp_path}
    train("dp", rounds=3, **options)
    (tmp_path / "ledger.jsonl").write_bytes(b"?\n?\n?\n{")
    assert "at most 4 of 4" in str(train("dp", rounds=3, resume=True, **options).privacy)
    (tmp_path / "ledger.jsonl").unlink()
    with pytest.raises(ValueError, match="has 0 lines, and had 3 at the checkpoint"):
        train("dp", rounds=4, resume=True, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 5}, "batch_size was 4, and is now 5"),
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"data": rows(2)}, "the data's clients, columns or values differ"),
        ({"sampler": samplers.uniform(5, 0)}, "cohort_size was 4, and is now 5"),
        ({"process": process(rate=0.2)}, "the round's program differs"),
        ({"config": {"model": {"depth": 2}}}, "model.depth was 'not set', and is now 2"),
        ({"resume": False}, "holds an earlier run"),
    ],
)
def test_a_change_is_named_and_nothing_is_touched(tmp_path, change, message):
    train(rounds=2, out=tmp_path)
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


def test_what_cannot_be_resumed_says_why(tmp_path):
    train(rounds=2, out=tmp_path)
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
    rng, folder, released = random.Random(0), tmp_path / "run", 0
    command = [sys.executable, "-m", "tests.experiment.runs", str(folder), "1000", "None"]
    for _ in range(2):
        with subprocess.Popen(
            command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE
        ) as child:
            for _ in range(rng.randint(2, 5)):
                assert child.stdout.readline()
                released += 1
            time.sleep(rng.random() / 50)
            child.send_signal(signal.SIGKILL)
            # Every round that was announced has ended, but for the last.
            released += len(child.stdout.readlines()) - 1
    kept = RunFolder(folder).history
    result = train(
        "dp", len(kept) + 2, None, out=folder, resume=True, sampler=dying(0, samplers.uniform(4))
    )
    assert result.history[: len(kept)] == kept
    assert [row["round"] for row in result.history] == list(range(1, len(kept) + 3))
    assert len(ledger(folder)) >= max(released, len(result.history))
    assert f"of {len(ledger(folder))} rounds" in str(result.privacy)


@pytest.mark.parametrize("kind", ["dp", "scaffold"])
def test_golden_run_folders_resume(kind, tmp_path):
    folder = shutil.copytree(GOLDEN / kind, tmp_path / "run")
    assert RunFolder(folder).summary.rounds == 2
    stored = fw.experiment.load_weights(folder, {"w": np.zeros(2, "f4"), "b": 0.0})
    np.testing.assert_allclose(stored["w"], train(kind, rounds=2).params["w"], rtol=1e-4)
    resumed, straight = train(kind, rounds=4, out=folder, resume=True), train(kind, rounds=4)
    np.testing.assert_allclose(resumed.params["w"], straight.params["w"], rtol=1e-4)
    assert resumed.privacy == straight.privacy
