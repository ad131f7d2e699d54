import statistics

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fedweave as fw
from fedweave import analytics
from tests.analytics.table import COLUMNS, POOLED, TYPE, cohort_of

X = "<x=float64[?]>"
SUMMARY = analytics.summary(X, ddof=1)


def test_a_summary_equals_the_pooled_one(cohort):
    found = analytics.summary(TYPE)(cohort)
    blank = (COLUMNS["city"] == "").sum()
    assert found["city"] == {"count": 60 - blank, "missing": blank}
    for name, x in POOLED.items():
        assert_array_equal(found[name]["count"], (~np.isnan(x)).sum(0))
        assert_array_equal(found[name]["missing"], np.isnan(x).sum(0))
        assert_allclose(found[name]["mean"], np.nanmean(x, 0), rtol=1e-14)
        assert_allclose(found[name]["variance"], np.nanvar(x - np.nanmin(x, 0), 0), rtol=1e-12)
        assert_array_equal(found[name]["min"], np.nanmin(COLUMNS[name], 0), strict=True)
        assert_array_equal(found[name]["max"], np.nanmax(COLUMNS[name], 0), strict=True)


def test_each_statistic_alone():
    age = POOLED["age"]
    expected = {
        analytics.count: (~np.isnan(age)).sum(),
        analytics.missing: np.isnan(age).sum(),
        analytics.mean: np.nanmean(age),
        analytics.variance: np.nanvar(age),
    }
    for statistic, value in expected.items():
        assert statistic(X)(cohort_of(age)) == {"x": pytest.approx(value, rel=1e-13)}


def test_extremes_keep_every_bit_of_an_integer():
    cohort = cohort_of([2**62 + 1, 5], [-(2**62) - 3], dtype="int64")
    found = analytics.extremes(cohort.batch_type)(cohort)["x"]
    assert (int(found["min"]), int(found["max"])) == (-(2**62) - 3, 2**62 + 1)


def test_covariance_reads_the_complete_rows(cohort):
    names = ["stamp", "age", "pair", "serial"]
    rows = np.column_stack([POOLED[name] for name in names])[~np.isnan(POOLED["age"])]
    found = analytics.covariance(TYPE, names, ddof=1)(cohort)
    assert_allclose(found, np.cov((rows - rows[0]).T), rtol=1e-10)


def test_a_huge_mean_costs_no_precision():
    values = [1e300, 1e300, 1e300]
    assert SUMMARY(cohort_of(values[:1], values[1:]))["x"]["variance"] == 0
    values = 1e15 + np.arange(40) % 7 / 8
    found = SUMMARY(cohort_of(values[:3], values[3:]))["x"]["variance"]
    assert found == pytest.approx(statistics.variance(values.tolist()), rel=1e-13)


def test_infinities_are_values():
    found = SUMMARY(cohort_of([1, np.inf], [2]))["x"]
    assert (found["count"], found["mean"], found["min"], found["max"]) == (3, np.inf, 1, np.inf)
    assert np.isnan(found["variance"])
    assert np.isnan(SUMMARY(cohort_of([np.inf], [-np.inf]))["x"]["mean"])


def test_one_value_has_no_sample_variance_and_empty_clients_change_nothing():
    found = SUMMARY([[], [{"x": np.zeros(0)}], [{"x": [np.nan, 4.0]}]])["x"]
    assert np.isnan(found.pop("variance"))
    assert found == {"count": 1, "missing": 1, "mean": 4, "min": 4, "max": 4}


def test_histograms_equal_numpys(cohort):
    edges = {"age": [0, 18, 40, 65], "pair": np.linspace(-1, 1, 8), "serial": 2**50 + np.arange(8)}
    found = analytics.histogram(TYPE, {**edges, "city": ["東京", "Bern", "Oslo"]})(cohort)
    for name, own in edges.items():
        for x, counts in zip(
            np.atleast_2d(POOLED[name].T), np.atleast_2d(found[name]["counts"]), strict=True
        ):
            assert_array_equal(counts, np.histogram(x, own)[0])
        assert_array_equal(found[name]["below"], (POOLED[name] < own[0]).sum(0))
        assert_array_equal(found[name]["above"], (POOLED[name] > own[-1]).sum(0))
    cities = COLUMNS["city"].tolist()
    assert found["city"]["counts"].tolist() == [cities.count("東京"), 0, cities.count("Oslo")]
    assert found["city"]["other"] == cities.count("Lima")


def test_quantiles_are_exact(cohort):
    names, q = ["age", "pair", "stamp", "serial"], [0, 0.013, 0.5, 0.9, 1]
    found = analytics.quantiles(TYPE, names, q=q)(cohort)
    for name in names:
        assert_allclose(
            found[name], np.nanquantile(POOLED[name], q, axis=0), rtol=3e-16, atol=1e-14
        )


def test_one_quantile_is_one_number_even_among_infinities():
    median = analytics.quantiles("<x=float32[?]>", q=0.5)
    cohort = cohort_of([-np.inf, -0.0, np.nan], [0, np.inf, np.inf, 7, 9], dtype="float32")
    assert median(cohort) == {"x": 7}
    assert np.isnan(median([[]])["x"])
    assert len(fw.explain(median).phases) == 4
