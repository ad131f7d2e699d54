import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fedweave as fw
from fedweave import analytics
from tests.analytics.table import COHORT, POOLED, SECURE, TYPE, cohort_of, radius

pytestmark = pytest.mark.usefixtures("quick_compiles")

STEP = 2.0**-32


def test_a_summary_is_within_its_stated_error(cohort):
    found = analytics.summary(TYPE, protection=SECURE)(cohort)
    for name, x in POOLED.items():
        r = radius(name)
        assert sorted(found[name]) == ["count", "mean", "missing", "variance"]
        assert_array_equal(found[name]["missing"], np.isnan(x).sum(0))
        assert_allclose(found[name]["mean"], np.nanmean(x, 0), rtol=5e-16, atol=r * STEP)
        variance = np.nanvar(x - np.nanmin(x, 0), 0)
        assert_allclose(found[name]["variance"], variance, rtol=0, atol=3 * r**2 * STEP)


def test_covariance_is_within_its_stated_error():
    names = ["age", "stamp", "flag"]
    rows = np.column_stack([POOLED[name] for name in names])[~np.isnan(POOLED["age"])]
    r = [radius(name) for name in names]
    found = analytics.covariance(TYPE, names, protection=SECURE)(COHORT)
    assert np.all(abs(found - np.cov(rows.T, ddof=0)) <= 3 * np.outer(r, r) * STEP)


def test_quantiles_are_within_a_bin():
    q = np.linspace(0, 1, 23)
    found = analytics.quantiles(TYPE, q=q, bins=100, protection=SECURE)(COHORT)
    for name, x in POOLED.items():
        expected = np.nanquantile(x, q, axis=0)
        assert_allclose(found[name], expected, rtol=5e-16, atol=2 * radius(name) / 100)


def test_a_histogram_is_exact():
    found = analytics.histogram(TYPE, {"age": [0, 18, 65]}, protection=SECURE)(COHORT)["age"]
    assert_array_equal(found["counts"], np.histogram(POOLED["age"], [0, 18, 65])[0])
    assert (found["below"], found["above"]) == (sum(POOLED["age"] < 0), sum(POOLED["age"] > 65))


def test_nothing_saturates_silently():
    mean = analytics.mean("<x=float64[?]>", protection=analytics.secure({"x": (0, 8)}, max_rows=3))
    assert mean(cohort_of([8, 8, 8], [0], [np.nan])) == {"x": 6}
    for stray in (100, -1, np.inf):
        with pytest.raises(fw.FedweaveError, match=r"(?s)outside_range\.x.*Widen"):
            mean(cohort_of([1, 2, 3], [stray]))
    with pytest.raises(fw.FedweaveError, match=r"(?s)value\.rows.*max_rows=3"):
        mean(cohort_of([1, 2, 3, 4]))


def test_ten_large_sites_with_every_value_at_the_bound():
    cohort = cohort_of(*[np.full(60_000, 8.0)] * 10, size=4096)
    protection = analytics.secure({"x": (-8, 8)})
    assert analytics.mean(cohort.batch_type, protection=protection)(cohort) == {"x": 8}
