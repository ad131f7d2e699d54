import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import fedweave as fw
from fedweave.stats.regression import newton
from tests.stats.trials import SECURE, assert_same_fit, dealt, trial

TABLE = trial()
DATA = dealt(TABLE)
FAMILIES = {
    "gaussian": ("score", sm.families.Gaussian()),
    "binomial": ("ill", sm.families.Binomial()),
    "poisson": ("visits", sm.families.Poisson()),
    "gamma": ("cost", sm.families.Gamma(sm.families.links.Log())),
}


def pooled(formula, family="gaussian", table=TABLE, offset=None, **options):
    model = smf.glm(formula, table, family=FAMILIES[family][1], offset=offset)
    return model.fit(tol=1e-14, use_t=family in ("gaussian", "gamma") and not options, **options)


@pytest.mark.parametrize("protection", [None, SECURE], ids=["plain", "secure"])
@pytest.mark.parametrize("family", FAMILIES)
def test_random_trials_agree_with_statsmodels(family, protection):
    formula = f"{FAMILIES[family][0]} ~ age * sex + np.log(dose)"
    for table in map(trial, range(4)):
        ours = fw.stats.glm(
            dealt(table), formula, family, offset="log(days)", protection=protection
        )
        theirs = pooled(formula, family, table, np.log(table.days))
        assert_same_fit(ours, theirs, rtol=2e-6)
        assert (ours.nobs, ours.nmissing) == (theirs.nobs, table.dose.isna().sum())
        for name in "deviance", "pearson_chi2", "scale", "llf", "aic", "df_resid":
            np.testing.assert_allclose(
                getattr(ours, name), getattr(theirs, name), 1e-6, 0, err_msg=name
            )
        names = theirs.params.index
        np.testing.assert_allclose(ours.pvalues[names], theirs.pvalues, rtol=1e-4)
        np.testing.assert_allclose(ours.conf_int(0.1).loc[names], theirs.conf_int(0.1), rtol=1e-4)
        np.testing.assert_allclose(ours.cov_params().loc[names, names], theirs.cov_params(), 1e-4)


def test_robust_standard_errors():
    formula = "visits ~ age * sex + np.log(dose)"
    theirs = pooled(formula, "poisson", cov_type="HC0")
    assert_same_fit(plain := fw.stats.glm(DATA, formula, "poisson", cov_type="HC0"), theirs)
    corrected = fw.stats.glm(DATA, formula, "poisson", cov_type="HC1")
    np.testing.assert_allclose(corrected.bse / plain.bse, (plain.nobs / plain.df_resid) ** 0.5)


@pytest.mark.parametrize(
    "terms",
    [
        "sex * arm",
        "sex:arm",
        "0 + sex:arm",
        "arm / age",
        "age:arm + sex + dose",
        "(age + dose + days) ** 2 - age:days",
        "C(arm, Treatment('placebo')) + sex + I(age ** 2) + np.sqrt(dose)",
        "arm + sex + age + days - 1",
    ],
)
def test_categories_are_coded_and_named_as_in_statsmodels(terms):
    assert_same_fit(fw.stats.glm(DATA, f"score ~ {terms}"), pooled(f"score ~ {terms}"))


@pytest.mark.parametrize(
    "term",
    ["C(stage, reference=10)", "factor(stage, ref='10')", "C(stage, contr.treatment(base=10.0))"],
)
def test_a_number_as_a_category_has_its_levels_in_order_after_the_reference(term):
    fit = fw.stats.glm(DATA, f"score ~ {term}")
    means = TABLE.groupby("stage").score.mean()
    assert [*fit.params.index] == ["Intercept", f"{term}[T.1]", f"{term}[T.2]"]
    np.testing.assert_allclose(fit.params[1:], means[[1, 2]] - means[10])


def test_a_power_in_the_style_of_r_keeps_its_brackets():
    ours = fw.stats.glm(DATA, "score ~ I((age + days)^2) + I(-dose^2)")
    theirs = pooled("score ~ I((age + days)**2) + I(-dose**2)")
    np.testing.assert_allclose(ours.params, theirs.params)


