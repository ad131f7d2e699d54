"""`describe`, `crosstab` and `t_test`."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import fedweave as fw
from tests.stats.trials import SECURE, dealt, trial

TABLE = trial()
TABLE.loc[::7, "arm"] = None
DATA = dealt(TABLE)

both = pytest.mark.parametrize("protection", [None, SECURE], ids=["plain", "secure"])


@both
def test_a_description_is_that_of_pandas(protection):
    table = TABLE.assign(score=TABLE.score * 1e-7 - 68e-7, cost=TABLE.cost + 1e9)
    columns = ["dose", "arm", "score", "cost", "C(stage)"]
    found = fw.stats.describe(dealt(table), columns, by="sex", protection=protection)
    cells = found.to_frame().set_index(["variable", "level", "group"]).sort_index()
    assert [*found.to_frame().variable.unique()] == columns
    for group, own in [("Overall", table), *table.groupby("sex")]:
        assert found.sizes[group] == len(own)
        for name in "dose", "score", "cost":
            x, ours = own[name], cells.loc[name, "", group]
            np.testing.assert_allclose(
                ours[["q1", "median", "q3"]], x.quantile([0.25, 0.5, 0.75]), 1e-15
            )
            expected = [x.count(), x.isna().sum(), x.mean(), (x - x.mean()).std()]
            np.testing.assert_allclose(ours[["n", "missing", "mean", "sd"]], expected, rtol=1e-6)
        for level, count in own.arm.value_counts().items():
            expected = [count, own.arm.isna().sum(), 100 * count / own.arm.count()]
            np.testing.assert_allclose(
                cells.loc["arm", level, group][["n", "missing", "percent"]], expected
            )
    assert [line for line in found.table.index if "stage" in line] == [
        f"C(stage) = {level}, n (%)" for level in (1, 2, 10)
    ]
    assert found.table.loc["arm, missing", "Overall"] == "58"


def test_every_column_is_described_but_names():
    table = trial(rows=600)[["clinic", "dose", "sex"]].assign(
        name=[f"p{k}" for k in range(600)], blank=""
    )
    with pytest.warns(UserWarning, match="Left out 'name', with more than 500 labels"):
        found = fw.stats.describe(dealt(table), by="site")
    assert {*found.to_frame().variable} == {"dose", "sex", "blank"}
    assert found.table.loc["dose, mean (SD)", "d"] == "NA (NA)"
    assert found.table.loc["blank, missing", "Overall"] == "600"
    with pytest.raises(fw.FedweaveError, match="'name' has more than 500 labels"):
        fw.stats.describe(dealt(table), "name")


@both
def test_a_cross_table_is_that_of_scipy(protection):
    found = fw.stats.crosstab(DATA, rows="arm", columns="age >= 60", protection=protection)
    counts = pd.crosstab(TABLE.arm, TABLE.age >= 60)
    assert found.counts.values.tolist() == counts.values.tolist()
    assert ([*found.counts.index], [*found.counts.columns]) == ([*counts.index], ["0", "1"])
    statistic, pvalue, df, _ = scipy.stats.chi2_contingency(counts, correction=False)
    np.testing.assert_allclose([found.statistic, found.pvalue, found.df], [statistic, pvalue, df])
    assert found.nmissing == 58


def test_a_sparse_cross_table_warns():
    with pytest.warns(UserWarning, match="3 of the 6 cells expect fewer than 5"):
        fw.stats.crosstab(DATA, rows="arm", columns="age >= 82")


def test_long_labels_that_begin_alike_stay_apart():
    labels = {"high": "é" * 150 + "a", "low": "é" * 150 + "b", "placebo": "é" * 24}
    found = fw.stats.crosstab(dealt(TABLE.assign(arm=TABLE.arm.map(labels))), "arm", "ill")
    assert [*found.counts.index] == sorted(labels.values())


@both
def test_a_t_test_is_that_of_scipy(protection):
    data = dealt(TABLE.assign(dose=TABLE.dose + 1e7))
    found = fw.stats.t_test(data, column="dose", by="sex", protection=protection)
    groups = (own.dropna() for _, own in TABLE.groupby("sex").dose)
    theirs = scipy.stats.ttest_ind(*groups, equal_var=False)
    expected = [theirs.statistic, theirs.df, theirs.pvalue, *theirs.confidence_interval()]
    ours = found.to_frame().loc[0, ["statistic", "df", "pvalue", "lower", "upper"]]
    np.testing.assert_allclose(ours.astype(float), expected, rtol=1e-6)


def test_names_stay_text_in_a_terminal_and_a_notebook():
    labels = {"high": "<b>$x$", "low": "\x1b[2J\nlow", "placebo": "</table>"}
    found = fw.stats.crosstab(dealt(TABLE.assign(arm=TABLE.arm.map(labels))), "arm", "ill")
    assert "\x1b" not in str(found) and r"\x1b[2J\nlow" in str(found)
    page = found._repr_html_()
    assert "<b>" not in page and "&lt;b&gt;$x$" in page and page.count("</table>") == 1
    assert found.summary()._repr_html_() == page


def test_two_spellings_of_a_column_are_described_once():
    data = dealt(trial()[["clinic", "age", "sex"]])
    once = fw.stats.describe(data, ["age"], by="sex").table
    assert fw.stats.describe(data, ["age", "`Age`"], by="sex").table.equals(once)
    assert fw.stats.describe(data, by="`Sex`").table.equals(once)
