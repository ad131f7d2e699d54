"""Under a seed, whole-client DP keeps giving the same results. Never rewrite the golden file."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import fedweave as fw
from tests.analytics.table import COLUMNS, RANGES, dp

pytestmark = pytest.mark.usefixtures("quick_compiles")

GOLDEN = Path(__file__).with_name("golden_dp.json")
DATA = fw.data.ClientData.from_arrays(COLUMNS, clients=np.sqrt(np.arange(60) * 9).astype(int))
NUMERIC = DATA.map(lambda batch: {name: batch[name] for name in ["age", "pair", "flag"]})
ARGUMENTS = {
    "count": (DATA, {"columns": ["age", "city"]}),
    "missing": (NUMERIC, {"columns": "age"}),
    "mean": (NUMERIC, {"columns": ["pair", "age"]}),
    "variance": (NUMERIC, {"columns": "age"}),
    "summary": (DATA, {"columns": ["age", "city"]}),
    "covariance": (NUMERIC, {"columns": ["age", "flag"]}),
    "histogram": (DATA, {"columns": {"city": ["Oslo", "Lima"], "age": [0, 50, 100]}}),
    "quantiles": (NUMERIC, {"columns": "age", "bins": 8}),
    "heavy_hitters": (DATA, {"columns": "city", "capacity": 10}),
}


def outcome(name, secure):
    data, arguments = ARGUMENTS[name]
    protection = dp(ranges=RANGES, max_rows=3, noise_multiplier=0.5, secure=secure)
    statistic = getattr(fw.analytics, name)(data.batch_type, **arguments, protection=protection)
    with fw.using(seed=7):
        result = statistic(data.batches(8))
    found = [x for leaf in jax.tree.leaves(result) for x in np.ravel(leaf).tolist()]
    return [statistic.guarantee.epsilon, statistic.sensitivity, statistic.noise_stddev, *found]


@pytest.mark.parametrize(
    ("name", "secure"),
    [*((name, False) for name in ARGUMENTS), *((n, True) for n in ["summary", "heavy_hitters"])],
)
def test_the_epsilon_the_sensitivity_and_the_noise_do_not_change(name, secure):
    expected = json.loads(GOLDEN.read_text("utf-8"))[name + " secure" * secure]
    near = [pytest.approx(x, rel=1e-7) if isinstance(x, float) else x for x in expected]
    assert outcome(name, secure) == near
