"""The demo's data, model and training loop.

The images are the UCI Optical Recognition of Handwritten Digits (Alpaydin and Kaynak, 1998), as
scikit-learn ships them.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import fedweave as fw

CLIENTS, COHORT, ROUNDS = 30, 10, 100


class Digits:
    """A random fifth is held out. Clients differ in how much of the rest they hold, and of what."""

    def __init__(self, seed: int) -> None:
        self._rng = rng = np.random.default_rng(seed)
        pixels, labels = load_digits(return_X_y=True)
        held_out, kept = np.split(rng.permutation(len(labels)), [len(labels) // 5])
        appetite = rng.lognormal(sigma=0.7, size=(CLIENTS, 1)) * rng.dirichlet([1] * 10, CLIENTS)
        owners = [rng.choice(CLIENTS, p=p / p.sum()) for p in appetite.T[labels[kept]]]
        self.train, self.test = (
            fw.data.ClientData.from_arrays({"x": pixels[rows] / 16, "y": labels[rows]}, clients)
            for rows, clients in [(kept, owners), (held_out, ["held out"] * len(held_out))]
        )
        layers = [
            (rng.normal(scale=inputs**-0.5, size=(inputs, outputs)), np.zeros(outputs))
            for inputs, outputs in [(64, 64), (64, 10)]
        ]
        self.model = fw.learning.Model(layers, _loss, self.train.batch_type, {"accuracy": _correct})

    def rounds(self) -> Iterator[dict[str, float]]:
        """Trains, and gives each round's metrics as it ends."""
        process = fw.learning.fed_avg(self.model, optax.sgd(0.1), optax.sgd(1.0, momentum=0.8))
        evaluate = fw.learning.evaluation(self.model)
        state = process.initialize()
        for number in range(1, ROUNDS + 1):
            cohort = self.train.select(self._rng.choice(self.train.client_ids, COHORT, False))
            batches = cohort.batches(10, shuffle=int(self._rng.integers(2**32)))
            state, metrics = process.next(state, batches)
            tested = evaluate(process.get_params(state), self.test.batches(100))
            metrics |= {"test_loss": tested["loss"], "test_accuracy": tested["accuracy"]}
            yield {"round": number} | {name: value.item() for name, value in metrics.items()}


def _logits(layers: Any, batch: Any) -> jax.Array:
    (w1, b1), (w2, b2) = layers
    return jax.nn.relu(batch["x"] @ w1 + b1) @ w2 + b2


def _loss(layers: Any, batch: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(_logits(layers, batch), batch["y"])


def _correct(layers: Any, batch: Any) -> jax.Array:
    return _logits(layers, batch).argmax(-1) == batch["y"]
