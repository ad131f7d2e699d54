import numpy as np
import pytest
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight, survdiff

import fedweave as fw
from fedweave.stats.pooling import levels
from tests.stats.trials import SECURE, assert_same_fit, dealt, trial

TABLE = trial()
DATA, NAMES = dealt(TABLE), ["age", "sex[T.male]", "dose"]
TERMS, OUTCOME = "age + sex + dose", {"duration": "time", "event": "died"}


def pooled(table, ties="efron", entry=None, by_site=False):
    table = table.dropna()
    x = np.c_[table.age, table.sex == "male", table.dose]
    options = {"entry": entry and table[entry], "strata": table.clinic if by_site else None}
    return PHReg(table.time, x, table.died, ties=ties, **options).fit(tol=1e-13)


@pytest.mark.parametrize("by_site", [False, True])
@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("entry", [None, "start"])
def test_cox_agrees_with_statsmodels(entry, ties, by_site):
    for table in map(trial, range(2)):
        ours = fw.stats.cox(dealt(table), TERMS, **OUTCOME, entry=entry, ties=ties, by_site=by_site)
        assert_same_fit(ours, theirs := pooled(table, ties, entry, by_site), names=NAMES)
        np.testing.assert_allclose(
            [ours.llf, ours.llnull], [theirs.llf, theirs.model.loglike(np.zeros(3))]
        )
        assert ours.nevents == table.dropna().died.sum()


@pytest.mark.parametrize("by_site", [False, True])
def test_cox_with_badly_scaled_columns_under_secure_sums(by_site):
    wild = dealt(TABLE.assign(age=TABLE.age * 1e6 + 1e13, dose=TABLE.dose * 1e-12))
    ours = fw.stats.cox(wild, TERMS, **OUTCOME, by_site=by_site, protection=SECURE)
    theirs = pooled(TABLE, by_site=by_site)
    np.testing.assert_allclose(ours.params * [1e6, 1, 1e-12], theirs.params, rtol=1e-6)
    np.testing.assert_allclose(ours.bse * [1e6, 1, 1e-12], theirs.bse, rtol=1e-6)


def test_cox_with_many_distinct_times_and_batches():
    table = trial(rows=3000)
    table["time"] += np.random.default_rng(0).random(3000)
    assert_same_fit(fw.stats.cox(dealt(table), TERMS, **OUTCOME), pooled(table), names=NAMES)


def test_a_row_is_not_at_risk_at_its_own_entry():
    whole = fw.stats.cox(
        dealt(TABLE.assign(start=TABLE.start - 0.5)), TERMS, **OUTCOME, entry="start"
    )
    assert_same_fit(whole, pooled(TABLE, entry="start"), names=NAMES)


@pytest.mark.parametrize("by_site", [False, True])
def test_cox_at_each_site(by_site):
    sites = fw.stats.cox(DATA, TERMS, **OUTCOME, by_site=by_site, each_site=True).sites
    for site in "abc":
        own, theirs = sites[sites.site == site], pooled(TABLE[TABLE.clinic == site])
        np.testing.assert_allclose(
            own[["estimate", "std_err"]], np.c_[theirs.params, theirs.bse], 1e-6
        )
    assert sites[sites.site == "d"].estimate.isna().all()


@pytest.mark.parametrize("by_site", [False, True])
def test_cox_warns_of_a_group_with_no_events(by_site):
    with pytest.warns(UserWarning, match=r"'sex\[T.male\]' grows .*no events"):
        fit = fw.stats.cox(DATA, TERMS, "time", "died and sex == 'female'", by_site=by_site)
    women = fw.stats.cox(DATA, "age + dose", **OUTCOME, where="sex == 'female'", by_site=by_site)
    np.testing.assert_allclose(fit.params[["age", "dose"]], women.params, rtol=1e-6)


@pytest.mark.parametrize("by_site", [False, True])
def test_cox_warns_of_a_column_that_orders_the_events(by_site):
    with pytest.warns(UserWarning, match=r"Separation.*'time'"):
        fw.stats.cox(DATA, "age + time + dose", **OUTCOME, ties="breslow", by_site=by_site)


