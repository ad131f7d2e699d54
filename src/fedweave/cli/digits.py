"""The demo's data, partition and model. Its runs' `config.toml` names these functions.

The images are the UCI Optical Recognition of Handwritten Digits (Alpaydin and Kaynak, 1998), as
scikit-learn ships them.
"""

from typing import Any

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import fedweave as fw
from fedweave.data import ClientData


def images() -> ClientData:
    pixels, labels = load_digits(return_X_y=True)
    return ClientData.from_arrays({"x": pixels / 16, "y": labels}, ["all"] * len(labels))


def uneven(data: ClientData, clients: int, seed: int) -> ClientData:
    """A non-IID partition: clients differ in how many images they hold, and of which digits."""
    rng, labels = np.random.default_rng(seed), data.column("y")
    shares = rng.lognormal(sigma=0.7, size=(clients, 1)) * rng.dirichlet([1] * 10, clients)
    owners = [rng.choice(clients, p=p / p.sum()) for p in shares.T[labels]]
    return data.take(np.arange(len(labels)), owners)


def network(data: ClientData, seed: int) -> "fw.learning.Model":
    rng = np.random.default_rng(seed)
    layers = [
        (rng.normal(scale=inputs**-0.5, size=(inputs, outputs)), np.zeros(outputs))
        for inputs, outputs in [(64, 64), (64, 10)]
    ]
    return fw.learning.Model(layers, _loss, data.batch_type, {"accuracy": _correct})


def _logits(layers: Any, batch: Any) -> jax.Array:
    (w1, b1), (w2, b2) = layers
    return jax.nn.relu(batch["x"] @ w1 + b1) @ w2 + b2


def _loss(layers: Any, batch: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(_logits(layers, batch), batch["y"])


def _correct(layers: Any, batch: Any) -> jax.Array:
    return _logits(layers, batch).argmax(-1) == batch["y"]
