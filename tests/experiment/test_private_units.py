"""`[privacy]` in an experiment file: its unit, what it holds out, and what it says."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w

import fedweave as fw
from fedweave.experiment import predictor, runner
from fedweave.experiment.config import file as config
from fedweave.experiment.storage.folder import RunFolder
from tests.experiment.experiments import command, make_project
from tests.needs import public_data

ROOT = Path(__file__).parents[2]
DATA = {"path": "stays.csv", "client": "site", "target": "sick", "positive": ["yes"]}
DATA |= {"ranges": {"dose": [-4, 4]}}
NO_PATIENT = DATA | {"drop": ["patient"]}
NOISE = {"noise_multiplier": 1.0}
PEEKING = """
from pathlib import Path

import numpy as np
import fedweave as fw

def model(data):
    np.save("seen.npy", [data.sizes.sum(), data.schema is None])
    Path("type.txt").write_text(str(data.batch_type))
    column = "x" if "x" in data.batch_type.names else "dose"
    first = data.column(column).sum(dtype="f4")
    return fw.learning.Model(first, lambda w, b: (w - b[column].sum()) ** 2, data.batch_type)

def own_noise(model, client_optimizer):
    settings = {"clip": 1, "sampling_rate": 1, "steps": 1, "expected_batch_size": 1}
    inner = getattr(client_optimizer, "optimizer", client_optimizer)
    return fw.learning.fed_avg(model, fw.learning.dp_sgd(inner, noise_multiplier=1, **settings))

def no_noise(model, client_optimizer):
    return fw.learning.fed_avg(model, client_optimizer.optimizer)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(make_project(tmp_path))
    Path("peeking.py").write_text(PEEKING)
    write_stays()


def write_stays(sites=4, without=lambda site, patient, row: False):
    """Each of 300 patients has two rows. Every dose is different, and so names its row."""
    doses = np.random.default_rng(0).permutation(600) / 100 - 3
    cells = [(f"s{k // 2 % sites}", f"{k // 2:03}", k) for k in range(600)]
    lines = [
        f"{site},{patient},{doses[k]:.2f},{'yes' if doses[k] > 0 else 'no'}"
        for site, patient, k in cells
        if not without(site, patient, k)
    ]
    Path("stays.csv").write_text("\n".join(["site,patient,dose,sick", *lines]) + "\n")


def planned(resumed=None, **tables):
    return runner.planned(config.read({"data": DATA, "rounds": 1} | tables), resumed)


def doses(clients):
    return {*clients.rows.column("x")[:, 0].tolist()}


def test_removing_a_training_client_moves_no_other():
    tables = {"data": NO_PATIENT, "privacy": NOISE | {"clip": 1}}
    write_stays(100)
    first = planned(**tables).task
    write_stays(100, lambda site, *_: site == first.train.client_ids[0])
    second = planned(**tables).task
    assert 10 <= len(first.test) <= 30
    assert second.test.fingerprint == first.test.fingerprint
    assert second.train.client_ids == first.train.client_ids[1:]


@pytest.mark.parametrize(
    ("data", "unit", "together"),
    [
        (DATA, "Patient", True),
        (NO_PATIENT, "row", False),
        (DATA | {"group": "patient"}, "row", True),
    ],
)
def test_removing_some_units_moves_no_other(data, unit, together):
    first = planned(data=data, privacy=NOISE | {"unit": unit})
    write_stays(without=lambda site, patient, row: int(patient) % 7 == 0)
    second = planned(data=data, privacy=NOISE | {"unit": unit})
    assert doses(second.task.test) < doses(first.task.test)
    assert doses(second.task.train) < doses(first.task.train)
    assert 80 < len(doses(first.task.test)) < 160
    assert (first.task.test.rows.sizes % 2 == 0).all() == together
    assert (second.notes, second.experiment.tables()) == (first.notes, first.experiment.tables())
    assert fw.compiler.content_hash(second.process.next) == fw.compiler.content_hash(
        first.process.next
    )


def test_rows_of_a_few_kinds_get_a_warning_since_each_kind_is_on_one_side():
    schema = {"site": {"labels": ["s0", "s1", "s2"]}}
    data = {"path": "stays.csv", "target": "sick", "positive": ["yes"], "schema": schema}
    privacy = NOISE | {"unit": "row"}
    coarse = planned(data=data | {"drop": ["patient", "dose"]}, privacy=privacy)
    assert "allow only 6 kinds of row" in coarse.warnings[0]
    assert not planned(data=data | {"drop": ["dose"], "group": "patient"}, privacy=privacy).warnings


@pytest.mark.parametrize("more", [{}, {"hold_out": "clients", "test": 0.5}])
def test_a_row_that_names_no_patient_is_never_scored(more):
    with open("stays.csv", "a") as file:
        file.write("".join(f"s{k % 4},,{k / 1000},yes\n" for k in range(50)))
    task = planned(data=DATA | more, privacy=NOISE | {"unit": "patient"}).task
    assert "" not in task.test.rows.column("patient")
    assert not {*task.test.rows.column("patient")} & {*task.train.rows.column("patient")}


