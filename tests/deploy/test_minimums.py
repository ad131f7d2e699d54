"""A standing site's minimum counts. Site c is the one with small cells."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import fedweave as fw
from fedweave.frames.fields import FollowUp
from fedweave.stats.pooling.risk_sets import Observation
from tests.deploy.federations import PATIENCE
from tests.deploy.standing_sites import consortium
from tests.stats.trials import dealt, trial

TABLE = trial(rows=600).query("clinic != 'd'")[
    ["clinic", "age", "sex", "arm", "ill", "time", "died"]
]
TABLE = TABLE.assign(patient=[f"p{k}" for k in range(len(TABLE))], rare=1.0 * (TABLE.age > 65))
TABLE["period"] = np.where(TABLE.time < 9, 1, 2)
AT_C = TABLE.index[TABLE.clinic == "c"]
# Five rows, of two patients.
TABLE.loc[AT_C[:5], ["patient", "arm"]] = [[name, "secret"] for name in ["x", "x", "x", "y", "y"]]
TABLE.loc[AT_C, "rare"] = 1.0 * (AT_C[9] == AT_C)
WITHOUT_C = dealt(TABLE[TABLE.clinic != "c"])


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    tables = {name: own.drop(columns="clinic") for name, own in TABLE.groupby("clinic")}
    data = {name: {"unit": "patient"} for name in tables}
    with consortium(
        tmp_path_factory.mktemp("sites"), tables, data, approve=["standard"]
    ) as running:
        yield running


@pytest.fixture(scope="module")
def visits(sites):
    with sites.hub() as hub:
        yield hub.dataset("visits")


@pytest.mark.parametrize(
    ("function", "arguments", "said"),
    [
        (fw.stats.crosstab, ["arm", "sex"], "a cell of 'arm' has fewer than 3 patients"),
        (fw.stats.crosstab, ["rare", "sex"], "a cell of 'rare' has"),
        (fw.stats.t_test, ["rare", "sex"], "'rare' singles out fewer than 3 patients"),
        (fw.stats.glm, ["age ~ rare"], "'rare' singles out"),
        (fw.stats.glm, ["rare ~ age"], "'rare' singles out"),
    ],
)
def test_a_site_with_a_small_cell_is_left_out_of_every_total(visits, function, arguments, said):
    with pytest.warns(UserWarning, match=f"'c' is left out: Withheld, since {said}"):
        found = function(visits, *arguments)
    expected = function(WITHOUT_C, *arguments)
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame())
    assert found.nobs == expected.nobs and "secret" not in str(found)


def test_a_description_withholds_one_variable_and_keeps_the_others(visits):
    with pytest.warns(UserWarning, match="withheld") as caught:
        found = fw.stats.describe(visits, ["age", "arm", "rare", "patient"], by="sex")
    assert "'c' withheld 'arm', 'patient', 'rare'" in str(caught[-1].message)
    blanked = TABLE.assign(patient="").astype({"rare": float})
    blanked.loc[AT_C, ["arm", "rare"]] = None
    expected = fw.stats.describe(dealt(blanked), ["age", "arm", "rare", "patient"], by="sex")
    pd.testing.assert_frame_equal(found.to_frame(), expected.to_frame())


@pytest.mark.parametrize("where", ["patient == 'p7'", "patient in ['x', 'y']"])
def test_a_query_for_a_patient_or_two_is_refused(visits, where):
    with pytest.raises(fw.FedweaveError, match="fewer than 3 patients are selected"):
        fw.stats.describe(visits, "age", where=where)


def test_a_filter_cannot_ask_whether_one_patient_is_there(visits):
    with pytest.warns(UserWarning, match="No row has the label 'x' in 'patient'"):
        fw.stats.t_test(visits, "age", "sex", where="patient == 'x' or age > 0")


def test_a_model_needs_three_rows_for_each_parameter(visits):
    formula = "age ~ " + " + ".join(f"I(exp(-(time - {k})^2))" for k in range(len(AT_C) // 3))
    offered = visits._coordinator._hub.states
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(fw.FedweaveError, match="3 rows for each"),
    ):
        fw.stats.glm(visits.select(["c", "a"]), formula)
    assert offered(["b"])["b"] == "connected, and not in this request"


def test_sums_by_a_sites_own_times_are_not_standard(sites, visits, monkeypatch):
    monkeypatch.setattr(Observation, "on", lambda self, times: FollowUp(*self, None))
    with ThreadPoolExecutor(1) as pool:
        curves = pool.submit(fw.stats.kaplan_meier, visits, "period", "died")
        assert all("NEITHER STANDARD" in review for review in sites.decide("reject"))
        assert "operator rejected" in str(curves.exception(PATIENCE))


def test_single_times_need_the_operator_and_coarse_ones_do_not(sites, visits):
    coarse = fw.stats.kaplan_meier(visits, "period", "died")
    assert coarse.groups["all"].nevents == TABLE.died.sum() and not sites.waiting("a")
    with ThreadPoolExecutor(1) as pool:
        fine = pool.submit(fw.stats.kaplan_meier, visits, "time", "died")
        assert all("MAY BE OF ONE PATIENT" in review for review in sites.decide("approve"))
        expected = fw.stats.kaplan_meier(dealt(TABLE), "time", "died").to_frame()
        pd.testing.assert_frame_equal(fine.result(PATIENCE).to_frame(), expected)
