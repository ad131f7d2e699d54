"""DP for rows and for patients, with noise added at each client."""

import warnings

import jax
import numpy as np
import pytest

import fedweave as fw
from fedweave import analytics
from fedweave.analytics import sums
from tests.analytics.table import cohort_of, dp
from tests.needs import public_data

pytestmark = pytest.mark.usefixtures("quick_compiles")

RANGE = {"x": (10, 30)}
BINS = {"x": [10, 20, 30], "ward": ["east", "west"], "sex": ["west", "f"]}
BUILDERS = {
    "count": analytics.count,
    "missing": analytics.missing,
    "mean": analytics.mean,
    "variance": analytics.variance,
    "summary": analytics.summary,
    "covariance": analytics.covariance,
    "quantiles": analytics.quantiles,
    "histogram": lambda type_, **rest: analytics.histogram(type_, BINS, **rest),
}
rng = np.random.default_rng(0)


def table(patient, x, ward, clients):
    ward = np.array(ward, object)
    columns = {"patient": patient, "x": np.array(x, float), "ward": ward, "sex": ward}
    return fw.data.ClientData.from_arrays(columns, clients=clients, dtypes={"x": "float64"})


def flat(result):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(result)])


@pytest.fixture
def raw_sums(monkeypatch):
    """With its last step left out, a statistic gives its noisy sums."""
    whole = sums.Sums.statistic
    monkeypatch.setattr(
        sums.Sums, "statistic", lambda self, name, _: whole(self, name, lambda x: x)
    )


@pytest.mark.parametrize("name", BUILDERS)
def test_the_worst_unit_moves_the_sums_by_the_sensitivity_and_is_not_clipped(name, raw_sums):
    unit, most = ("row", 1) if name in ("missing", "variance") else ("patient", 5)
    kinds = [
        ([np.nan] * 2, ""),
        ([np.inf, -np.inf], "east"),
        ([1e308, 30], "?"),
        ([np.nan, 9], "f"),
    ]
    units = np.append(np.repeat(np.arange(1, 5), 1 if unit == "row" else 40), [0, 0, 0])
    units = rng.permutation(units)
    x, ward = zip(*([([15, 25], "west"), *kinds][k] for k in units), strict=True)
    data = table([f"p{k}" for k in units], x, ward, np.zeros(len(units), int))
    secure = name in ("covariance", "histogram", "mean", "missing")
    protection = dp(unit=unit, max_rows=5, ranges=RANGE, secure=secure)
    columns = {"columns": ["x", "ward"]} if name == "missing" else {}
    statistic = BUILDERS[name](data.batch_type, **columns, protection=protection)

    def released(k):
        with fw.using(seed=0):  # which gives one noise
            return flat(statistic(data.take(np.isin(units, [0, k])).batches(7)))

    moves = np.array([released(k) for k in range(1, 5)]) - released(0)
    worst = moves[np.linalg.norm(moves, axis=1).argmax()]
    assert np.linalg.norm(worst) == pytest.approx(statistic.sensitivity, rel=1e-6)
    assert {*np.abs(worst).round(4)} <= {0, most}


