"""Under a budget, a coordinator's recipe cannot mix a site's patients, or probe for a value."""

import pytest
from msgspec.structs import replace

import fedweave as fw
from fedweave.deploy import Policy, Site
from fedweave.deploy.site.tables import File, rows_for
from fedweave.tabular.features import Category, Classes, Features, Number
from fedweave.tabular.recipe import TableRecipe
from tests.deploy.federations import Rigged, federation

LINES = ["patient,visit,age,ward,sick", "007,1,50,east,no", "7,2,60,west,yes"]
LINES += ["P1,3,70,east,no", "p1,4,80,East,no"]
KINDS = {"patient": "category", "age": "number", "ward": "category", "sick": "category"}
AGE, SICK = Number("age", (0,), (1,)), Classes("sick", ("no", "yes"))
FEATURES = Features((AGE,), SICK)
RECIPE = TableRecipe(
    fw.data.Schema.of(KINDS), "sick", (), None, None, 0, [*KINDS], FEATURES, "patient", True
)
BUDGET = Policy(unit="patient", epsilon=1.0, delta=1e-5, min_cohort=1)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.csv").write_text("\n".join(LINES))
    return tmp_path / "a.csv"


def rows(file, is_wary=True, header=(), **columns):
    schema = replace(fw.data.Schema.of(KINDS | columns), header=header)
    table = replace(RECIPE, schema=schema)
    own = rows_for(table, file, "a", is_wary)
    return table.view("inputs", own.take(table.sides(own)[0]))


def units(found):
    ids = found.column("patient").tolist()
    return [ids.index(each) for each in ids]


def test_the_coordinators_schema_cannot_redraw_the_patients(file):
    split, merged = {"labels": ["P1", "p1"]}, {"kind": "number", "missing": ["P1"]}
    assert units(rows(file, False, patient=split)) == [0, 1, 2, 3]
    assert units(rows(file, False, patient=merged)) == [0, 0, 2, 2]
    assert units(rows(file, patient=split)) == units(rows(file, patient=merged)) == [0, 1, 2, 2]


def test_the_coordinators_header_cannot_pass_off_another_column_as_the_unit(file):
    file.write_text("\n".join(LINES[1:]))
    swapped = "visit", "patient", "age", "ward", "sick"
    assert units(rows(file, False, swapped)) == [0, 1, 2, 3]
    with pytest.raises(fw.FedweaveError):
        rows(file, True, swapped)
    assert units(rows(File(file, LINES[0].split(",")), True, swapped)) == [0, 1, 2, 2]


def test_whether_the_file_fits_does_not_depend_on_a_chosen_value(file):
    def fits(is_wary, *words):
        try:
            return bool(rows(file, is_wary, ward={"kind": "number", "missing": words}))
        except fw.FedweaveError:
            return False

    assert fits(False, "east", "west") and not fits(False, "east")
    assert not fits(True, "east", "west") and not fits(True, "east")
    assert rows(file, age={"kind": "number", "missing": [60]}).column("x")[1] == 0  # still applies


@pytest.fixture
def real(tmp_path, file):
    batch_type = rows(file).batch_type

    @fw.federated_computation(fw.at_clients(fw.SequenceType(batch_type)))
    def total(cohort):
        options = {"clip": 1.0, "noise_multiplier": 10.0, "unit": "patient"}
        own = fw.privacy.sum_over_units(cohort, lambda rows: rows["x"].sum(), **options)
        return fw.federated_sum(own)

    def offer(*names, **changes):
        cohorts = [made.coordinator.data(batch_type, name).batches(2) for name in names]
        made.coordinator._offer("run", [total], cohorts, 20, replace(RECIPE, **changes))
        return total, cohorts

    with federation(tmp_path, ["a"]) as made:
        made.offer = offer
        made.site = made.coordinator.address, made.identities["a"], made.roster, file, made.out("a")
        yield made


@pytest.mark.parametrize(
    ("source", "changes", "said"),
    [
        ("train", {"test": 0.2, "hashed": False}, "chosen by count"),
        ("train", {"unit": None}, "not prepared with 'patient'"),
        ("labels of ward", {}, "the survey's data"),
        ("train", {"features": Features((Category("ward", ("East", "east")),), SICK)}, "two ways"),
    ],
)
def test_a_recipe_that_lets_one_patient_move_others_is_refused(real, source, changes, said):
    real.offer(source, **changes)
    with pytest.raises(fw.FedweaveError, match=said):
        Site(*real.site, approve=bool, policy=BUDGET).check()


def test_all_views_of_a_file_share_a_budget_and_an_empty_one_answers_as_any_other(real):
    total, cohorts = real.offer("train", "test", test=1e-9)
    real.sites["a"] = Rigged(*real.site, approve=bool, policy=BUDGET, tell=print)
    real._run("a")
    real.ready()
    assert real.sites["a"]._setting.data["test"].sizes.sum() == 0
    assert all(real.call(total, cohort) != 0 for cohort in cohorts * 3)
    with pytest.raises(fw.FedweaveError, match="budget is spent"):
        real.call(total, cohorts[1])
