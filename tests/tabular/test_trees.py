"""Trees are shallow here, since each level is compiled by itself."""

import dataclasses
import functools
import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from sklearn import ensemble, metrics

import fedweave as fw
from fedweave.experiment import predictor, runner
from fedweave.experiment.config import file
from fedweave.experiment.storage.folder import RunFolder
from fedweave.experiment.storage.weights import read_weights
from fedweave.experiment.task import DataConfig, ModelConfig, prepare
from fedweave.tabular.trees import histograms, losses
from reproductions import trees as public
from tests.experiment.runs import Killed, dying
from tests.needs import DATA, public_data

GOLDEN = Path(__file__).with_name("golden_trees_v2.safetensors")
TREES = {"kind": "trees", "depth": 2, "min_leaf_rows": 10, "learning_rate": 0.3}
TARGETS = ["sick", "grade", "cost"]


def visits(seed, rows=900):
    """A missing dose is a sign of sickness, and a missing age of health."""
    rng = np.random.default_rng(seed)
    age, dose = rng.integers(20, 90, rows).astype(float), rng.integers(0, 60, rows) / 4
    ward = rng.choice([*"abcdef"], rows)
    risk = age / 20 + dose / 5 + 2 * np.isin(ward, [*"bde"]) + rng.normal(0, 0.7, rows)
    age[risk < 3], dose[risk > 7.5] = np.nan, np.nan
    grade = np.array(["low", "middle", "high"])[np.digitize(risk, [4.5, 6])]
    targets = {"sick": np.where(risk > 5, "yes", "no"), "grade": grade, "cost": 1000 + 9 * risk}
    site = rng.choice(["north", "south", "west"], rows)
    return pd.DataFrame({"site": site, "age": age, "dose": dose, "ward": ward} | targets)


@pytest.fixture(autouse=True, scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("trees"))
        visits(0).to_csv("visits.csv", index=False)
        visits(1, 300).to_csv("new.csv", index=False)
        yield


def experiment(target="sick", path="visits.csv", **tables):
    drop = [name for name in TARGETS if name != target]
    data = {"path": path, "test_path": "new.csv", "client": "site", "target": target, "drop": drop}
    return {"rounds": 12, "data": data, "model": TREES, "training": {"baselines": False}} | tables


@functools.cache
def ready(target):
    return runner.planned(file.read(experiment(target)), None)


@functools.cache
def trained(target):
    """Its folder has the target's name."""
    return ready(target).train(Path(target), resume=False, progress=False)


def by_hand(rounds=12, target="sick", process=None, rows=None, **options):
    found = ready(target)
    options = {"batch_size": found.batch_size, "shuffle": False, "progress": False} | options
    process, rows = process or found.process, rows or found.task.train
    return fw.experiment.train(process, rows, rounds, **{"test": found.task.test} | options)


def assert_same_trees(found, expected):
    assert expected.splits.right.any() and expected.leaves.any()
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_they_are_the_trees_that_scikit_learn_grows_on_the_pooled_rows():
    """Each value has its own bin on both sides, so only rounding may differ."""
    train, new = (pd.read_csv(f"{n}.csv", dtype={"ward": "category"}) for n in ("visits", "new"))
    same = {"max_iter": 12, "max_depth": 2, "min_samples_leaf": 10, "l2_regularization": 1.0}
    x, x_new = (each[["age", "dose", "ward"]] for each in (train, new))

    model = ensemble.HistGradientBoostingRegressor(learning_rate=0.3, **same).fit(x, train.cost)
    assert trained("cost").history[-1]["test_r2"] == pytest.approx(model.score(x_new, new.cost))
    found = predictor.predict("cost", "new.csv")["cost"]
    np.testing.assert_allclose(found, model.predict(x_new), atol=1e-3)

    model = ensemble.HistGradientBoostingClassifier(learning_rate=0.3, **same).fit(x, train.sick)
    trained("sick")
    found = predictor.predict("sick", "new.csv", probabilities=True)["probability_yes"]
    np.testing.assert_allclose(found, model.predict_proba(x_new)[:, 1], atol=2e-3)


def test_several_classes_are_predicted_and_evaluated_as_in_the_last_round():
    last, new = trained("grade").history[-1], pd.read_csv("new.csv")
    found = predictor.predict("grade", "new.csv", probabilities=True)
    chances = np.stack([found[f"probability_{label}"] for label in ("high", "low", "middle")], 1)
    expected = {
        "auc": metrics.roc_auc_score(new.grade, chances, multi_class="ovr"),
        "balanced_accuracy": metrics.balanced_accuracy_score(new.grade, found["grade"]),
        "loss": metrics.log_loss(new.grade, chances),
    }
    evaluated = predictor.evaluate("grade", "new.csv")
    assert expected["auc"] > 0.85
    for name, score in expected.items():
        assert [last[f"test_{name}"], evaluated[name]] == pytest.approx([score] * 2, abs=2e-3)
    assert RunFolder("grade").summary.calibration.groups