def test_a_released_private_run_keeps_its_split_and_a_new_one_from_its_file_does_not():
    run = ROOT / "tests/release/golden_0.1.0/stopped/private"
    table = [("data.path", run.parents[1] / "files/visits.csv")]
    old, new = (runner.planned(config.read(run / "config.toml", table), at) for at in (run, None))
    sides = old.task.train.fingerprint, old.task.test.fingerprint
    assert " ".join(sides) == RunFolder(run).manifest.data
    assert new.task.test.client_ids != old.task.test.client_ids
    assert ["held-out data as fixed" in plan.notes[-1] for plan in (old, new)] == [True, False]


@pytest.mark.parametrize("inputs", ["features", "columns"])
def test_a_private_runs_model_function_gets_the_columns_and_no_row(inputs):
    model = {"function": "peeking.py:model", "inputs": inputs}
    plan = planned(data=NO_PATIENT, model=model, privacy=NOISE | {"clip": 1})
    assert np.load("seen.npy").tolist() == [0, True]
    assert Path("type.txt").read_text() == str(plan.task.train.batch_type)
    assert plan.task.model.params == 0
    assert planned(data=NO_PATIENT, model=model).task.model.params != 0


def test_the_statement_says_what_a_partitions_client_is():
    partition = {"name": "iid", "clients": 30}
    plan = planned(data=NO_PATIENT, partition=partition, privacy=NOISE | {"clip": 1})
    words = "A client is one that the partition iid made"
    assert words in plan.notes[-1]
    assert words in str(plan.train(Path("run"), False, progress=False).privacy)
    assert words in Path("run/report.html").read_text()


def test_four_whole_clients_are_warned_of_once(capsys):
    tables = {"rounds": 2, "data": NO_PATIENT, "privacy": {"clip": 1, "epsilon": 1}}
    Path("e.toml").write_text(tomli_w.dumps(tables))
    assert command("train", "e.toml") == 0
    assert capsys.readouterr().err.count("Warning: The noise will drown the signal") == 1


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"privacy": {"unit": "site"}}, 'column of clients.*unit = "client"'),
        ({"privacy": {"unit": "sick"}}, "neither the target nor dropped"),
        ({"data": NO_PATIENT}, "neither the target nor dropped"),
        ({"privacy": {"unit": "patiant"}}, "'patiant'"),
        ({"privacy": {"unit": " "}}, "privacy.unit must be"),
        ({"privacy": {"unit": "row"}}, r"cannot learn ranges or labels(?s:.*)patient"),
        ({"privacy": {"name": "dp_ftrl"}}, "privacy.name cannot be 'dp_ftrl'"),
        ({"privacy": {"epsilon": 1}}, "one of privacy.epsilon and privacy.noise_multiplier"),
        ({"privacy": {"sampling_rate": 2}}, "privacy: .*sampling_rate"),
        ({"privacy": {"unit": "client", "clip": 1, "steps": 2}}, "no key privacy.steps"),
        ({"training": {"epochs": 2}}, "training.epochs has no effect"),
        ({"algorithm": "fed_sgd"}, "needs an algorithm with a client_optimizer"),
        ({"partition": {"name": "iid", "clients": 2}}, "would spread the rows of one 'patient'"),
        ({"data": DATA | {"group": "dose", "ranges": {}}}, "Remove data.group"),
        (
            {"algorithm": "peeking.py:no_noise"},
            "is for one patient, and the algorithm protects none",
        ),
        ({"algorithm": "peeking.py:own_noise"}, "the algorithm protects one row"),
    ],
)
def test_a_mistake_with_a_unit_is_named(tables, message):
    privacy = NOISE | {"unit": "patient"} | tables.get("privacy", {})
    with pytest.raises(fw.FedweaveError, match=message):
        planned(**tables | {"privacy": privacy})


def test_dp_sgd_that_the_file_does_not_declare_is_refused():
    with pytest.raises(fw.FedweaveError, match="has DP of its own"):
        planned(data=NO_PATIENT, algorithm="peeking.py:own_noise")


def test_the_noise_is_calibrated_for_the_steps_of_the_client_that_takes_part_most():
    privacy = {"unit": "row", "epsilon": 0.5, "steps": 3, "expected_batch_size": 20}
    tables = {"data": NO_PATIENT, "rounds": 8, "sampler": {"name": "uniform", "size": 2}}
    plan = planned(privacy=privacy, **tables)
    assert 0.495 < plan.train(None, False, progress=False).privacy.epsilon <= 0.5
    assert plan.experiment.tables()["algorithm"]["server_optimizer"]["name"] == "sgd"


