"""From a table to features: what is fitted, inferred, held out and kept private."""

import datetime
import json
import weakref

import numpy as np
import pytest

import fedweave as fw
from fedweave.experiment.task import DataConfig, ModelConfig, prepare
from fedweave.tabular import selection, sources, survey
from fedweave.tabular.features import Classes, Quantity
from fedweave.tabular.inputs import Known
from fedweave.tabular.metadata import KEY
from fedweave.tabular.survey import Facts
from fedweave.tabular.targets import fit_target

ROWS = 120
PUBLIC = {
    "drop": ("visit_id", "bill", "unit", "blank", "patient"),
    "ranges": {
        "dose": (0, 6),
        "cost": (0, 100),
        "seen": (datetime.date(2024, 1, 1), datetime.date(2024, 12, 31)),
    },
    "schema": {"ward": {"labels": ["east", "north"]}},
}


def visits(path, seed=0, wards=("east", "west")):
    """Each patient has four rows, which share a dose that no other patient has."""
    rng = np.random.default_rng(seed)
    lines = ["site,visit_id,patient,dose,ward,seen,unit,blank,bill,cost"]
    for k, cost in enumerate(rng.uniform(10, 90, ROWS)):
        dose = "NA" if k < 8 else k // 4 / 4
        ward = "" if k % 7 == 0 else wards[k % 2]
        seen, bill = np.datetime64("2024-03-01") + np.timedelta64(k, "D"), 2 * cost + rng.normal()
        cost = "" if k == 50 else cost
        lines.append(f"s{k // 24},{k},p{k // 4},{dose},{ward},{seen},mg,,{bill},{cost}")
    path.write_text("\n".join(lines))
    return str(path)


def task_of(path, private=False, model=None, **data):
    data = DataConfig(**{"path": path, "client": "site", "target": "cost"} | data)
    return prepare(data, ModelConfig(**model or {}), seed=0, private=private)


def inputs_of(task):
    return {each["column"]: each for each in json.loads(task.metadata[KEY])["features"]["inputs"]}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return visits(tmp_path_factory.mktemp("task") / "visits.csv")


@pytest.fixture(scope="module")
def task(table):
    return task_of(table, group="patient")


def test_the_client_the_group_and_useless_columns_are_no_features(task):
    assert list(inputs_of(task)) == ["dose", "ward", "seen", "bill"]
    notes = "\n".join(task.notes)
    assert "'visit_id': whole numbers under the name of an id" in notes
    assert "'unit': the same in every row" in notes
    assert "'blank': empty" in notes


def test_a_row_with_no_target_is_left_out_and_counted(task):
    assert task.train.sizes.sum() + task.test.sizes.sum() == ROWS - 1
    assert "Left out 1 row with no value of 'cost'." in task.notes


def test_numbers_are_standardised_by_the_training_rows_and_gaps_are_flagged(task):
    dose, missing = task.train.column("x")[:, :2].T
    assert {*missing} == {0, 1}
    assert not dose[missing == 1].any()
    for values in dose[missing == 0], task.train.column("y"):
        np.testing.assert_allclose([values.mean(), values.std()], [0, 1], atol=1e-5)


def test_a_category_sets_one_input_and_a_gap_has_its_own(task):
    assert inputs_of(task)["ward"]["labels"] == ["east", "west"]
    wards = task.train.column("x")[:, 2:5]
    assert {*map(tuple, wards)} == {(1, 0, 0), (0, 1, 0), (0, 0, 1)}


def test_dates_give_a_trend_and_the_cycles_that_they_go_through_twice(task):
    seen = inputs_of(task)["seen"]
    assert seen["periods"] == [7]
    trend, sine, cosine = task.train.column("x")[:, 5:8].T.astype(float)
    angle = 2 * np.pi * np.rint(trend * seen["scale"][0] + seen["centre"][0]) / 7
    np.testing.assert_allclose([sine, cosine], [np.sin(angle), np.cos(angle)], atol=1e-5)


def test_only_the_column_that_gives_away_the_target_draws_a_warning(task):
    [warning] = task.warnings
    assert warning.startswith("'bill' nearly gives away 'cost' (R² 1.00")


def test_a_groups_rows_stay_on_one_side(task):
    trained, tested = ({*side.column("x")[:, 0]} - {0} for side in (task.train, task.test))
    assert len(tested) >= 4
    assert not trained & tested


def test_a_category_that_gives_away_a_class_draws_a_warning(tmp_path):
    lines = [f"s{k % 3},{k % 5},{'ab'[k % 2]},{('no', 'yes')[k % 2]}" for k in range(60)]
    (path := tmp_path / "t.csv").write_text("\n".join(["site,noise,drug,sick", *lines]))
    task = task_of(str(path), target="sick")
    assert task.notes[0] == "Classification of 'sick' as 'no', 'yes', since it holds text."
    assert [warning.split(" (")[0] for warning in task.warnings] == [
        "'drug' nearly gives away 'sick'"
    ]


def target(values):
    """What a survey would find of a column."""
    text = isinstance(values[0], str)
    x = np.array([len(each) for each in values] if text else values, float)[:, None]
    moments = np.array([len(x)]), np.array([0]), x.mean(0), x.var(0), x.min(0), x.max(0)
    labels = {str(each): values.count(each) for each in values}
    return Known("y", (), False, None, None, Facts((), text, *moments, not (x % 1).any(), labels))