def test_a_dot_is_every_column_that_has_no_other_role():
    data = dealt(TABLE[["clinic", "visits", "age", "dose", "days", "stage"]])
    fit = fw.stats.glm(data, "visits ~ . - stage", offset="log(days)")
    assert [*fit.params.index] == ["Intercept", "age", "dose"]


def test_columns_with_awkward_names():
    names = {"age": "Age (years)", "dose": "ph.dose", "score": "in"}
    fit = fw.stats.glm(dealt(TABLE.rename(columns=names)), "`in` ~ `Age (years)` + log(ph.dose)")
    assert [*fit.params.index] == ["Intercept", "Age (years)", "log(ph.dose)"]
    np.testing.assert_allclose(fit.params, pooled("score ~ age + np.log(dose)").params)


def test_a_filter_and_the_site_as_a_term():
    ours = fw.stats.glm(DATA, "score ~ site", where="age >= 55 & site != 'c'")
    theirs = pooled("score ~ clinic", table=TABLE.query("age >= 55 & clinic != 'c'"))
    assert_same_fit(ours, theirs, names=["Intercept", "site[T.b]", "site[T.d]"])
    assert ours.nmissing == 0


def test_an_outcome_of_two_labels():
    fit = fw.stats.glm(DATA, "sex ~ age * ill + days", "binomial")
    theirs = pooled(
        "male ~ age * ill + days", "binomial", TABLE.assign(male=1 * (TABLE.sex == "male"))
    )
    assert_same_fit(fit, theirs)
    assert "for the odds of 'male'" in fit.title


@pytest.mark.parametrize("protection", [None, SECURE], ids=["plain", "secure"])
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_scales_and_offsets_of_columns_cost_no_accuracy(family, protection):
    """The plain columns are an exact change of basis away, and statsmodels is sound on those."""
    wild = TABLE.assign(age=TABLE.age + 1e9, dose=TABLE.dose * 1e-14, days=TABLE.days * 1e20)
    formula = f"{FAMILIES[family][0]} ~ age + dose + days + stage"
    ours = fw.stats.glm(dealt(wild), formula, family, protection=protection)
    theirs, units = pooled(formula, family), [1, 1e-14, 1e20, 1]
    np.testing.assert_allclose(ours.params[1:] * units, theirs.params[1:], rtol=1e-6)
    np.testing.assert_allclose(ours.bse[1:] * units, theirs.bse[1:], rtol=1e-6)


def test_a_cubic_in_the_year():
    table = TABLE.assign(year=TABLE.age + 1950)
    ours = fw.stats.glm(dealt(table), "score ~ year + I(year^2) + I(year^3) + dose")
    theirs = pooled("score ~ I(age - 60) + I((age - 60)**2) + I((age - 60)**3) + dose")
    np.testing.assert_allclose(ours.params[3:], theirs.params[3:], rtol=1e-6)
    np.testing.assert_allclose(ours.bse[3:], theirs.bse[3:], rtol=1e-6)


@pytest.mark.parametrize("protection", [None, SECURE], ids=["plain", "secure"])
@pytest.mark.parametrize(
    ("terms", "said"),
    [
        ("age + dose + I(3 * age - dose / 7) + days", "7.' is determined by 'age', 'dose' in"),
        ("age + I(age * 0 + 0.1) + dose + days", "0.1.' is determined by 'Intercept' in"),
        ("age + I(age > 200) + dose + days", "'I.age > 200.' is 0 in"),
        ("age + sex + I(sex == 'male') + days", r"determined by 'sex\[T.male\]' in"),
    ],
)
def test_collinear_columns_are_named(terms, said, protection):
    with pytest.raises(fw.FedweaveError, match=f"collinear: .*{said}"):
        fw.stats.glm(DATA, f"score ~ {terms}", protection=protection)


def test_a_sum_that_was_rounded_to_float32_is_collinear_too():
    rows = {name: TABLE[name] for name in ("score", "days", "cost", "age")}
    data = fw.data.ClientData.from_arrays(rows | {"both": TABLE.days + TABLE.cost}, TABLE.clinic)
    with pytest.raises(fw.FedweaveError, match="'both' is determined by 'days', 'cost'"):
        fw.stats.glm(data, "score ~ days + cost + both + age")