def test_a_run_for_patients_is_stopped_and_resumed_and_its_model_needs_no_id(capsys):
    privacy = {"unit": "patient", "epsilon": 2, "max_rows": 2, "secure": True}
    sampler = {"function": "stopping.py:everyone"}
    Path("stopping.py").write_text(
        "import os\n"
        "def everyone(ids, round):\n"
        "    if round == 4 and not os.path.exists('go on'):\n"
        "        raise KeyboardInterrupt\n"
        "    return ids\n"
    )
    tables = {"rounds": 30, "data": DATA, "privacy": privacy, "sampler": sampler}
    Path("e.toml").write_text(tomli_w.dumps(tables))
    assert command("train", "e.toml", "--out=run") == 130
    max(Path("run/checkpoints").iterdir()).unlink()  # as if killed inside round 3
    Path("go on").touch()
    assert command("train", "run", "--resume") == 0

    folder, said = RunFolder("run"), capsys.readouterr()
    rounds = [json.loads(line)["round"] for line in Path("run/ledger.jsonl").read_text().split()]
    assert rounds == [1, 2, 3, *range(3, 31)]
    [step] = folder.manifest.guarantee.price.gaussians
    assert 1.99 < fw.privacy.epsilon(step.noise_multiplier, 0.2, 30, 1e-6) <= 2
    expected = fw.privacy.epsilon(step.noise_multiplier, 0.2, 31, 1e-6)
    assert folder.summary.privacy.epsilon == pytest.approx(expected, rel=1e-3)
    assert "one patient" in folder.summary.privacy.statement
    assert folder.summary.secure and not folder.summary.privacy.simulated
    assert "more than privacy.epsilon" in said.out and "Warning" not in said.err
    assert tomllib.loads(Path("run/config.toml").read_text())["privacy"]["sampling_rate"] == 0.2

    Path("new.csv").write_text("dose,sick\n2.5,yes\n-2.5,no\n")
    assert predictor.predict("run", "new.csv")["sick"].tolist() == ["yes", "not yes"]
    assert predictor.evaluate("run", "new.csv")["accuracy"] == 1


def test_the_defaults_learn_from_the_heart_hospitals_at_epsilon_1():
    overrides = {"data.path": public_data("heart"), "seed": 0}
    file = ROOT / "examples/federation/heart_private.toml"
    result = fw.experiment.run(file, overrides=overrides, progress=False)
    assert result.privacy.verified and 0.99 < result.privacy.epsilon <= 1
    assert result.history[-1]["test_accuracy"] > 0.72


def test_long_ids_stay_apart_though_the_schema_calls_them_numbers():
    lines = [f"s{k % 2},{10**17 + k if k else -9},{k % 3},yes" for k in range(101)]
    Path("stays.csv").write_text("\n".join(["site,patient,dose,sick", *lines]))
    schema = {"patient": {"kind": "number", "missing": ["-9"]}}
    task = planned(data=DATA | {"schema": schema}, privacy=NOISE | {"unit": "patient"}).task
    ids = {*task.train.rows.column("patient"), *task.test.rows.column("patient")}
    assert ids == {"", *(str(10**17 + k) for k in range(1, 101))}


def test_a_functions_ids_are_refused_if_they_may_have_been_rounded():
    with open("stays.csv", "a") as file:
        file.write("s0,,1,yes\n")
    Path("own.py").write_text(
        "import fedweave as fw\n"
        "def rows():\n"
        "    return fw.data.load('stays.csv', 'site', schema={'patient': 'number'})"
    )
    data = {key: DATA[key] for key in ("target", "positive", "ranges")}
    with pytest.raises(fw.FedweaveError, match="can round two ids to one"):
        planned(data=data | {"function": "own.py:rows"}, privacy=NOISE | {"unit": "patient"})


@pytest.mark.parametrize(
    "labels", [{"positive": ["Y"]}, {"positive": [], "schema": {"sick": {"labels": ["Y", "N"]}}}]
)
def test_a_misspelled_label_gets_a_warning(labels):
    plan = planned(data=DATA | labels, privacy=NOISE | {"unit": "patient"})
    assert "Check that 'sick' has the labels 'Y'" in plan.warnings[0]


def test_an_epsilon_alone_is_told_of_the_smaller_units():
    with pytest.raises(fw.FedweaveError, match=r'set privacy\.unit to "row"'):
        planned(privacy={"epsilon": 1})


def test_a_network_learns_a_regression_when_the_batch_size_is_given():
    doses = np.random.default_rng(0).uniform(-3, 3, 4000)
    lines = [f"s{k // 2 % 4},{k // 2},{x:.2f},{50 + 10 * x:.1f}" for k, x in enumerate(doses)]
    Path("costs.csv").write_text("\n".join(["site,patient,dose,cost", *lines]))
    data = {"path": "costs.csv", "client": "site", "target": "cost"}
    data["ranges"] = {"dose": [-4, 4], "cost": [0, 100]}
    privacy = {"unit": "patient", "epsilon": 1, "expected_batch_size": 80}
    plan = planned(data=data, model={"kind": "mlp"}, privacy=privacy, rounds=100, seed=0)
    assert plan.train(None, False, progress=False).history[-1]["test_r2"] > 0.95