@pytest.mark.parametrize(("target", "aggregator"), [("cost", "secure"), ("grade", "mean")])
def test_the_same_rows_at_other_clients_give_the_very_same_model(target, aggregator):
    rows = visits(0).sample(frac=1, random_state=0)
    rows["site"] = np.random.default_rng(0).zipf(1.5, len(rows)) % 40
    rows.to_csv("dealt.csv", index=False)
    tables = experiment(target, "dealt.csv", aggregator=aggregator)
    found = runner.planned(file.read(tables), None)
    uploads = (each for phase in fw.explain(found.process).phases for each in phase.uploads)
    assert {each.protection for each in uploads} == {aggregator.replace("mean", "plain")}
    assert_same_trees(found.train(None, False, False).params, trained(target).params)
    assert found.task.metadata == ready(target).task.metadata


def test_the_reference_backend_grows_the_same_trees():
    rows = ready("sick").task.train.rows.take(np.arange(900), np.zeros(900, int))
    with fw.using(fw.backends.Reference()):
        found = by_hand(2, rows=rows, batch_size=900, test=None).params
    assert_same_trees(found, by_hand(2).params)


def test_scores_that_are_stale_or_not_cached_are_worked_out_again():
    task = ready("sick").task
    plan = dataclasses.replace(task.algorithm.keywords["plan"], cached_rows=270)
    assert task.train.rows.sizes.min() > 270
    process = task.algorithm(task.model, plan=plan)
    assert_same_trees(by_hand(process=process).params, trained("sick").params)
    assert_same_trees(by_hand(shuffle=True).params, trained("sick").params)


def test_a_client_that_missed_rounds_catches_up():
    """With shuffled rows no score is reused, so that run cannot be behind."""
    sampler = fw.data.samplers.uniform(2, 0)
    found, expected = (by_hand(sampler=sampler, shuffle=each).params for each in (False, True))
    assert_same_trees(found, expected)


def test_a_run_that_was_killed_equals_one_that_was_not():
    everyone, options = fw.data.samplers.everyone(), {"out": "killed", "seed": 0}
    with pytest.raises(Killed):
        by_hand(sampler=dying(7, everyone), **options)
    resumed = by_hand(sampler=dying(0, everyone), resume=True, **options)
    assert_same_trees(resumed.params, trained("sick").params)
    assert resumed.history == trained("sick").history


def test_a_finished_run_takes_more_trees_than_it_first_had_room_for():
    ready("cost").train(Path("longer"), resume=False, progress=False)
    again = "longer/config.toml"
    resumed = fw.experiment.run(again, resume=True, overrides={"rounds": 130}, progress=False)
    assert_same_trees(resumed.params, by_hand(130, "cost").params)
    assert resumed.params.count == 130 and resumed.params.leaves[129].any()
    r2 = predictor.evaluate("longer", "new.csv")["r2"]
    assert r2 == pytest.approx(resumed.history[-1]["test_r2"], abs=1e-5)


def test_early_stopping_keeps_the_best_round_and_the_report_has_baselines():
    training = {"keep_best": "test_loss", "patience": 2, "evaluate_every": 5}
    parsed = file.read(experiment(training=training, rounds=100)).training
    found = ready("sick")
    settled = dataclasses.replace(found.experiment, rounds=100, training=parsed)
    found = dataclasses.replace(found, experiment=settled)
    result = found.train(Path("best"), resume=False, progress=False)
    assert result.params.count == result.best_round == len(result.history) - 10 < 90
    best = min(row["test_loss"] for row in result.history if "test_loss" in row)
    assert predictor.evaluate("best", "new.csv")["loss"] == pytest.approx(best, abs=1e-5)
    assert f"Kept round {result.best_round} of" in next(found.outcome(result))

    details = RunFolder("best").summary.details
    assert not details.notes and details.baselines.alone and details.spread.scores
    rows = found.task.train.rows
    pooled = rows.take(np.arange(900), np.zeros(900, int))
    last = by_hand(result.best_round, rows=pooled).history[-1]
    assert details.baselines.pooled == last["test_accuracy"]


def test_each_site_is_left_out_in_turn():
    visits(0, 400).replace({"west": "north"}).to_csv("two.csv", index=False)
    tables = experiment(path="two.csv", model=TREES | {"depth": 1})
    found = fw.experiment.validate(tables, progress=False)
    assert [*found.sites] == ["north", "south"] and found.overall["auc"] > 0.85
    with pytest.raises(fw.FedweaveError, match="by the site that then scores it"):
        fw.experiment.validate(tables | {"training": {"keep_best": "test_loss"}})


