import jax
import numpy as np
import pytest

import fedweave as fw
from fedweave import analytics
from fedweave.analytics import sums
from tests.analytics.table import FEW_CLIENTS, cohort_of, data_of, dp

pytestmark = [pytest.mark.usefixtures("quick_compiles"), FEW_CLIENTS]

X, RANGE = "<x=float64[?,2]>", {"x": (10, 30)}
BUILDERS = {
    "count": analytics.count,
    "missing": analytics.missing,
    "mean": analytics.mean,
    "variance": analytics.variance,
    "covariance": analytics.covariance,
    "quantiles": analytics.quantiles,
    "histogram": lambda type_, **rest: analytics.histogram(type_, {"x": [10, 20, 30]}, **rest),
}
rng = np.random.default_rng(0)


@pytest.fixture(scope="module")
def hostile():
    """One client for each kind of row that is at the limits, or past them."""
    rows = [[np.nan] * 2, [np.inf, -np.inf], [1e308, 30], [np.nan, 10]]
    clients = [np.tile(row, (n, 1)) for row, n in zip(rows, [7, 10**6, 5, 99], strict=True)]
    return data_of(rng.uniform(10, 30, (4, 2)), *clients)


@pytest.mark.parametrize("name", BUILDERS)
def test_one_hostile_client_moves_the_sums_by_at_most_the_sensitivity(name, hostile, monkeypatch):
    # With its last step left out, a statistic gives its noisy sums, and one seed gives one noise.
    whole = sums.Sums.statistic
    monkeypatch.setattr(
        sums.Sums, "statistic", lambda self, name, _: whole(self, name, lambda x: x)
    )
    secure = name in ("missing", "variance", "covariance", "histogram")
    statistic = BUILDERS[name](X, protection=dp(max_rows=5, ranges=RANGE, secure=secure))

    def released(ids):
        with fw.using(seed=0):
            result = statistic(hostile.select(ids).batches(8192))
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result)])

    moves = [np.linalg.norm(released([0, k]) - released([0])) for k in range(1, 5)]
    assert np.max(moves) == pytest.approx(statistic.sensitivity, rel=1e-9)


def test_every_count_has_the_promised_noise_afresh_even_for_no_clients(backend):
    edges = {"x": np.arange(2001)}
    statistic = analytics.histogram("<x=float32[?]>", edges, protection=dp(secure=True))
    with fw.using(seed=0):
        first, second = (statistic([])["x"]["counts"] for _ in range(2))
    assert statistic.noise_stddev == 2 * 30
    assert np.std(first) == pytest.approx(60, rel=0.06)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.08


@pytest.fixture(scope="module")
def many():
    x = 10 + 20 * rng.beta(5, 1.2, (8000, 2))
    return x, cohort_of(*x.reshape(-1, 4, 2))


def errors(statistic, cohort, error):
    with fw.using(seed=1):
        return np.array([error(statistic(cohort)) for _ in range(30)])


def test_means_and_variances_are_within_their_stated_error(many):
    x, cohort = many
    statistic = analytics.summary(X, protection=dp(max_rows=4, ranges=RANGE, secure=True))
    unit = statistic.noise_stddev / len(x)
    found = errors(
        statistic, cohort, lambda r: [r["x"]["mean"] - x.mean(0), r["x"]["variance"] - x.var(0)]
    )
    stated = np.array([1.5 * 10 * unit, 2.5 * 10**2 * unit])
    measured = np.sqrt(np.mean(found**2, axis=(0, 2)))
    assert np.all((stated / 4 < measured) & (measured < stated))


def test_covariance_is_symmetric_and_within_its_stated_error(many):
    x, cohort = many
    statistic = analytics.covariance(X, protection=dp(max_rows=4, ranges=RANGE))
    found = errors(statistic, cohort, lambda matrix: matrix - np.cov(x.T, ddof=0))
    np.testing.assert_allclose(found, found.swapaxes(1, 2), atol=1e-12)
    assert 0 < np.sqrt(np.mean(found**2)) < 2.5 * 10**2 * statistic.noise_stddev / len(x)


def test_quantiles_are_within_their_stated_error(many):
    x, cohort = many
    q = np.array([0.2, 0.5, 0.8])
    statistic = analytics.quantiles(X, q=q, protection=dp(max_rows=4, ranges=RANGE))
    found = errors(statistic, cohort, lambda result: result["x"])
    slack, width = 2.5 * statistic.noise_stddev * 16 / len(x), 20 / 256
    assert np.all(found >= np.quantile(x, q - slack, axis=0) - width)
    assert np.all(found <= np.quantile(x, q + slack, axis=0) + width)


def test_a_large_client_weighs_as_much_as_max_rows_and_values_are_clipped():
    protection = dp(max_rows=2, ranges={"x": (0, 10)})
    cohort = cohort_of(*[[0, 0], [99] * 16] * 2000)
    with fw.using(seed=0):
        found = analytics.mean(cohort.batch_type, protection=protection)(cohort)
    assert found["x"] == pytest.approx(5, abs=0.02)


def test_noise_is_calibrated_to_epsilon_and_the_guarantee_says_what_it_rests_on():
    protection = analytics.dp(0.5, delta=1e-6, max_rows=3, secure=True)
    statistic = analytics.count("<x=float32[?]>", protection=protection)
    assert 0.499 < fw.privacy.epsilon(statistic.noise_stddev / 3, 1, 1, 1e-6) <= 0.5
    assert statistic([]) != statistic([])
    assert str(statistic.guarantee) == (
        "epsilon 0.5 at delta 1e-06, for adding or removing one whole client (PLD, one call). "
        "Trusted: the coordinator, which adds the noise and sees only the sum."
    )
    with fw.using(seed=0):
        statistic([])
    assert statistic.guarantee.simulated
