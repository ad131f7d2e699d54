"""What holds for every statistic, under every protection."""

import functools

import jax
import numpy as np
import pytest

import fedweave as fw
from fedweave import analytics
from tests.analytics.table import DATA, FEW_CLIENTS, RANGES, SECURE, TYPE, dp

pytestmark = [pytest.mark.usefixtures("quick_compiles"), FEW_CLIENTS]

PROTECTIONS = {
    "plain": None,
    "secure": SECURE,
    "dp": dp(ranges=RANGES, max_rows=2),
    "dp_secure": dp(ranges=RANGES, max_rows=2, secure=True),
}
COLUMNS = {
    **dict.fromkeys(["missing", "mean", "variance", "extremes", "quantiles"], "age"),
    "count": ["age", "city"],
    "summary": "age",
    "covariance": ["age", "flag"],
    "histogram": {"age": [0, 50, 100]},
    "heavy_hitters": "city",
}
CASES = [(n, p) for n in COLUMNS for p in PROTECTIONS if n != "extremes" or p == "plain"]
# Saving and compiling are dear, so there each statistic meets one of the protections.
RUN = [
    *((name, "plain") for name in ["summary", "extremes", "quantiles"]),
    *((name, "secure") for name in ["count", "covariance"]),
    *((name, "dp") for name in ["missing", "mean", "histogram"]),
    *((name, "dp_secure") for name in ["variance", "heavy_hitters"]),
]
NUMERIC = DATA.map(lambda batch: {"age": batch["age"], "flag": batch["flag"]})


def data_for(name):
    return DATA if name in ("count", "heavy_hitters") else NUMERIC


@functools.cache
def built(name, protection):
    build = getattr(analytics, name)
    return build(data_for(name).batch_type, COLUMNS[name], protection=PROTECTIONS[protection])


def seeded(run, data):
    with fw.using(seed=0):
        return jax.tree.leaves(run(data.batches(4)))


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        if np.asarray(b).dtype.kind == "f":
            np.testing.assert_allclose(a, b, rtol=1e-12)
        else:
            np.testing.assert_array_equal(a, b)


def test_no_statistic_is_left_out():
    others = {"HOST_KERNELS", "Protection", "Statistic", "dp", "secure"}
    assert {*analytics.__all__} - others == {*COLUMNS} == {name for name, _ in RUN}


@pytest.mark.parametrize(("name", "protection"), CASES)
def test_what_leaves_the_clients_and_how_they_run(name, protection):
    statistic = built(name, protection)
    phases = fw.explain(statistic).phases
    sent = {upload.protection for phase in phases for upload in phase.uploads}
    assert sent == {"secure" if "secure" in protection else "plain"}
    assert (statistic.guarantee is not None) == ("dp" in protection)
    if "dp" in protection:
        unproved = name == "heavy_hitters"
        assert statistic.guarantee.verified != unproved
        assert ("threshold" in statistic.guarantee.reason) == unproved
    else:
        with pytest.raises(fw.FedweaveError, match="no guarantee would hold"):
            fw.privacy.verify(statistic, delta=1e-6)
    if name not in ("count", "heavy_hitters"):
        assert all(phase.strategy.startswith("one compiled loop") for phase in phases)
    if (name, protection) == ("quantiles", "plain"):
        assert "no mergeable form" in analytics.quantiles.__doc__
    else:
        assert len(phases) == 1
        fw.compiler.to_mergeable_form(statistic)


@pytest.mark.parametrize(("name", "protection"), RUN)
def test_it_is_the_same_saved_and_then_sharded(name, protection, tmp_path):
    statistic, data = built(name, protection), data_for(name)
    fw.save(statistic, tmp_path / "statistic.fw")
    run = fw.load(tmp_path / "statistic.fw", host=analytics.HOST_KERNELS)
    if "dp" in protection:
        derived, stated = fw.privacy.verify(run, delta=1e-6), statistic.guarantee
        assert (derived.epsilon, derived.reason) == (stated.epsilon, stated.reason)
        assert derived.verified == stated.verified
    if name != "quantiles":
        form = fw.compiler.to_mergeable_form(run)
        run = functools.partial(form.run, backends=[fw.backends.Compiled(1)] * 2)
    assert_same(seeded(run, data), seeded(statistic, data))


