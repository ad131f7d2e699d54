"""Leave-one-site-out validation."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import fedweave as fw
from fedweave.experiment import predictor
from fedweave.experiment.storage.weights import read_weights
from tests.experiment.experiments import DATA, OWN_CODE, PUBLIC, command

SITES = "../up", "=1+1", "healthy"


@pytest.fixture(autouse=True)
def visits(tmp_path, monkeypatch):
    """Nobody is sick at the last site."""
    monkeypatch.chdir(tmp_path)
    rng, site = np.random.default_rng(0), np.repeat(SITES, [60, 40, 20])
    dose = (rng.normal(size=120) + (site == SITES[0])).round(3)
    sick = np.where((dose + rng.normal(size=120) > 0.5) & (site != "healthy"), "yes", "no")
    columns = {"site": site, "dose": dose, "age": rng.integers(20, 90, 120), "sick": sick}
    with open("visits.csv", "w", newline="") as file:
        csv.writer(file).writerows([[*columns], *zip(*columns.values(), strict=True)])
    return columns


def test_each_site_is_scored_by_a_model_that_never_saw_it_and_a_stop_loses_nothing(visits, capsys):
    flags = "visits.csv", "--client=site", "--target=sick", "--out=v"
    assert command("validate", *flags, "--rounds=3") == 0
    first = Path("v/validation.csv").read_text()
    *rows, overall = csv.DictReader(first.splitlines())
    assert [row["site"] for row in rows] == ["../up", "'=1+1", "healthy"]
    for number, (site, row) in enumerate(zip(SITES, rows, strict=True), 1):
        run, own = f"v/folds/{number}", visits["site"] == site
        dose, _ = json.loads(read_weights(run)[1]["fedweave.task"])["features"]["inputs"]
        assert dose["centre"] == [pytest.approx(visits["dose"][~own].mean())]
        risks = predictor.predict(run, "visits.csv", True)["probability_yes"][own]
        sick = visits["sick"][own] == "yes"
        expected = {"n": own.sum(), "accuracy": np.mean((risks > 0.5) == sick)}
        expected |= {"predicted": risks.mean(), "observed": sick.mean()}
        expected |= {"auc": metrics.roc_auc_score(sick, risks)} if sick.any() else {}
        assert {name: float(row[name]) for name in expected} == pytest.approx(expected, abs=2e-3)
    assert (rows[2]["auc"], rows[2]["balanced_accuracy"], overall["n"]) == ("", "", "120")
    mean = 0.6 * float(rows[0]["auc"]) + 0.4 * float(rows[1]["auc"])
    assert float(overall["auc"]) == pytest.approx(mean, abs=1e-5)
    assert f"{mean:.4f}" in capsys.readouterr().out

    assert command("validate", *flags) == 2
    assert command("validate", *flags, "--resume", "--drop=age") == 2
    said = capsys.readouterr().err
    assert "holds an earlier validation" in said and "data.drop was not set" in said
    shutil.rmtree("v/folds/3")
    Path("v/validation.csv").unlink()
    assert command("validate", *flags, "--resume") == 0
    assert Path("v/validation.csv").read_text() == first


def test_a_regression_is_in_the_targets_units_and_a_site_may_have_no_target(visits):
    lines = Path("visits.csv").read_text().splitlines()
    Path("visits.csv").write_text("\n".join([*lines[:101], "empty,,50,no"]))
    experiment = {"rounds": 2, "data": DATA | {"target": "dose"}}
    with pytest.warns(UserWarning, match="Holding out 'empty': No row is held out"):
        found = fw.experiment.validate(experiment, progress=False)
    assert found.sites["empty"] == {"n": 0} and len([*Path().iterdir()]) == 1
    squares = 0
    for site in SITES[:2]:
        row, y = found.sites[site], visits["dose"][visits["site"] == site]
        assert row["r2"] == pytest.approx(1 - row["rmse"] ** 2 / y.var(), abs=1e-4)
        squares += len(y) * row["rmse"] ** 2
    assert found.overall["rmse"] == pytest.approx((squares / 100) ** 0.5)


def test_a_model_of_ones_own_has_its_own_metrics():
    Path("mine.py").write_text(OWN_CODE)
    Path("visits.csv").write_text("site,dose\na,1\na,2\nb,3\n")
    model = {"function": "mine.py:on_columns", "inputs": "columns"}
    data = {"path": "visits.csv", "client": "site"}
    found = fw.experiment.validate({"rounds": 1, "data": data, "model": model}, progress=False)
    # One step of 0.01 along the other site's gradient, which is 4 times its mean square.
    assert found.sites["b"] == {"n": 1, "loss": pytest.approx(9 * (2 - 0.04 * 2.5) ** 2)}


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        ({"data": {"path": "visits.csv", "target": "sick"}}, {}, "only one site"),
        ({"data": DATA | {"client": "dose"}}, {}, "a model for each of at most 100"),
        ({"data": DATA | PUBLIC, "privacy": {"unit": "row", "epsilon": 1}}, {}, "epsilon again"),
        ({"training": {"warm_start": "visits.csv"}}, {}, "may have learned from the site"),
        ({"data": DATA | {"target": "sik"}}, {}, "no column 'sik'"),
        ({}, {"resume": True}, "no validation to resume"),
        ({}, {"out": "."}, "is not empty"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tables, options, message):
    with pytest.raises(fw.FedweaveError, match=message):
        fw.experiment.validate({"data": DATA} | tables, **{"out": "v"} | options)
    assert [path.name for path in Path().iterdir()] == ["visits.csv"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"test_clients": ["ill"]}, "names 'ill', but the clients are"),
        ({"test_clients": SITES}, "none is left to train"),
        ({"test_clients": ["healthy"], "hold_out": "rows"}, "remove test_path and hold_out"),
    ],
)
def test_test_clients_must_leave_both_sides_clear(data, message):
    with pytest.raises(fw.FedweaveError, match=message):
        fw.experiment.run({"data": DATA | data})