def test_a_property_of_the_site_cannot_be_estimated_within_sites():
    with pytest.raises(
        fw.FedweaveError, match=r"collinear within the risk sets: .I.site == 'a'.. does"
    ):
        fw.stats.cox(DATA, "age + I(site == 'a') + dose", **OUTCOME, by_site=True)


def test_too_many_times_are_refused(monkeypatch):
    monkeypatch.setattr(levels, "MOST_TIMES", 10)
    with pytest.raises(fw.FedweaveError, match="more than 10 distinct times"):
        fw.stats.cox(DATA, TERMS, **OUTCOME)


@pytest.mark.parametrize("protection", [None, SECURE], ids=["plain", "secure"])
@pytest.mark.parametrize("entry", [None, "start"])
def test_curves_and_the_log_rank_test_agree_with_statsmodels(entry, protection):
    curves = fw.stats.kaplan_meier(DATA, **OUTCOME, by="arm", entry=entry, protection=protection)
    assert [*curves.groups] == ["high", "low", "placebo"]
    for arm, own in TABLE.groupby("arm"):
        ours, theirs = curves.groups[arm], SurvfuncRight(own.time, own.died, entry and own[entry])
        np.testing.assert_array_equal(ours.times, theirs.surv_times)
        np.testing.assert_allclose(ours.survival(ours.times + 0.5), theirs.surv_prob)
        np.testing.assert_allclose(ours.std_err(ours.times), theirs.surv_prob_se)
        assert (ours.median, ours.nobs) == (theirs.quantile(0.5), len(own))
        with np.errstate(all="ignore"):
            assert ours.median_conf_int() == theirs.quantile_ci(0.5, method="cloglog")
        start = own[entry] if entry else -1
        at_risk = [((start < time) & (own.time >= time)).sum() for time in curves.at_risk.columns]
        assert [*curves.at_risk.loc[arm]] == at_risk
    statistic, pvalue = survdiff(TABLE.time, TABLE.died, TABLE.arm, entry=entry and TABLE[entry])
    np.testing.assert_allclose(curves.logrank, [statistic, 2, pvalue])
    assert [*curves.to_frame().group.unique()] == [*curves.groups]


def small(times, died, **others):
    rows = {"time": times, "died": died, **others}
    return fw.data.ClientData.from_arrays(rows, [k % 2 for k in range(len(times))])


def test_a_curve_at_its_edges():
    """These times are float32, and the curve rests at a half."""
    curves = fw.stats.kaplan_meier(small([0.1, 0.2, 0.4, 0.7], [1] * 4), **OUTCOME, at=[0, 0.4, 9])
    curve = curves.groups["all"]
    np.testing.assert_allclose(curve.survival([0, 0.1, 0.7, np.nan]), [1, 0.75, 0, np.nan])
    assert curve.median == pytest.approx(0.3) and curve.conf_int(0) == (1, 1)
    assert curves.at_risk.values.tolist() == [[4, 2, 0]] and curves.logrank is None


def test_a_group_with_no_events_has_no_median():
    data = small([1, 2, 3, 4], [0, 1, 0, 1], arm=["a", "b", "a", "b"])
    with pytest.warns(UserWarning, match="The group 'a' has no events"):
        curves = fw.stats.kaplan_meier(data, **OUTCOME, by="arm")
    assert np.isnan(curves.groups["a"].median) and curves.groups["a"].survival(9) == 1
    assert "NA" in str(curves)
    with pytest.warns(UserWarning, match="has no events"):
        assert fw.stats.kaplan_meier(data, "time", "died > 1").to_frame().empty


@pytest.mark.parametrize("by_site", [False, True])
def test_cox_with_late_entry_into_periods_of_very_different_risk(by_site):
    """No two periods share a risk set, so a shift of a column in each must change nothing."""
    period = np.arange(len(TABLE)) % 5
    table = TABLE.assign(start=TABLE.start + 1000 * period, time=TABLE.time + 1000 * period)
    shifted = table.assign(age=table.age + 700 * np.array([1, -1, 0, 1, -1])[period])
    ours, level = (
        fw.stats.cox(dealt(each), TERMS, **OUTCOME, entry="start", by_site=by_site)
        for each in (shifted, table)
    )
    assert_same_fit(ours, level)
