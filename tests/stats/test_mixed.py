import numpy as np
import pytest
import statsmodels.formula.api as smf

import fedweave as fw
from tests.stats.trials import SECURE, dealt, trial

FORMULA = "score ~ age + sex + dose"


def schools(seed):
    table, rng = trial(seed), np.random.default_rng(seed)
    table["clinic"] = np.where(table.clinic == "d", -1, rng.geometric(0.15, len(table)))
    return table.assign(score=table.score + 2 * np.sin(table.clinic))


@pytest.mark.parametrize("protection", [None, SECURE], ids=["plain", "secure"])
def test_random_trials_agree_with_statsmodels(protection):
    for table in map(schools, range(3)):
        ours = fw.stats.mixed(dealt(table), FORMULA, protection=protection)
        table = table.dropna()
        theirs = smf.mixedlm(FORMULA, table, groups="clinic").fit(method="bfgs", gtol=1e-7)
        np.testing.assert_allclose(ours.params[theirs.fe_params.index], theirs.fe_params, rtol=1e-5)
        variances = [theirs.cov_re.iloc[0, 0], theirs.scale, theirs.llf]
        np.testing.assert_allclose([ours.site_variance, ours.scale, ours.llf], variances, rtol=1e-4)
        assert ours.nsites == table.clinic.nunique()

        # As in R's nlme, the covariance is that of least squares with the variances known.
        x = np.c_[np.ones(len(table)), table.age, table.sex == "male", table.dose]
        shared = table.clinic.values == table.clinic.values[:, None]
        whole = ours.scale * np.eye(len(table)) + ours.site_variance * shared
        np.testing.assert_allclose(
            ours.cov_params(), np.linalg.inv(x.T @ np.linalg.solve(whole, x)), 1e-6
        )


def test_the_scale_of_the_outcome_and_the_columns_does_not_matter():
    table = schools(0)
    plain = fw.stats.mixed(dealt(table), FORMULA)
    wild = fw.stats.mixed(
        dealt(table.assign(score=table.score * 1e-9 + 1e-2, age=table.age + 1e8)), FORMULA
    )
    np.testing.assert_allclose(wild.params[1:] * 1e9, plain.params[1:], rtol=1e-5)
    assert wild.site_variance * 1e18 == pytest.approx(plain.site_variance, rel=1e-5)


def test_sites_that_do_not_differ():
    table = schools(0).dropna()
    table["score"] -= table.groupby("clinic").score.transform("mean")
    with pytest.warns(UserWarning, match="variance is estimated as 0"):
        fit = fw.stats.mixed(dealt(table), FORMULA)
    assert fit.site_variance == 0
    np.testing.assert_allclose(fit.bse, fw.stats.glm(dealt(table), FORMULA).bse)


def test_each_site_gets_a_linear_regression():
    data = dealt(trial())
    fits = (fit(data, FORMULA, each_site=True) for fit in (fw.stats.mixed, fw.stats.glm))
    assert next(fits).sites.equals(next(fits).sites)


@pytest.mark.parametrize(
    ("clients", "formula"),
    [([0] * 400, FORMULA), (range(400), FORMULA), ("clinic", "score ~ site")],
)
def test_variances_that_cannot_be_told_apart(clients, formula):
    with pytest.raises(fw.FedweaveError, match="cannot be told from the rest"):
        fw.stats.mixed(dealt(trial(), clients), formula)


def test_an_outcome_that_the_terms_fit_exactly():
    with pytest.raises(fw.FedweaveError, match="no residual variance"):
        fw.stats.mixed(dealt(trial()), "I(2 * dose + 1) ~ age + sex + dose")
