"""`predict` and `evaluate`, on a model that is trained here and on one stored by version 1."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from fedweave.experiment import runner
from fedweave.experiment.config import file as config
from fedweave.experiment.storage.weights import read_weights
from fedweave.tabular.metadata import KEY
from fedweave.tabular.models.network import outputs
from tests.experiment.experiments import command

# cost = 100 + 10 * (0.5 + 2 * (dose - 3) / 2 - [no dose] + [east] - [west] + 4 * [no ward])
GOLDEN = Path(__file__).with_name("golden_model_v1.safetensors")
SITE, WARD, TARGET = "o'neil\"; --", "<script>", "=1+1"
LABELS = ["=1+1", "<script>", "o'neil\"; --", "\x1b[2J"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, columns):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return str(path)


def changed(old, new):
    """A copy of the golden model, with another description."""
    tensors, metadata = read_weights(GOLDEN)
    metadata[KEY] = metadata[KEY].replace(old, new)
    safetensors.numpy.save_file(tensors, "m.safetensors", metadata)
    return "m.safetensors"


def visits(rng, wards):
    dose, ward = rng.normal(size=160), rng.choice(wards, 160)
    return {
        SITE: rng.choice(LABELS, 160),
        "dose": np.where(rng.random(160) < 0.05, np.nan, dose),
        WARD: ward,
        "seen": np.datetime64("2024-01-01") + rng.integers(60, size=160).astype("m8[D]"),
        TARGET: [LABELS[k] for k in (dose > 0) + 2 * (ward == "east")],
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder, the rows that were tested on, training's own chances for them, and its scores."""
    folder, rng = tmp_path_factory.mktemp("predict"), np.random.default_rng(0)
    train, test = visits(rng, ["east", "west", ""]), visits(rng, ["east", "west", "never seen"])
    test[SITE] = ["one"] * 160
    data = {"path": write(folder / "a.csv", train), "test_path": write(folder / "b.csv", test)}
    experiment = {
        "seed": 0,
        "rounds": 20,
        "data": data | {"client": SITE, "target": TARGET},
        "model": {"kind": "mlp"},
        "training": {"baselines": False},
    }
    plan = runner.planned(config.read(experiment, []), None)
    result = plan.train(folder / "run", resume=False, progress=False)
    chances = jax.nn.softmax(outputs(result.params, {"x": plan.task.test.rows.column("x")}))
    return folder / "run", test, np.asarray(chances), result.history[-1]


def test_a_fresh_process_predicts_as_training_did(trained):
    run, test, chances, _ = trained
    write(
        "new.csv",
        {"Seen": test["seen"], "extra": range(160), WARD: test[WARD]} | {"DOSE": test["dose"]},
    )
    script = "from fedweave.cli import main; main()"
    subprocess.run(
        [sys.executable, "-c", script, "predict", run, "new.csv", "--out", "p.csv"], check=True
    )
    header, *rows = csv.reader(io.StringIO(Path("p.csv").read_text()))
    labels, found = zip(*rows, strict=True)

    assert header == ["'=1+1", "probability"]
    assert len(set(labels)) == 4
    assert list(labels) == [sorted(LABELS)[k].replace("=", "'=") for k in chances.argmax(1)]
    np.testing.assert_allclose(np.array(found, float), chances.max(1), rtol=1e-5)


def test_probabilities_has_a_column_for_each_class(trained):
    run, _, chances, _ = trained
    assert command("predict", run, run.with_name("b.csv"), "--probabilities", "--out=p.csv") == 0
    header, *rows = csv.reader(io.StringIO(Path("p.csv").read_text()))
    assert header == ["'=1+1", *(f"probability_{label}" for label in sorted(LABELS))]
    np.testing.assert_allclose(np.array(rows)[:, 1:].astype(float), chances, rtol=1e-4, atol=1e-9)


def test_a_terminal_gets_nothing_that_it_obeys(trained, capsys):
    assert command("predict", trained[0], trained[0].with_name("b.csv")) == 0
    labels = {row[0] for row in csv.reader(io.StringIO(capsys.readouterr().out))}
    assert labels == {"'=1+1", "<script>", "o'neil\"; --", r"\x1b[2J"}


