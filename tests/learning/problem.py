"""The softmax regression of the recorded vectors."""

import json
from pathlib import Path

import jax
import numpy as np
import optax

import fedweave as fw

VECTORS = json.loads((Path(__file__).parents[1] / "vectors/learning.json").read_text())
BATCH_SIZE, CLIENTS = VECTORS["problem"]["batch_size"], VECTORS["problem"]["clients"]
DATA = fw.data.ClientData.from_arrays(
    {name: np.concatenate([client[name] for client in CLIENTS]) for name in "xy"},
    clients=[k for k, client in enumerate(CLIENTS) for _ in client["y"]],
)


def params_of(recorded):
    return {name: np.array(recorded[name], np.float32) for name in "wb"}


def logits(params, batch):
    return batch["x"] @ params["w"] + params["b"]


def loss(params, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, batch), batch["y"])


def correct(params, batch):
    return logits(params, batch).argmax(-1) == batch["y"]


PARAMS = params_of(VECTORS["problem"]["init"])
MODEL = fw.learning.Model(PARAMS, loss, DATA.batch_type, metrics={"accuracy": correct})


def assert_close(found, expected, atol=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=atol), found, expected)