@pytest.mark.parametrize("rows", [1, 2**20, 2**29 - 1])
def test_the_count_and_the_hessian_share_a_word_without_overflow(rows):
    bits, one = np.int64(rows.bit_length()), np.full((1, 1), losses.ONE)
    with jax.enable_x64(True):
        total = np.asarray(histograms._packed(-one, one, bits)) * rows
    assert np.abs(total).max() < 2**62
    found = histograms.unpacked(total, bits).ravel().tolist()
    assert found == [-rows * losses.ONE, rows * losses.ONE, rows]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"privacy": {"unit": "row", "epsilon": 1}}, "Trees have no differential privacy"),
        ({"privacy": {"secure": True}}, 'set aggregator = "secure"'),
        ({"algorithm": "fed_prox"}, r"remove \[algorithm\]"),
        ({"algorithm": {"client_optimizer": "adam"}}, "learning rate is model.learning_rate"),
        ({"aggregator": "quantised"}, "Trees need exact sums"),
        ({"aggregator": {"name": "clipped", "norm": 1, "inner": "secure"}}, "need exact sums"),
        ({"training": {"epochs": 2}}, "training.epochs does not apply"),
        ({"training": {"Steps": 2}}, "training.steps does not apply"),
        ({"training": {"shuffle": True}}, "training.shuffle does not apply"),
        ({"training": {"warm_start": "."}}, "resume a run with more rounds"),
        ({"training": {"patience": 2}}, "needs a metric to watch"),
        ({"model": TREES | {"hidden": 4}}, "Trees have no hidden layers"),
        ({"model": TREES | {"depth": 13}}, "model.depth"),
        ({"model": TREES | {"learning_rate": 0}}, "model.learning_rate"),
        ({"model": TREES | {"l2": float("nan")}}, "model.l2"),
        ({"model": {"depth": 3}}, "model.depth is for trees"),
    ],
)
def test_what_does_not_apply_is_refused_before_any_data_is_read(tables, message):
    with pytest.raises(fw.FedweaveError, match=message):
        file.read(experiment(**tables))


def test_arrays_are_binned_by_element_and_too_many_sums_are_refused():
    x = np.random.default_rng(0).normal(size=(400, 40))
    rows = fw.data.ClientData.from_arrays({"x": x, "y": x[:, 7]}, [0] * 400)
    task = functools.partial(prepare, DataConfig(target="y"), seed=0, private=False, source=rows)
    assert task(ModelConfig(kind="trees")).train.batch_type["x"] == fw.to_type("uint8[?,40]")
    with pytest.raises(fw.FedweaveError, match=r"Lower model\.depth, or drop columns"):
        task(ModelConfig(kind="trees", depth=12))
    with pytest.raises(fw.FedweaveError, match="no differential privacy"):
        task(ModelConfig(kind="trees"), private=True)


def test_a_column_that_gives_the_target_away_is_named():
    data = DataConfig(path="visits.csv", client="site", target="sick", drop=("grade",))
    rows = fw.data.load("visits.csv", "site").map(lambda batch: batch | {"cost": batch["sick"]})
    task = prepare(data, ModelConfig(kind="trees"), seed=0, private=False, source=rows)
    assert ["'cost' nearly gives away" in each for each in task.warnings] == [True]


def test_the_golden_model_still_predicts_the_same():
    """The rows have a missing number, a missing label and a label that training never saw."""
    Path("few.csv").write_text("age,dose,ward\n30,1.5,a\n80,,b\n,4,\n55,9,z\n")
    with pytest.warns(UserWarning, match="does not know"):
        found = predictor.predict(GOLDEN, "few.csv")
    assert found["grade"].tolist() == ["low", "high", "low", "high"]
    np.testing.assert_allclose(
        found["probability"], [0.985335, 0.990855, 0.876226, 0.63911], atol=1e-5
    )


def _in_json(change):
    def damage(tensors, metadata):
        change(stored := json.loads(metadata["fedweave.task"]))
        metadata["fedweave.task"] = json.dumps(stored)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t, _: t["splits.input"].fill(3), "an input that the model does not have"),
        (lambda t, _: t["count"].fill(129), "disagree on the number of trees"),
        (lambda t, _: t.update(leaves=t["leaves"][:50]), "disagree on the number of trees"),
        (lambda t, _: t["leaves"].fill(np.nan), "not finite"),
        (lambda t, _: t.pop("base"), r"lack \['base'\]"),
        (_in_json(lambda s: s.update(depth=3)), "has the shape"),
        (_in_json(lambda s: s.pop("depth")), "Trees, and no other model"),
        (_in_json(lambda s: s["features"]["inputs"][0]["edges"][0].reverse()), "rising order"),
        (_in_json(lambda s: s["features"]["inputs"][2].update(kind="category")), "others are not"),
        (_in_json(lambda s: s.update(version=3)), "Upgrade Fedweave"),
    ],
)
def test_a_damaged_model_is_refused(damage, message):
    tensors, metadata = read_weights(GOLDEN)
    damage(tensors := {name: array.copy() for name, array in tensors.items()}, metadata)
    safetensors.numpy.save_file(tensors, "damaged.safetensors", metadata)
    with pytest.raises(fw.FedweaveError, match=message):
        predictor.read_model("damaged.safetensors")


@pytest.mark.parametrize("name", ["Heart disease", "Unemployment"])
def test_the_defaults_are_as_good_as_scikit_learns_on_a_public_table(name):
    """`python -m reproductions` has all the tables."""
    public_data((problem := public.PROBLEMS[name]).path)
    _, ours, theirs = public.compared(DATA, problem, seed=0)
    assert ours >= theirs - public.MARGIN