@pytest.mark.parametrize(("name", "protection"), RUN)
def test_an_empty_cohort_is_like_empty_clients(name, protection):
    statistic, data = built(name, protection), data_for(name)
    found = seeded(statistic, data.select([]))
    assert_same(found, seeded(statistic, data.take(np.zeros(60, bool))))
    numbers = np.concatenate([np.ravel(leaf).astype(float) for leaf in found])
    if "dp" in protection:
        assert np.isfinite(numbers).all()
    else:
        assert not np.nan_to_num(numbers).any()


def test_a_statistic_is_a_step_in_a_larger_computation():
    @fw.federated_computation(fw.at_clients(fw.SequenceType(NUMERIC.batch_type)))
    def doubled(cohort):
        return built("missing", "plain")(cohort)["age"] + built("missing", "secure")(cohort)["age"]

    absent = sum(np.isnan(DATA[client]["age"]).sum() for client in DATA)
    assert doubled(NUMERIC.batches(4)) == 2 * absent


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: analytics.mean("float32[?]"), TypeError, "expected named columns"),
        (lambda: analytics.mean(TYPE, "agee"), KeyError, "No column is named 'agee'"),
        (lambda: analytics.mean(TYPE, 3), KeyError, "No column is named 3"),
        (lambda: analytics.mean(TYPE, ["age", "age"]), ValueError, "named twice"),
        (lambda: analytics.mean(TYPE, []), ValueError, "No column of numbers"),
        (lambda: analytics.mean(TYPE, "city"), TypeError, "expected rows of numbers"),
        (lambda: analytics.mean("<x=float32[?,?]>", "x"), TypeError, "all of one size"),
        (lambda: analytics.mean(TYPE, protection="secure"), TypeError, "expected None"),
        (lambda: analytics.mean(TYPE, "age", protection=dp()), ValueError, "public range"),
        (lambda: analytics.extremes(TYPE, protection=SECURE), ValueError, "raw value"),
        (lambda: analytics.variance(TYPE, ddof=-1), ValueError, "ddof"),
        (lambda: analytics.quantiles(TYPE, q=[50]), ValueError, r"in \[0, 1\]"),
        (lambda: analytics.quantiles(TYPE, q="half"), TypeError, "expected numbers"),
        (lambda: analytics.histogram(TYPE, ["age"]), TypeError, "bin edges"),
        (lambda: analytics.histogram(TYPE, {"age": 10}), ValueError, "np.linspace"),
        (lambda: analytics.histogram(TYPE, {"age": [0, np.nan]}), ValueError, "increasing"),
        (lambda: analytics.histogram(TYPE, {"city": ["a", "a"]}), ValueError, "distinct"),
        (lambda: analytics.heavy_hitters(TYPE, "age"), TypeError, "rows of text"),
        (lambda: analytics.heavy_hitters(TYPE, capacity=10**12), ValueError, "GiB"),
        (lambda: analytics.heavy_hitters(TYPE, protection=dp(max_rows=10**8)), ValueError, "GiB"),
        (lambda: analytics.heavy_hitters(TYPE, top=0), ValueError, "top"),
        (lambda: analytics.secure({"age": (1, 1)}), ValueError, "low < high"),
        (lambda: analytics.secure({"age": (0, np.inf)}), ValueError, "finite"),
        (lambda: analytics.secure((0, 1)), TypeError, "must map"),
        (lambda: analytics.secure(max_rows=2**40), ValueError, "max_rows must be at most"),
        (lambda: dp(1.0), ValueError, "not both"),
        (lambda: dp(noise_multiplier=0), ValueError, "noise_multiplier"),
        (lambda: dp(delta=1), ValueError, "delta"),
        (lambda: dp(secure=SECURE), TypeError, "True or False"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, fw.FedweaveError)
    assert caught.value.location.file == __file__