@pytest.mark.parametrize(
    ("values", "task", "positive", "expected", "why"),
    [
        (["b", "a"], None, (), Classes("y", ("a", "b")), "it holds text"),
        ([10, 2, 9] * 2, None, (), Classes("y", ("2", "9", "10")), "only 3 different whole"),
        ([0.5, 2.5], None, (), Quantity("y", 1.5, 1), "it holds fractions"),
        ([*range(21)] * 2, None, (), Quantity("y", 10, np.arange(21).std()), "many different"),
        ([0, 4] * 2, "regression", (), Quantity("y", 2, 2), "the task is set"),
        ([0.5, 2.5], "classification", (), Classes("y", ("0.5", "2.5")), "the task is set"),
        ([0, 1, 2], None, ("1.0", "2"), Classes("y", ("0", "1 or 2"), ("1", "2")), "positive"),
    ],
)
def test_the_task_is_inferred_stated_and_can_be_set(values, task, positive, expected, why):
    found, sentence = fit_target(target(values), task, positive, benchmark=False)
    assert found == expected
    assert why in sentence


@pytest.mark.parametrize(
    ("values", "task", "positive", "message"),
    [
        (["a", "b"], "regression", (), "no regression on 'y', since it holds text"),
        (["a", "a"], None, (), "nothing to learn"),
        ([0.5, 0.5], None, (), "nothing to learn"),
        (["no", "yes"], None, ("yse",), "positive names 'yse', but the values of 'y' are"),
        (["no", "yes"], None, ("no", "YES"), "Every value of 'y' is positive"),
    ],
)
def test_a_target_that_cannot_be_learned_is_refused(values, task, positive, message):
    with pytest.raises(fw.FedweaveError, match=message):
        fit_target(target(values), task, positive, benchmark=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "site"}, "cannot be both client and target"),
        ({"drop": ("cost",)}, "is the target, so it cannot be dropped"),
        ({"group": "nobody"}, "nobody"),
        ({"ranges": {"dose": (2, 1)}}, "low < high"),
        ({"ranges": {"ward": (0, 1)}}, "'ward' holds text"),
        ({"model": {"hidden": (4,)}}, "A linear model has no hidden layers"),
        ({"private": True, "hold_out": "rows"} | PUBLIC, "holds out whole clients"),
    ],
)
def test_a_mistake_is_named(table, options, message):
    with pytest.raises(fw.FedweaveError, match=message):
        task_of(table, **options)


def test_a_private_task_tells_nothing_of_the_rows(table, tmp_path):
    other = visits(tmp_path / "other.csv", seed=1, wards=("north", "south"))
    first, second = (task_of(path, private=True, **PUBLIC) for path in (table, other))
    for part in "metadata", "notes", "warnings", "defaults":
        assert getattr(first, part) == getattr(second, part)
    assert inputs_of(first)["ward"]["labels"] == ["east", "north"]
    assert "Left out" not in " ".join(first.notes)
    assert not {*first.train} & {*first.test}
    doses = np.concatenate([side.column("x")[:, 0] for side in (first.train, first.test)])
    assert doses.max() == pytest.approx(3**0.5)  # 7.25 is clipped to the declared 6


def test_a_private_task_finds_an_arrays_declaration_however_it_is_capitalised():
    rows = fw.data.ClientData.from_arrays({"seen": [1.0, 2.0], "y": [0.5, 1.5]}, ["a", "b"])
    data = DataConfig(ranges={"SEEN": PUBLIC["ranges"]["seen"], "y": (0, 2)})
    task = prepare(data, ModelConfig(), seed=0, private=True, source=rows)
    assert json.loads(task.metadata[KEY])["schema"]["columns"]["seen"]["kind"] == "date"


def test_the_table_as_it_was_read_is_freed_before_the_survey(table, monkeypatch):
    read, surveyed, stores, alive = sources.read, selection.surveyed, [], []

    def reading(*arguments):
        stores.append(weakref.ref((rows := read(*arguments))._store))
        return rows

    def surveying(*arguments):
        alive.extend(store() is not None for store in stores)
        return surveyed(*arguments)

    monkeypatch.setattr(sources, "read", reading)
    monkeypatch.setattr(selection, "surveyed", surveying)
    task_of(table)
    assert alive == [False]


def test_a_private_task_shows_what_to_declare_and_no_value(table):
    with pytest.raises(fw.FedweaveError) as caught:
        task_of(table, private=True, drop=PUBLIC["drop"], ranges={"cost": (0, 100)})
    assert caught.value.message.split("\n\n")[1:] == [
        "[data.ranges]\ndose = [LOW, HIGH]\nseen = [YYYY-MM-DD, YYYY-MM-DD]",
        '[data.schema]\nward = { labels = ["A", "B", ...] }',
    ]


def test_a_benchmark_keeps_its_own_test_split_and_scales_pixels_together(tmp_path):
    x, y = np.random.default_rng(0).integers(256, size=(130, 2, 3)), np.arange(130) % 25
    np.savez(tmp_path / "b.npz", x_train=x[:100], y_train=y[:100], x_test=x[100:], y_test=y[100:])
    task = task_of(str(tmp_path / "b.npz"), client=None, target=None, model={"kind": "mlp"})
    expected = (x[100:] - x[:100].mean()) / x[:100].std()
    np.testing.assert_allclose(task.test.column("x"), expected.reshape(30, 6), atol=1e-5)
    assert task.test.column("y").tolist() == y[100:].tolist()
    assert [layer["w"].shape for layer in task.model.params["layers"]] == [(6, 64), (64, 25)]


def test_a_simulation_counts_the_labels_that_sites_sketches_give():
    labels = ["b", "a", "", "c", "c", "é" * 100 + "x", "é" * 100 + "y"]
    rows = fw.data.ClientData.from_arrays({"labels": labels}, list("1212122"))
    with fw.using(seed=0):
        sketched = survey._label_counts()(rows.batches(4))["labels"]
    np.testing.assert_equal(survey._counted_here(rows), sketched)
