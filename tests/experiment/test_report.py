import json
import shutil

import numpy as np
import optax
import pytest

import fedweave as fw
from fedweave.cli import main
from fedweave.data import samplers
from fedweave.experiment.report import baselines, heterogeneity, writer
from fedweave.experiment.rounds import LocalBatching
from fedweave.experiment.storage.folder import RunFolder
from fedweave.tabular.features import Classes, Quantity
from tests.experiment.runs import GOLDEN, Killed, dying, process, rows, train


def report(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["report", *map(str, arguments)])
    return ended.value.code


def page(folder):
    return (folder / "report.html").read_text("utf-8")


def squared_error(params, data):
    return np.mean((data["x"] @ params["w"] + params["b"] - data["y"]) ** 2)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "plain"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "_LEAST_SECONDS", 600)
        return folder, train(rounds=4, test=rows(1), out=folder, baselines=True)


def test_the_details_are_what_the_data_and_the_model_give(plain):
    folder, result = plain
    details = RunFolder(folder).summary.details
    assert details.skew.sizes == sorted(rows().sizes, reverse=True)
    largest = details.skew.targets[0]
    assert (largest.client, largest.rows) == ("c0", 28)
    assert largest.values == np.percentile(rows()["c0"]["y"], [0, 25, 50, 75, 100]).tolist()
    expected = {client: squared_error(result.params, rows(1)[client]) for client in rows(1)}
    assert dict(details.spread.scores) == pytest.approx(expected, rel=1e-4)


def test_a_lone_client_is_the_process_with_no_other_scored_on_the_same_rows(plain):
    folder, result = plain
    found = RunFolder(folder).summary.details.baselines
    assert (found.federated, found.test_rows) == (result.history[-1]["test_loss"], 96)
    assert {each.client for each in found.alone} == set(rows())
    alone = train(rounds=4, data=rows().select(["c0"]), sampler=None, test=rows(1))
    first = found.alone[0]
    assert first.score == pytest.approx(alone.history[-1]["test_loss"], rel=1e-4)
    own = [squared_error(each.params, rows(1)["c0"]) for each in (alone, result)]
    assert [first.own_score, first.federated_own_score] == pytest.approx(own, rel=1e-4)
    assert found.pooled < result.history[0]["loss"]


