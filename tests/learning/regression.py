"""Least squares on uneven clients, small enough to redo in NumPy."""

import numpy as np

import fedweave as fw

_rng = np.random.default_rng(0)
OWNERS = np.repeat([0, 1, 2], [2, 6, 3])
X = _rng.normal(size=(len(OWNERS), 2)).astype(np.float32)
Y = (X @ [1.0, -1.0] + OWNERS).astype(np.float32)
DATA = fw.data.ClientData.from_arrays({"x": X, "y": Y}, OWNERS)
COHORT, SIZES = DATA.batches(2), np.bincount(OWNERS)
PARAMS = {"b": np.float32(0.5), "w": np.float32([0.1, 0.2])}
FIRST = np.array([0.5, 0.1, 0.2])


def loss(params, batch):
    return (batch["x"] @ params["w"] + params["b"] - batch["y"]) ** 2 / 2


MODEL = fw.learning.Model(PARAMS, loss, DATA.batch_type)


def vector(params):
    return np.hstack([params["b"], params["w"]])


def errors(p, batch):
    return batch["x"] @ p[1:] + p[0] - batch["y"]


def gradient(p, batch):
    error = errors(p, batch)
    return np.hstack([error.sum(), error @ batch["x"]]) / len(error)


def sgd(p, batches, rate):
    for batch in batches:
        p = p - rate * gradient(p, batch)
    return p


def trained(process, rounds=3):
    state = process.initialize()
    for _ in range(rounds):
        state, _ = process.next(state, COHORT)
    return vector(process.get_params(state))


def poisoned(batches):
    return [batch | {"y": batch["y"] * np.nan} for batch in batches]