@pytest.mark.parametrize("protection", [None, SECURE], ids=["plain", "secure"])
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_group_with_no_events_warns_and_leaves_the_rest_right(family, protection):
    y = FAMILIES[family][0]
    table, formula = TABLE.assign(**{y: TABLE[y] * (TABLE.arm != "low")}), f"{y} ~ age + arm + days"
    with pytest.warns(UserWarning, match=r"Separation.* as 'arm\[T.low\]' grows .*no events"):
        ours = fw.stats.glm(dealt(table), formula, family, protection=protection)
    theirs = pooled(formula, family, table[table.arm != "low"])
    np.testing.assert_allclose(ours.params[theirs.params.index], theirs.params, rtol=1e-6)
    np.testing.assert_allclose(ours.bse[theirs.params.index], theirs.bse, rtol=1e-6)
    assert "Warning: Separation" in str(ours)


def test_robust_errors_give_a_separated_term_no_tight_interval():
    with pytest.warns(UserWarning, match="Separation"):
        fit = fw.stats.glm(
            DATA, "I(visits * (arm != 'low')) ~ age + arm + days", "poisson", cov_type="HC0"
        )
    assert fit.pvalues["arm[T.low]"] > 0.9 and fit.pvalues["age"] < 0.01


@pytest.mark.parametrize("outcome", ["I(days > 3)", "I(days > 0)"])
def test_complete_separation_warns(outcome):
    with pytest.warns(UserWarning, match="Separation") as caught:
        fit = fw.stats.glm(DATA, f"{outcome} ~ days + age + arm", "binomial")
    assert fit.deviance < 1e-6
    assert caught[0].filename == __file__


def test_a_strong_effect_is_not_taken_for_separation():
    rng = np.random.default_rng(1)
    table = TABLE.assign(ill=1.0 * (12 * (TABLE.days - 3) > rng.logistic(size=len(TABLE))))
    formula = "ill ~ days + age + arm"
    assert_same_fit(
        fw.stats.glm(dealt(table), formula, "binomial"), pooled(formula, "binomial", table)
    )


def test_no_convergence_is_an_error(monkeypatch):
    monkeypatch.setattr(newton, "MOST_CALLS", 4)
    with pytest.raises(fw.FedweaveError, match="did not converge in 4 steps"):
        fw.stats.glm(DATA, "ill ~ days + age + arm", "binomial")


def test_a_very_rare_level_warns():
    table = TABLE.assign(arm=TABLE.arm.mask(TABLE.index < 2, "other"))
    with pytest.warns(UserWarning, match="'other' of 'arm' is very rare, with 2 rows"):
        assert_same_fit(
            fw.stats.glm(dealt(table), "score ~ arm + age"),
            pooled("score ~ arm + age", table=table),
        )


def test_each_site_alone():
    """Site b lacks a level, c the reference, and d any usable row."""
    lacking = ((TABLE.clinic == "b") & (TABLE.arm == "low")) | (
        (TABLE.clinic == "c") & (TABLE.arm == "high")
    )
    table, formula = TABLE[~lacking], "ill ~ arm + dose + age"
    fit = fw.stats.glm(dealt(table), formula, "binomial", each_site=True)
    sites = fit.sites.set_index(["site", "term"])
    for site, absent in {"a": [], "b": ["arm[T.low]"], "c": [*fit.params.index[:3]]}.items():
        theirs, ours = pooled(formula, "binomial", table[table.clinic == site]), sites.loc[site]
        assert [*ours.index[ours.estimate.isna()]] == absent
        kept = ours.dropna().index
        np.testing.assert_allclose(
            ours.loc[kept], pd.concat([theirs.params, theirs.bse], axis=1).loc[kept], 1e-6
        )
    assert sites.loc["d"].isna().all(axis=None)

    age = sites.xs("age", level="term").dropna()
    meta = sm.stats.combine_effects(age.estimate.values, age.std_err.values**2)
    expected = [meta.q, 2, meta.test_homogeneity().pvalue, max(meta.i2, 0)]
    np.testing.assert_allclose(fit.heterogeneity.loc["age"], expected)