def test_pooled_training_takes_a_cohorts_work_in_a_round_from_all_the_rows():
    data = fw.data.ClientData.from_arrays({"row": np.arange(96)}, np.arange(96) // 8)
    parts, batching = baselines._pooled(data, LocalBatching(4, 1, 3, True), cohort=5, rounds=9)
    assert (parts.sizes.tolist(), batching.steps) == ([40, 40, 40], 15)
    assert set(parts.column("row")) == set(range(96))
    assert len(set(parts["0"]["row"] // 8)) > 5
    assert len(baselines._pooled(data, batching, cohort=1, rounds=2)[0]) == 2


def test_lone_clients_are_sampled_when_time_is_short(plain, tmp_path, monkeypatch):
    measure = baselines.measure_baselines
    monkeypatch.setattr(writer, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(writer, "measure_baselines", lambda *given: measure(*given[:-1], 0))
    train(rounds=1, test=rows(1), out=tmp_path, baselines=True)
    assert "Shown: 1 of 12 clients, drawn at random" in page(tmp_path)


def test_baselines_that_would_be_unfair_are_left_out_with_the_reason(tmp_path):
    train("scaffold", rounds=1, out=tmp_path / "stateful", baselines=True)
    assert "no baselines, since an algorithm with state" in page(tmp_path / "stateful")
    train(rounds=1, out=tmp_path / "warm", warm_start=tmp_path / "stateful")
    train(rounds=1, out=tmp_path / "warm", resume=True, baselines=True)
    assert "not resumed with the warm start" in page(tmp_path / "warm")
    with pytest.raises(ValueError, match="baselines need a run folder"):
        train(baselines=True)


@pytest.mark.parametrize("part", ["measure_baselines", "write_report"])
def test_a_failure_after_training_loses_nothing(part, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "measure_baselines", lambda *_: None)
    monkeypatch.setattr(writer, part, lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="could not be made: ZeroDivisionError"):
        result = train(rounds=1, out=tmp_path, baselines=True)
    assert fw.experiment.load_weights(tmp_path, result.params)["b"] == result.params["b"]
    assert report(tmp_path) == 0
    assert "The spread over clients" in page(tmp_path)


def test_the_command_makes_the_same_page_from_a_copy_of_the_folder(plain, tmp_path):
    unneeded = shutil.ignore_patterns("report.html", "checkpoints", "*.safetensors")
    copy = shutil.copytree(plain[0], tmp_path / "plain", ignore=unneeded)
    assert report(copy) == 0
    assert page(copy) == page(plain[0])
    # Four rounds of four clients, and three float32 to each.
    assert "To all clients in the run</th><td>192 B" in page(copy)


def test_runs_are_compared(plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert report(plain[0], GOLDEN / "scaffold", GOLDEN / "dp") == 0
    text = (tmp_path / "comparison.html").read_text("utf-8")
    assert "<mark><bdi>rounds" in text
    assert "<mark><bdi>batch_size" not in text
    assert "differ in their data" in text
    assert text.count("<h2>The spread over clients") == 2


def test_mistakes_exit_2_and_overwrite_nothing(plain, tmp_path, capsys):
    (table := tmp_path / "mine.csv").write_text("a,b")
    damaged = shutil.copytree(plain[0], tmp_path / "damaged")
    (damaged / "summary.json").write_text('{"rounds": "many"}')
    for arguments, message in [
        ([tmp_path], "is no run folder"),
        ([plain[0], "--out", table], "already exists, and is no report"),
        ([plain[0], "--out", tmp_path / "absent/page.html"], "Cannot write"),
        ([damaged], "summary.json is damaged"),
        ([plain[0]] * 11 + ["--out", tmp_path / "page.html"], "at most 10 runs"),
    ]:
        assert report(*arguments) == 2
        assert message in capsys.readouterr().err
    assert table.read_text() == "a,b"


def test_a_private_run_shows_and_stores_nothing_of_single_clients(tmp_path):
    result = train("dp", rounds=2, out=tmp_path, baselines=True)
    assert json.loads((tmp_path / "summary.json").read_text())["details"] == {}
    text = page(tmp_path)
    assert str(result.privacy) in text
    assert "Simulated" in text
    assert "Withheld, since this run is private" in text
    assert "To all clients in the run</th><td>withheld" in text
    assert not any(
        word in text for word in ("<bdi>c0", "held out 0", "cohort_size", "<bdi>epsilon")
    )


@pytest.mark.parametrize("kind", ["dp", "tree"])
def test_a_killed_private_run_shows_all_that_its_ledger_holds(kind, tmp_path):
    options = {"seed": None, "sampler": dying(4, samplers.everyone()), "test": None}
    train(kind, rounds=2, out=tmp_path, **options)
    stale = (tmp_path / "summary.json").read_bytes()
    with pytest.raises(Killed):
        train(kind, out=tmp_path, resume=True, **options)
    assert not (tmp_path / "report.html").exists()
    (tmp_path / "summary.json").write_bytes(stale)
    with open(tmp_path / "ledger.jsonl", "a") as ledger:  # as if killed inside the next round
        ledger.write('{"round":4,"clients":null}')
    before = (tmp_path / "ledger.jsonl").read_bytes()
    assert report(tmp_path) == 0
    assert str(fw.privacy.spent(process(kind).aggregator, delta=1e-6, rounds=4)) in page(tmp_path)
    assert "has not ended: it is running, or was stopped, after 3 rounds" in page(tmp_path)
    assert (tmp_path / "ledger.jsonl").read_bytes() == before
    (tmp_path / "ledger.jsonl").unlink()
    (tmp_path / "summary.json").unlink()
    assert report(tmp_path) == 0
    assert "at most 3 of 3 rounds" in page(tmp_path)


def test_a_secure_run_says_that_no_cryptography_ran_even_before_its_first_round(tmp_path):
    aggregator = fw.aggregators.dp(1.0, 4.0, 4, fw.aggregators.secure(1.0))
    secure = fw.learning.fed_avg(process().model, optax.sgd(0.1), aggregator=aggregator)
    with pytest.raises(Killed):
        train(process=secure, out=tmp_path, sampler=dying(1, None))
    assert report(tmp_path) == 0
    assert "no cryptography ran" in page(tmp_path)
    assert "sees only the sum" in page(tmp_path)


def test_a_long_run_that_diverged_and_was_cut_short_gives_a_small_page(tmp_path):
    folder = shutil.copytree(GOLDEN / "scaffold", tmp_path / "run")
    (folder / "summary.json").unlink()
    noise = np.random.default_rng(0).random(100_000).tolist()
    history = [{"loss": x, "vast": 1.7e308 * (2 * x - 1), "never": None} for x in noise]
    history[-1]["loss"] = None
    RunFolder(folder).write_history(history)
    with open(folder / "metrics.jsonl", "a") as metrics:
        metrics.write('{"round":')
    assert report(folder) == 0
    assert "after 100,000 rounds" in page(folder)
    assert "not finite" in page(folder)
    assert len(page(folder)) < 80_000


def test_many_clients_give_a_small_summary(tmp_path):
    index = np.arange(100_000)
    data = fw.data.ClientData.from_arrays({"x": np.ones((len(index), 2)), "y": index / 1e5}, index)
    train(rounds=1, data=data, test=None, out=tmp_path)
    assert (tmp_path / "summary.json").stat().st_size < 60_000
    assert "training rows. Shown: 500 of 100,000 clients" in page(tmp_path)


@pytest.mark.parametrize(
    ("y", "labels", "values"),
    [
        (["b", "a", "b", "b"], ["a", "b"], [0.25, 0.75]),
        ([1.0, 0.0, np.nan], ["0", "1"], [0.5, 0.5]),
        ([*range(9)] * 2 + [20, 21], [*"012345678", "2 others"], [0.1] * 10),
        (range(101), None, [0, 25, 50, 75, 100]),
        (np.ones((3, 2)), None, []),
    ],
)
def test_a_target_is_shown_as_labels_or_as_amounts(y, labels, values):
    found = heterogeneity.skew(fw.data.ClientData.from_arrays({"y": np.array(y)}, ["a"] * len(y)))
    assert (found.labels, found.targets[0].values) == (labels, values)


def test_a_tables_target_is_shown_in_its_own_terms():
    data = fw.data.ClientData.from_arrays({"y": [0, 1, 1, 1]}, ["a"] * 4)
    found = heterogeneity.skew(data, Classes("<script>", ("well", "ill")))
    assert (found.labels, found.targets[0].values) == (["ill", "well"], [0.75, 0.25])
    found = heterogeneity.skew(data, Quantity("<script>", centre=10, scale=4))
    assert (found.target, found.targets[0].values) == ("<script>", [10, 13, 14, 14, 14])