@pytest.fixture(scope="module")
def visits():
    """Patients of three rows each, who are scattered over the rows of four clients."""
    patient = rng.permutation(np.arange(60_000) // 3)
    x = np.where(rng.random((60_000, 2)) < 0.1, np.nan, 10 + 20 * rng.beta(5, 2, (60_000, 2)))
    ward = rng.choice(["east", "west", "f", "north", ""], 60_000, p=[0.4, 0.25, 0.2, 0.1, 0.05])
    return table(patient, x, ward, patient % 4)


@pytest.mark.parametrize("name", BUILDERS)
def test_it_is_near_the_exact_result_and_verifies_before_and_after_saving(name, visits, tmp_path):
    unit = "row" if name in ("count", "histogram") else "patient"
    secure = name in ("count", "quantiles", "summary", "variance")
    protection = analytics.dp(2.0, delta=1e-5, unit=unit, max_rows=3, ranges=RANGE, secure=secure)
    private = BUILDERS[name](visits.batch_type, protection=protection)
    fw.save(private, tmp_path / "statistic.fw")
    loaded = fw.load(tmp_path / "statistic.fw")  # with no host kernel, even for text
    for spend in (private.guarantee, fw.privacy.verify(loaded, delta=1e-5)):
        assert 1.99 < spend.epsilon <= private.guarantee.epsilon == 2.0
        assert (spend.unit, spend.verified, spend.simulated) == (f"one {unit}", True, False)
    with fw.using(seed=0):
        found = private(visits.batches(1000))
    if name in ("histogram", "variance"):
        with fw.using(seed=0):
            np.testing.assert_allclose(flat(loaded(visits.batches(77, shuffle=1))), flat(found))
    assert private.guarantee.simulated

    columns = {} if name == "histogram" else {"columns": "x" if name == "covariance" else [*found]}
    exact = BUILDERS[name](visits.batch_type, **columns, protection=analytics.secure(RANGE))
    counted = name in ("count", "missing", "summary", "histogram")
    noise = 4 * 2 * private.noise_stddev
    np.testing.assert_allclose(
        flat(found), flat(exact(visits.batches(20_000))), atol=noise if counted else 0.25
    )
    assert name == "covariance" or ("patient" in found) == (name == "count")


@pytest.mark.parametrize("secure", [False, True])
def test_each_client_adds_the_promised_noise_afresh(secure, backend):
    protection = dp(unit="row", secure=secure)
    statistic = analytics.histogram("<x=float64[?]>", {"x": np.arange(2001)}, protection=protection)
    cohort = cohort_of(*[[np.nan]] * 9)
    with fw.using(seed=0):
        first, second = (statistic(cohort)["x"]["counts"] for _ in range(2))
    assert statistic.noise_stddev == 2
    assert np.std(first) == pytest.approx(2 * np.sqrt(9), rel=0.06)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.08


def test_a_patients_first_rows_count_and_rows_with_no_id_do_not(raw_sums):
    data = table(["a", "", "a", "b", "a"], [[30]] * 4 + [[10]], ["east"] * 5, [0] * 5)
    protection = dp(unit="patient", max_rows=2, ranges=RANGE)
    statistic = analytics.mean(data.batch_type, protection=protection)

    def released(rows):
        with fw.using(seed=0):
            return flat(statistic(data.take(np.array(rows)).batches(2)))

    count, missing, values = released([True] * 5) - released([False] * 5)
    assert (count, missing, values) == pytest.approx((3, 0, 3), abs=1e-5)


def test_the_mean_age_at_four_hospitals():
    files = sorted(public_data("heart").glob("processed.*.data"))
    ages = [np.loadtxt(file, delimiter=",", usecols=0) for file in files]
    cohort, ranges = cohort_of(*ages), {"x": (0, 100)}
    by_row = analytics.dp(1.0, delta=1e-5, unit="row", ranges=ranges)
    by_client = analytics.dp(1.0, delta=1e-5, max_rows=300, ranges=ranges)
    mean = analytics.mean(cohort.batch_type, protection=by_row)
    with fw.using(seed=0):
        found = np.array([mean(cohort)["x"] for _ in range(50)])
    assert np.concatenate(ages).mean() == pytest.approx(53.5, abs=0.05)
    assert 0.3 < np.sqrt(np.mean((found - 53.5) ** 2)) < 0.8
    with pytest.warns(UserWarning, match="drown this mean.*cohort of 4.*unit='row'"):
        analytics.mean(cohort.batch_type, protection=by_client)(cohort)


def test_too_few_whole_clients_get_a_warning_at_the_callers_line():
    count = analytics.count("<x=float64[?]>", protection=dp(noise_multiplier=3.0, max_rows=2))
    with pytest.warns(UserWarning, match="deviation is 6, .* at most 10") as caught:
        count(cohort_of(*[[1.0]] * 5))
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        count(cohort_of(*[[1.0]] * 6))
    strings = analytics.heavy_hitters("<x=str[?]>", capacity=5, protection=dp(max_rows=1))
    with pytest.warns(UserWarning, match="histogram of declared categories"):
        strings(cohort_of(["a"], ["a"], dtype=object))


TYPE = "<patient=int32[?],x=float32[?],ward=str[?]>"


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: dp(unit="patient", max_rows=None), TypeError, "needs max_rows"),
        (lambda: analytics.dp(1.0, delta=1e-5), TypeError, "unit='client' needs max_rows"),
        (lambda: dp(unit=None), TypeError, "unit must be 'client', 'row' or a column's name"),
        (lambda: analytics.count(TYPE, protection=dp(unit="rows")), KeyError, "got 'rows'"),
        (lambda: analytics.extremes(TYPE, protection=dp(unit="row")), ValueError, "for any unit"),
        (
            lambda: analytics.heavy_hitters(TYPE, protection=dp(unit="patient")),
            ValueError,
            "only whole clients, got unit='patient'",
        ),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, fw.FedweaveError)
