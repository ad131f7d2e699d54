import collections
import json

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedweave as fw
from fedweave.data import samplers
from tests.experiment.runs import process, rows, train


def test_it_trains_evaluates_and_writes_a_run_folder(tmp_path, capsys):
    result = train(rounds=40, out=tmp_path / "run", progress=True, tensorboard=True)
    np.testing.assert_allclose(result.params["w"], [2, -1], atol=0.2)
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert lines == result.history
    assert [row["round"] for row in lines] == list(range(1, 41))
    assert [row["round"] for row in lines if "test_loss" in row] == [*range(3, 40, 3), 40]
    assert lines[-1]["loss"] < lines[0]["loss"] / 10
    stored = safetensors.numpy.load_file(tmp_path / "run/model.safetensors")
    assert {k: v.tolist() for k, v in stored.items()} == {
        k: v.tolist() for k, v in result.params.items()
    }
    assert len(list((tmp_path / "run/checkpoints").iterdir())) <= 3
    assert "40/40" in capsys.readouterr().err
    events = EventAccumulator(str(tmp_path / "run/tensorboard"), {"tensors": 0}).Reload()
    assert [event.step for event in events.Tensors("loss")] == list(range(1, 41))
    assert [event.step for event in events.Tensors("test_loss")] == [*range(3, 40, 3), 40]


def test_a_seed_decides_everything():
    assert train(seed=1).history == train(seed=1).history != train(seed=2).history
    # Adam's first step is only a sign, so it takes more rounds for the noise to show.
    one, other = (train("dp", seed=None, rounds=3, test=None).params["w"] for _ in range(2))
    assert one.tolist() != other.tolist()


def test_a_warm_start(tmp_path):
    first = train(rounds=30, out=tmp_path)
    for source in (tmp_path, str(tmp_path / "model.safetensors"), first.params):
        assert train(rounds=1, warm_start=source).history[0]["loss"] < first.history[0]["loss"] / 5
    safetensors.numpy.save_file({"w": np.zeros(3), "b": np.zeros(())}, tmp_path / "wide")
    safetensors.numpy.save_file({"w": np.zeros(2), "c": np.zeros(())}, tmp_path / "other")
    for name, message in [
        ("wide", r"w has the shape \[3\], and this model's has \[2\]"),
        ("other", r"lack \['b'\], and have \['c'\]"),
        ("config.toml", "Cannot read the weights"),
    ]:
        with pytest.raises(fw.FedweaveError, match=message):
            train(warm_start=tmp_path / name, out=tmp_path / "never")
    assert not (tmp_path / "never").exists()


def counting():
    """Each client counts its own rounds."""
    cohort = fw.at_clients(fw.SequenceType(rows().batch_type))
    same = fw.federated_computation(lambda state: state, "int32")

    @fw.federated_computation("int32@SERVER", cohort, "{int32}@CLIENTS")
    def one_round(state, cohort, counts):
        return state + 1, {"seen": {"most": fw.federated_max(counts)}}, counts + 1

    start = fw.federated_computation(lambda: fw.federated_value(0, fw.SERVER))
    replace = fw.federated_computation(lambda state, params: params, "int32", "int32")
    return fw.learning.LearningProcess(
        start, one_round, same, replace, fw.jax_computation(lambda: 0)
    )


def test_clients_count_their_own_rounds_across_a_resume(tmp_path):
    options = {"process": counting(), "test": None, "out": tmp_path}
    with fw.using(fw.backends.Compiled(3)):
        train(rounds=2, **options)
        result = train(rounds=5, resume=True, **options)
    log = collections.Counter(
        c for n in range(1, 6) for c in samplers.uniform(4, 0)(rows().client_ids, n)
    )
    assert dict(zip(log, result.client_states.get(log), strict=True)) == log
    assert result.history[0] == {"round": 1, "seen.most": 0, "clients": 4}


def test_any_process_runs(tmp_path):
    start = fw.federated_computation(lambda: fw.federated_value(0.0, fw.SERVER))

    @fw.federated_computation("float32@SERVER", fw.at_clients(fw.SequenceType(rows().batch_type)))
    def one_round(state, cohort):
        return state + 1.0

    result = train(
        process=fw.IterativeProcess(start, one_round),
        rounds=3,
        evaluate=lambda state: {"state": state, "odd": np.array([np.nan, 0.1], "f4")},
        out=tmp_path,
    )
    assert "test_state" in (tmp_path / "report.html").read_text()
    assert result.history[-1] == {
        "round": 3,
        "clients": 4,
        "test_state": 3.0,
        "test_odd": [None, 0.1],
    }


def test_personal_layers_are_scored_with_each_clients_own():
    personal = fw.learning.fed_per(process().model, optax.sgd(0.1), personal="params.b")
    result = train(process=personal, test=rows(), rounds=20, sampler=None)
    # The server's copy of the bias is still 0, which alone would cost 0.25.
    assert result.params["b"] == 0
    assert result.history[-1]["test_loss"] < 0.05


def test_a_run_that_diverges_says_so():
    with pytest.warns(UserWarning, match="Lower the learning rate"):
        result = train(process=process(rate=1e30), rounds=1, batch_size=1)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result.params))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": 0}, "rounds must be at least 1"),
        ({"batch_size": 0}, "batch size must be at least 1"),
        ({"data": [1]}, "Expected ClientData"),
        ({"process": print}, "Expected a process"),
        ({"kind": "dp", "test": rows()}, "test has clients that train"),
        ({"kind": "dp", "delta": 2}, "delta"),
        ({"config": {"depth": None}}, "config must hold what TOML can"),
        ({"metadata": {"depth": 2}}, "metadata must map text to text"),
        ({"resume": True}, "no run to resume"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(fw.FedweaveError, match=message):
        train(out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