def test_evaluate_repeats_trainings_own_scores(trained, capsys):
    run, _, _, last = trained
    assert command("evaluate", run, run.with_name("b.csv"), "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert found["accuracy"] == pytest.approx(last["test_accuracy"])
    assert found["loss"] == pytest.approx(last["test_loss"], rel=1e-5)


def test_a_model_of_version_1_predicts_each_row_in_order(capsys):
    Path("t.csv").write_text("id;Ward;dose\n1;west;5,5\n2;EAST;NA\n3;;\n4;north;3\n")
    assert command("predict", GOLDEN, "t.csv") == 0
    assert capsys.readouterr().out.split() == ["cost", "120", "105", "135", "105"]


def test_a_schema_changes_only_the_fields_that_it_gives(capsys):
    model = changed('"decimal":","', '"decimal":",","missing":["-999"]')
    Path("t.csv").write_text("dose,ward\n5.5,west\n-999,east\n1.250,west\n")
    assert command("predict", model, "t.csv") == 2
    assert "--schema and --columns amend it" in capsys.readouterr().err
    Path("s.toml").write_text('Dose = { decimal = "." }')
    assert command("predict", model, "t.csv", "--schema", "s.toml") == 0
    assert capsys.readouterr().out.split() == ["cost", "120", "105", "77.5"]


def test_a_regression_is_scored_in_the_targets_units(capsys):
    Path("t.csv").write_text("dose;ward;cost\n3;east;118\n3;west;91\n3;west;\n")
    assert command("evaluate", GOLDEN, "t.csv") == 0
    found = dict(map(str.split, capsys.readouterr().out.splitlines()))
    assert float(found["rmse"]) == pytest.approx((25 / 2) ** 0.5, rel=1e-5)
    assert float(found["r2"]) == pytest.approx(1 - 25 / (2 * 13.5**2), rel=1e-5)
    assert found["num_without_target"] == "1"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            '"version":1',
            '"version":3,"novel":0',
            "version 3, and this release reads up to 2. Upgrade",
        ),
        ('"scale":[2.0]', '"scale":[0]', "are damaged"),
        ('"hidden":[]', '"hidden":[3]', "not a built-in one"),
    ],
)
def test_a_later_or_damaged_model_is_refused(old, new, message, capsys):
    Path("t.csv").write_text("dose,ward\n1,east\n")
    assert command("predict", changed(old, new), "t.csv") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "table", "message"),
    [
        (["predict", GOLDEN, "t.csv"], "dose,wart\n1,east", "'ward'"),
        (["predict", GOLDEN, "t.csv"], "dose,ward\nmuch,east", "'much' is not a number"),
        (["predict", GOLDEN, "t.csv", "--out", "t.csv"], "dose,ward\n1,east", "exists already"),
        (["predict", GOLDEN, "t.csv", "--out", "no/p.csv"], "dose,ward\n1,east", "no/p.csv"),
        (["predict", GOLDEN, "t.csv", "--probabilities"], "dose,ward\n1,east", "no probabilities"),
        (["predict", GOLDEN, "t.csv"], "dose,ward\n1,E\n2,W\n3,", "2 of 3 rows: 'E', 'W'"),
        (["predict", GOLDEN, "absent.csv"], "", "absent.csv"),
        (["predict", "t.csv", "t.csv"], "dose,ward\n1,east", "Cannot read the weights in t.csv"),
        (["predict", ".", "t.csv"], "dose,ward\n1,east", "Cannot read the weights"),
        (["evaluate", GOLDEN, "t.csv"], "dose,ward\n1,east", "'cost'"),
        (["evaluate", GOLDEN, "t.csv"], "dose,ward,cost\n1,east,", "No row has a usable value"),
    ],
)
def test_a_mistake_exits_2_and_changes_nothing(args, table, message, capsys):
    Path("t.csv").write_text(table)
    assert command(*args) == 2
    out, err = capsys.readouterr()
    assert (out, err[:7]) == ("", "Error: ")
    assert message in err
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"t.csv": table}


@pytest.mark.parametrize("name", ["predict", "evaluate"])
def test_a_row_of_totals_or_units_is_not_scored(name, capsys):
    rows = ["site,dose,ward,kg,cost", "a,1,east,60,10", "b,2,west,70,20"]
    for lines in [*rows, "Total,3,,130,30"], [rows[0], ",,,kg,", *rows[1:]]:
        Path("t.csv").write_text("\n".join(lines))
        assert command(name, GOLDEN, "t.csv") == 2
        assert "Delete that row" in capsys.readouterr().err
