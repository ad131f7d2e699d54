"""A small table with missing values, large means and clients of differing sizes."""

import functools

import numpy as np
import pytest

import fedweave as fw

rng = np.random.default_rng(0)
ROWS = 60
COLUMNS = {
    "age": np.where(rng.random(ROWS) < 0.2, np.nan, rng.uniform(-5, 90, ROWS)).astype("float32"),
    "stamp": 1e9 + rng.normal(0, 1e-3, ROWS),
    "serial": 2**50 + rng.integers(0, 9, ROWS),
    "pair": rng.normal(size=(ROWS, 2)).astype("float32"),
    "flag": rng.random(ROWS) < 0.3,
    "city": rng.choice(["Oslo", "東京", "Lima", ""], ROWS),
}
RANGES = {
    "age": (-10, 100),
    "stamp": (1e9 - 1, 1e9 + 1),
    "serial": (2**50, 2**50 + 10),
    "pair": (-5, 5),
    "flag": (0, 1),
}
POOLED = {name: COLUMNS[name].astype("float64") for name in RANGES}
DATA = fw.data.ClientData.from_arrays(
    COLUMNS, clients=np.repeat([0, 1, 2, 3], [4, 8, 20, 28]), dtypes={"stamp": "float64"}
)
TYPE, COHORT = DATA.batch_type, DATA.batches(16)
SECURE = fw.analytics.secure(RANGES)

dp = functools.partial(fw.analytics.dp, delta=1e-6, noise_multiplier=2.0, max_rows=30)
FEW_CLIENTS = pytest.mark.filterwarnings("ignore:The noise will drown")


def radius(name):
    return (RANGES[name][1] - RANGES[name][0]) / 2


def cohort_of(*clients, size=16, dtype="float64"):
    return data_of(*clients, dtype=dtype).batches(size)


def data_of(*clients, dtype="float64"):
    """Data with the one column x, from each client's values."""
    owners = np.repeat(np.arange(len(clients)), [len(client) for client in clients])
    x = np.concatenate([np.asarray(client, dtype) for client in clients])
    dtypes = {} if dtype is object else {"x": dtype}
    return fw.data.ClientData.from_arrays({"x": x}, clients=owners, dtypes=dtypes)
