"""`fedweave serve` at standing sites: built-in models as standard requests, and minimum counts."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from safetensors import safe_open

import fedweave as fw
from fedweave.deploy import Coordinator, Policy, Roster
from fedweave.deploy.coordinator.experiment import at_sites
from fedweave.deploy.coordinator.hub import Hub
from fedweave.deploy.protocol import messages
from fedweave.deploy.protocol.messages import Violation
from fedweave.deploy.site.folder import SiteFolder
from fedweave.deploy.site.review import reviewed
from fedweave.deploy.site.uses import ServedData
from fedweave.deploy.standing.datasets import Export
from fedweave.deploy.standing.site_file import DatasetConfig
from fedweave.experiment.config import file
from fedweave.experiment.task import DataConfig, ModelConfig, prepare
from fedweave.tabular.metadata import stored_in
from tests.deploy import operators
from tests.deploy.operators import command, in_thread, join, lines_of, logged, serve, statuses
from tests.deploy.standing_sites import consortium

DATA = {"name": "visits", "target": "sick", "drop": ["patient"]}
SECURE = {"name": "secure", "bound": 4}


def visits(name, rows=120):
    rng = np.random.default_rng([*name.encode()])
    age, ward = rng.integers(20, 90, rows), rng.choice(["east", "west"], rows)
    sick = np.where(age + 20 * (ward == "east") + rng.normal(0, 5, rows) > 60, "yes", "no")
    columns = {"age": age, "chol": rng.normal(245, 40, rows).round(), "ward": ward, "sick": sick}
    return pd.DataFrame(columns | {"patient": [f"{name}{k // 2}" for k in range(rows)]})


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """South has other names and units. West has no target, and tiny has two patients."""
    south = visits("south").rename(columns={"age": "Alter"}).eval("chol = chol / 32")
    tables = {"north": visits("north").assign(weight=70), "south": south}
    tables |= {"west": visits("west").drop(columns="sick"), "tiny": visits("tiny", 4)}
    data = {name: {"unit": "patient"} for name in tables}
    data["south"] |= {"rename": {"Alter": "age"}, "scale": {"chol": 32}}
    policy = {"approve": ["standard", "private"], "epsilon": 8, "delta": 1e-5}
    with consortium(tmp_path_factory.mktemp("sites"), tables, data, **policy) as running:
        (running.folder / "tables").mkdir()
        for name in "north", "south":
            visits(name).to_csv(running.folder / f"tables/{name}.csv", index=False)
        yield running


@pytest.fixture
def at(sites, monkeypatch):
    monkeypatch.chdir(sites.folder)
    return sites


def experiment(**tables):
    return operators.write_experiment(**{"data": DATA} | tables)


def test_a_model_trains_by_policy_at_the_sites_that_can_and_resumes(at, capsys):
    data = DATA | {"schema": {"age": {"kind": "number", "missing": ["50"]}}}
    data |= {"ranges": {"chol": [100, 400]}}
    assert command(*serve(at.address, experiment(data=data, aggregator=SECURE), "--out=run")) == 0
    said = " ".join(capsys.readouterr().err.split())
    assert "'west' is left out: It has no column 'sick'" in said
    assert re.search("'tiny' is left out: .*fewer than 3 patients", said)
    assert "The column 'weight' is left out. 'south': It has no column" in said
    assert command(*serve(at.address, "run", "--resume", "--rounds=5")) == 0
    operators.assert_simulation_agrees("run", 5)
    models = [path.read_bytes() for path in Path("at-south/runs").glob("run-*/model.safetensors")]
    assert Path("run/model.safetensors").read_bytes() in models
    assert not logged("at-tiny", "began") and not logged("at-west", "began")


def test_trees_need_the_operator_once(at):
    model = {"kind": "trees", "depth": 1, "min_leaf_rows": 5}
    data = DATA | {"schema": {"weight": "number"}, "drop": ["patient", "weight"]}
    hub = in_thread(*serve(at.address, experiment(data=data, model=model), "--out=trees"))
    # The first offer includes the site that withholds it, and the request stays the same.
    review, _ = at.decide("approve", "north", "south")
    assert statuses([hub]) == [0] and lines_of("trees/metrics.jsonl")[-1]["test_auc"] > 0.7
    said = ["a standard one", "also approves the standard training", "SINGLE PATIENTS'"]
    said += ["boosted trees", "Columns: 'age', 'chol', 'ward'", "histograms of risk", "Manifest"]
    assert sorted(said, key=review.index) == said


def test_a_private_run_is_approved_by_policy_and_charged(at):
    labels = {"ward": {"labels": ["east", "west"]}, "sick": {"labels": ["no", "yes"]}}
    data = {"name": "visits", "target": "sick", "drop": ["chol"], "schema": labels}
    data["ranges"] = {"age": [0, 100]}
    privacy = {"unit": "patient", "noise_multiplier": 2.0}
    assert command(*serve(at.address, experiment(data=data, privacy=privacy), "--out=dp")) == 0
    for name in "north", "tiny":  # A refusal for a minimum count would have no noise.
        assert [entry["content"] for entry in logged(f"at-{name}", "private")] == [["visits"]] * 3
    assert lines_of(next(Path("at-north/runs").glob("dp-*/metrics.json")))[0]["num_examples"]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ({"drop": ["patent"]}, "no column 'patent'"),
        ({"schema": {"ward": "number"}}, "the sites serve it as a category"),
        ({"name": "wards"}, "They serve 'visits'"),
    ],
)
def test_a_mistake_in_the_data_table_is_named(at, data, said, capsys):
    assert command(*serve(at.address, experiment(data=DATA | data))) == 2
    assert said in capsys.readouterr().err


def test_rare_labels_stay_and_a_coordinator_with_no_name_gets_the_one_data_set(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    tables = {name: visits(name).drop(columns="patient") for name in ("north", "south")}
    for table in tables.values():
        table["name"] = [f"Zwiebel{k}" for k in range(len(table))]
    tables["north"].loc[:1, "ward"] = "Kuru", "Scrapie"
    tables["south"]["chol"] /= 38.67
    kinds = {"age": "number", "chol": "number"} | dict.fromkeys(
        ["ward", "sick", "name"], "category"
    )
    sent, encode = [], messages.encode
    monkeypatch.setattr(messages, "encode", lambda m: sent.append(encode(m)) or sent[-1])
    with consortium(tmp_path, tables, approve=["standard"]) as two:
        source = experiment(data={"target": "sick", "schema": kinds})
        assert command(*serve(two.address, source, "--out=run")) == 0
    said = " ".join(capsys.readouterr().err.split())
    assert "'north' withheld from the survey values of 'name', 'ward'" in said
    assert re.search(r"'chol' may be in other units .* 'north' .* 24\d.* 'south' .* 6\.", said)
    assert "'age' may be" not in said
    with safe_open("run/model.safetensors", "np") as stored:
        inputs = stored_in(stored.metadata(), "").features.inputs
    assert [each.column for each in inputs] == ["age", "chol", "ward"]
    assert inputs[-1].labels == ("east", "west")
    assert b"Kuru" not in (wire := b"".join(sent)) and b"Zwiebel" not in wire

    survey = fw.compiler.decode_value(Path("run/survey.fw").read_bytes())
    totals = survey["numbers"]["values"]
    assert totals["missing"][2] == 0  # or it would count the rare labels
    assert survey["labels of ward"]["labels"]["counts"].sum() == totals["count"][0]
    assert totals["count"][0] < lines_of("run/metrics.jsonl")[0]["num_examples"]


def test_under_join_the_surveys_hash_approves_its_training(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    operators.found_federation(tmp_path)
    address = operators.free_address()
    hub = in_thread(*serve(address, operators.write_experiment(), "--out=run"))
    operators.until(lambda: command(*join(address, "north", "--check")) == 0)
    shown = " ".join(capsys.readouterr().out.split())
    assert "also approves the standard training of the run 'run' on the same columns" in shown
    assert "may reach the other sites in the model" in shown
    ages = pd.read_csv("tables/north.csv").dropna(subset="age").age
    assert f"'age': {ages.min():g} to {ages.max():g}, median {ages.median():g}" in shown
    digest = re.search(r"Manifest (\w+)", shown)[1]
    joined = [in_thread(*join(address, name, "--approve", digest)) for name in operators.SITES]
    assert statuses([hub, *joined]) == [0, 0, 0]


@pytest.fixture(scope="module")
def offers(sites):
    """What `serve` offers for a survey and for training, with no call made after the survey."""
    found, offer = [], Hub.offer
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hub, "offer", lambda hub, each: found.append(each) or offer(hub, each))
        tables = {"rounds": 1, "data": DATA, "training": {"batch_size": 8, "steps": 2}}
        with Coordinator(sites.address, sites.identities["hub"], sites.roster, tell=len) as hub:
            terms = {"resume": False, "wait": 60, "survey": True, "log": len}
            read = file.read(tables, for_sites=True)
            ready = at_sites(read, hub, sites.folder / "probe", without={"tiny": ""}, **terms)
            ready.train(None, False, False)
    return [replace(each.for_site(None), proposal=each.proposal) for each in found]


@pytest.fixture
def review(sites, tmp_path):
    def of(offer, table=None, min_cell=3):
        (visits("north") if table is None else table).to_csv(tmp_path / "t.csv", index=False)
        own = Export(DatasetConfig(str(tmp_path / "t.csv"), unit="patient"), "north").snapshot()
        data = ServedData("visits", own.rows, own.units, own.noun)
        terms = Roster(sites.roster), Policy(min_cell=min_cell), {}, data, SiteFolder(tmp_path)
        return reviewed(offer, "north", *terms)

    return of


def rescoped(offer, **changes):
    [scope] = offer.proposal.scopes
    return replace(offer, proposal=replace(offer.proposal, scopes=(replace(scope, **changes),)))


def redescribed(offer, **changes):
    return rescoped(offer, description=replace(offer.proposal.scopes[0].description, **changes))


def test_only_what_the_site_builds_itself_is_standard(offers, review, tmp_path):
    survey, training = offers
    assert review(survey).kind == review(training).kind == "standard"
    assert review(survey).request == training.proposal.hash
    assert review(training).request == training.manifest.hash  # which covers no survey
    (code := tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    [scope], manifest = training.proposal.scopes, training.manifest
    huge = replace(scope.description.model, kind="mlp", hidden=(10**9,))
    for offer, why in [
        (replace(training, proposal=None), "describes no built-in model"),
        (redescribed(training, aggregator=SECURE), "JAX"),
        (redescribed(training, algorithm={"function": f"{code}:f"}), "not built in"),
        (
            redescribed(training, aggregator={"name": "finite", "Inner": f"{code}:f"}),
            "cannot build",
        ),
        (redescribed(training, algorithm={"client_optimizer": "os:getcwd"}), "not built in"),
        (redescribed(training, model=huge), "at most 2,000,000 parameters"),
        (redescribed(training, rounds=10**12), "at most 100,000 rounds"),
        (redescribed(training, training={"batch_size": 64}), "other batches"),
        (replace(training, manifest=replace(manifest, rounds=999)), "more calls"),
        (rescoped(training, run="another"), "not of this run"),
        (rescoped(survey, table=replace(scope.table, columns=["age", "sick"])), "these columns"),
        (replace(survey, proposal=replace(survey.proposal, scopes=(scope, scope))), "alone"),
        (rescoped(survey, has_survey=False), "no such survey"),
    ]:
        found = review(offer)
        assert (found.kind, found.request) == ("other", offer.manifest.hash)
        assert why in " ".join(found.text.split())
    assert not (tmp_path / "ran").exists()


def test_minimum_counts_bind_training(offers, review):
    training, table = offers[1], visits("north")
    assert not review(training).needs_operator
    small = review(training, table[:10])
    assert small.needs_operator and "MORE PARAMETERS THAN A THIRD" in small.text
    assert small.data["test"].sizes.sum() == 0 < review(training, table[:10], 1).data["test"].sizes
    for own, least, why in [
        (table[:4], 3, "would train on fewer than 3 patients"),
        (table, 9, "a batch has fewer than 9"),
        (table.assign(patient=np.arange(120) // 12), 3, "a round may see fewer than 3"),
    ]:
        for offer in training, replace(training, proposal=None):
            fault = review(offer, own, least).fault
            assert isinstance(fault, Violation) and why in fault.message


def test_a_survey_shows_no_number_of_a_few_patients(offers, review):
    table = visits("north")
    table.loc[4:, "chol"] = np.nan
    found = review(offers[0], table)
    values = found.data["numbers"].column("values")
    assert found.withheld == ("chol",)
    assert np.isnan(values[:, 1]).all() and np.isfinite(values[:, 0]).all()


def test_a_simulation_warns_of_a_site_in_other_units(tmp_path):
    tables = [visits(name).assign(site=name) for name in ("north", "south", "west")]
    tables[1]["chol"] /= 38.67
    pd.concat(tables).to_csv(path := tmp_path / "all.csv", index=False)
    data = DataConfig(path=str(path), client="site", target="sick")
    task = prepare(data, ModelConfig(), seed=0, private=False)
    [warning] = [each for each in task.warnings if "other units" in each]
    assert "'chol'" in warning and "'south'" in warning and "'north'" not in warning


def test_recoded_numbers_with_gaps_stay_numbers(tmp_path):
    (path := tmp_path / "t.csv").write_text("age,chol\n40,0\n50,\n60,245\n")
    own = Export(DatasetConfig(str(path), recode={"chol": {"0": ""}}), "north").snapshot()
    np.testing.assert_equal(own.rows.column("chol"), [np.nan, np.nan, 245])