def test_ratios_are_the_exponentials_with_their_intervals():
    fit = fw.stats.glm(DATA, "ill ~ days + age + arm", "binomial")
    ratios = fit.to_frame(0.01)[["ratio", "ratio_lower", "ratio_upper"]]
    np.testing.assert_allclose(ratios, np.exp(np.c_[fit.params, fit.conf_int(0.01)]))
    assert "odds ratio" in fit.summary() and f"{ratios.ratio['age']:.3f}" in repr(fit)


def test_a_term_is_removed_or_merged_however_it_is_spelled():
    fit = fw.stats.glm(DATA, "score ~ age + AGE + sex + days + log(dose) - Sex - log( `dose` )")
    assert [*fit.params.index] == ["Intercept", "age", "days"]


def test_a_small_difference_of_rounded_columns_is_collinear_too():
    born, seen = 1940 + TABLE.days, 2000 + TABLE.cost
    rows = {"score": TABLE.score, "born": born, "seen": seen, "years": seen - born, "x": TABLE.age}
    data = fw.data.ClientData.from_arrays(rows, TABLE.clinic)
    with pytest.raises(fw.FedweaveError, match="'years' is determined by 'born', 'seen' in"):
        fw.stats.glm(data, "score ~ born + seen + years + x")


def test_the_powers_of_a_float32_year_are_not_collinear():
    table = TABLE.assign(year=2010 + (TABLE.age - 60) // 4)[["clinic", "score", "year"]]
    rounded = fw.data.ClientData.from_arrays({n: table[n] for n in ("score", "year")}, table.clinic)
    formula = "score ~ year + I(year^2) + I(year^3)"
    assert_same_fit(fw.stats.glm(rounded, formula), fw.stats.glm(dealt(table), formula), rtol=1e-4)


@pytest.mark.parametrize("origin", [1e9, 1e10, 1e12])
def test_an_outcome_far_from_zero_converges(origin):
    far, near = (fw.stats.glm(DATA, f"I(score + {c}) ~ age + days") for c in (origin, 0))
    np.testing.assert_allclose(far.params[1:], near.params[1:], atol=1e-15 * origin)
    np.testing.assert_allclose(far.bse, near.bse, rtol=1e-15 * origin)


def test_huge_counts_converge():
    mean = 1e14 * np.exp(TABLE.days)
    table = TABLE.assign(visits=1.0 * np.random.default_rng(0).poisson(mean))
    fit = fw.stats.glm(dealt(table), "visits ~ age + days", "poisson")
    np.testing.assert_allclose(fit.params, [np.log(1e14), 0, 1], atol=1e-7)


def test_an_exact_fit_has_no_standard_errors():
    with pytest.warns(UserWarning, match="fit the outcome exactly"):
        fit = fw.stats.glm(DATA, "I(1e12 * days) ~ age + days")
    assert fit.params["days"] == pytest.approx(1e12)
    assert fit.pvalues.isna().all()
    assert "NA" in str(fit)


def test_a_site_with_a_constant_outcome_does_not_swamp_the_heterogeneity():
    table = TABLE.assign(score=TABLE.score.mask(TABLE.clinic == "c", 7.3))
    fit = fw.stats.glm(dealt(table), "score ~ age + days", each_site=True)
    assert {*fit.sites.dropna().site} == {*"abd"}


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_site_with_no_events_has_no_slope_either(family):
    table = TABLE.assign(ill=TABLE.ill * (TABLE.clinic != "c"))
    fit = fw.stats.glm(dealt(table), "ill ~ age + days", family, each_site=True)
    assert {*fit.sites.dropna().site} == {*"abd"}
    assert (fit.heterogeneity.df == 2).all()


def test_the_slope_of_a_group_with_no_events_is_named():
    table = TABLE.assign(ill=TABLE.ill * (TABLE.sex != "male"))
    with pytest.warns(UserWarning, match=r"as 'sex\[T.male\]', 'sex\[T.male\]:age' grow "):
        fw.stats.glm(dealt(table), "ill ~ sex * age + days", "binomial")
