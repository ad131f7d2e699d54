"""Softmax regression on patients who have several rows, and DP-SGD on it in plain NumPy."""

import numpy as np
import optax

import fedweave as fw
from tests.learning.problem import PARAMS, loss

_rng = np.random.default_rng(1)
OWNERS = np.repeat([0, 1], [14, 7])
NUMBERS = _rng.integers(0, 4, len(OWNERS))  # The two clients both have a patient 0, and so on.
COLUMNS = {
    "x": _rng.normal(size=(len(OWNERS), 4)).astype(np.float32),
    "y": _rng.integers(0, 3, len(OWNERS)),
    "number": NUMBERS,
    "patient": np.array([f"p{number}" for number in NUMBERS]),
}
DATA = fw.data.ClientData.from_arrays(COLUMNS, OWNERS)
COHORT, MODEL = DATA.batches(4), fw.learning.Model(PARAMS, loss, DATA.batch_type)
RATE, CLIP, STEPS, DIVISOR, MAX_ROWS = 0.5, 1.0, 2, 5, 3
EXACT = {"noise_multiplier": 0.0, "sampling_rate": 1.0}


def local(optimizer=None, **changes):
    """By default it has no noise, and takes every patient in every step."""
    settings = {"clip": CLIP, "steps": STEPS, "expected_batch_size": DIVISOR, "max_rows": MAX_ROWS}
    settings |= EXACT | {"unit": "patient"} | changes
    return fw.learning.dp_sgd(optax.sgd(RATE) if optimizer is None else optimizer, **settings)


def noisy(optimizer=None, **changes):
    return local(optimizer, **{"noise_multiplier": 1.5, "sampling_rate": 0.5} | changes)


def units(client, unit):
    own = np.flatnonzero(client == OWNERS)
    ids = own if unit is None else COLUMNS[unit][own]
    return [own[ids == each][:MAX_ROWS] for each in np.unique(ids)]


def gradient(p, rows):
    """`p` is the weights, with the bias as their last row."""
    x = np.c_[COLUMNS["x"][rows], np.ones(len(rows))]
    odds = np.exp(x @ p)
    return x.T @ (odds / odds.sum(1, keepdims=True) - np.eye(3)[COLUMNS["y"][rows]]) / len(rows)


def expected(unit="patient", rates=(RATE,), pull=0.0):
    """The parameters after one round for each of the `rates`."""
    p = np.vstack([PARAMS["w"], PARAMS["b"]]).astype(float)
    for rate in rates:
        ends = [p, p]
        for client in [0, 1] * STEPS:
            found = [gradient(ends[client], rows) for rows in units(client, unit)]
            total = sum(g * min(1, CLIP / np.linalg.norm(g)) for g in found)
            ends[client] = ends[client] - rate * (total / DIVISOR + pull * (ends[client] - p))
        p = np.mean(ends, axis=0)
    return {"w": p[:-1], "b": p[-1]}


def rounds(process, cohort=COHORT, count=1, backend=None):
    """The last state and metrics. Each round has its own seeded draws."""
    first = getattr(process, "initialize_client", None)
    state, own = process.initialize(), [[first()] * len(cohort)] if first else []
    for step in range(count):
        with fw.using(backend, seed=5, step=step):
            state, metrics, *own = process.next(state, cohort, *own)
    return state, metrics


def trained(process, *args, **kwargs):
    return process.get_params(rounds(process, *args, **kwargs)[0])
