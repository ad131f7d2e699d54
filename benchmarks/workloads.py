"""Clients, cohorts and models in ordinary JAX, on text and on Fashion-MNIST.

The images are those of Xiao, Rasul and Vollgraf (2017).
"""

import argparse
import gzip
import math
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FOLDER = Path("/usr/share/datasets/fashion-mnist")
RATE = 0.05


def fashion_mnist() -> dict[str, np.ndarray]:
    """The 60,000 training images and their labels."""
    if not FOLDER.is_dir():
        raise FileNotFoundError(f"{FOLDER} is missing. Run: apt install dataset-fashion-mnist")
    pixels, labels = (
        np.frombuffer(gzip.decompress((FOLDER / name).read_bytes()), np.uint8, offset=header)
        for name, header in [("train-images-idx3-ubyte.gz", 16), ("train-labels-idx1-ubyte.gz", 8)]
    )
    return {"x": pixels.reshape(-1, 784) / np.float32(255), "y": labels.astype(np.int32)}


class Workload(NamedTuple):
    layers: list[tuple[int, ...]]  # (in, out), or (height, width, in, out) for a convolution
    clients: int
    spread: float  # the standard deviation of the logarithm of a client's size
    cohort: int
    batch: int
    rounds: int
    rate: float = RATE

    def columns(self) -> dict[str, np.ndarray]:
        return fashion_mnist()

    def draw(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each client's number of rows, and each round's clients."""
        rng = np.random.default_rng(0)
        shares = rng.lognormal(sigma=self.spread, size=self.clients)
        rows = shares / shares.sum() * 59_000 if self.spread else shares * 60_000 / self.clients
        cohorts = [rng.choice(self.clients, self.cohort, False) for _ in range(self.rounds)]
        return rows.astype(int).clip(1), cohorts

    def params(self) -> list[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng(1)
        weights = [rng.standard_normal(s) / math.sqrt(math.prod(s[:-1])) for s in self.layers]
        return [(w.astype(np.float32), np.zeros(w.shape[-1], np.float32)) for w in weights]


LINEAR = Workload([(784, 10)], clients=3000, spread=1.0, cohort=500, batch=10, rounds=8)
MLP = Workload(
    [(784, 200), (200, 200), (200, 10)], clients=100, spread=0, cohort=10, batch=10, rounds=8
)
CNN = Workload(
    [(5, 5, 1, 32), (5, 5, 32, 64), (3136, 512), (512, 10)],
    clients=600,
    spread=0.7,
    cohort=10,
    batch=20,
    rounds=6,
)


def lax_convolve(images, filters):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(images, filters, (1, 1), "SAME", dimension_numbers=layout)


def lax_pool(images):
    return lax.reduce_window(images, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def loss(params, batch, convolve=lax_convolve, pool=lax_pool):
    """Each example's cross-entropy. Only the baseline replaces `convolve` and `pool`."""
    x, rows = batch["x"], batch["x"].shape[0]
    for w, b in params[:-1]:
        if w.ndim == 4:
            images = x if x.ndim == 4 else x.reshape(rows, 28, 28, 1)
            x = pool(jax.nn.relu(convolve(images, w) + b))
        else:
            x = jax.nn.relu(x.reshape(rows, -1) @ w + b)
    w, b = params[-1]
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ w + b), batch["y"][:, None], 1)[:, 0]


class Char:
    """An LSTM that predicts Shakespeare's next character, with each speaker as a client.

    It is used as a `Workload` is, but has its own `loss`.
    """

    embedding, hidden, cohort, batch, rounds, rate = 16, 128, 10, 8, 6, 1.0

    def __init__(self, data: Path):
        from reproductions.shakespeare import by_speaker  # Late: FedJAX's side has no Fedweave.

        text = Path(data, "shakespeare/tinyshakespeare.txt").read_text("utf-8")
        self.speakers, self.letters = by_speaker(text)
        self.sizes = np.asarray(self.speakers.sizes)

    def columns(self) -> dict[str, np.ndarray]:
        return {name: self.speakers.column(name).astype(np.int32) for name in "xy"}

    def draw(self) -> tuple[np.ndarray, list[np.ndarray]]:
        rng, clients = np.random.default_rng(0), len(self.sizes)
        return self.sizes, [rng.choice(clients, self.cohort, False) for _ in range(self.rounds)]

    def params(self) -> list[tuple[np.ndarray, ...]]:
        """The embedding, the LSTM and the head. The gates are input, forget, cell and output."""
        rng, gates = np.random.default_rng(1), 4 * self.hidden

        def matrix(rows, columns):
            return rng.standard_normal((rows, columns), np.float32) / math.sqrt(rows)

        return [
            (rng.standard_normal((self.letters, self.embedding), np.float32),),
            (matrix(self.embedding, gates), matrix(self.hidden, gates), np.zeros(gates, "f4")),
            (matrix(self.hidden, self.letters), np.zeros(self.letters, "f4")),
        ]

    @staticmethod
    def loss(params, batch):
        """Each piece's mean cross-entropy."""
        (table,), (entering, recurrent, bias), (w, b) = params

        def advance(state, x):
            hidden, cell = state
            i, f, g, o = jnp.split(x @ entering + hidden @ recurrent + bias, 4, -1)
            cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
            hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
            return (hidden, cell), hidden

        zeros = jnp.zeros((batch["x"].shape[0], recurrent.shape[0]))
        _, hidden = lax.scan(advance, (zeros, zeros), table[batch["x"].T])
        chances = jax.nn.log_softmax(hidden @ w + b)
        return -jnp.take_along_axis(chances, batch["y"].T[..., None], 2)[..., 0].mean(0)


class Silos:
    """Eight clients of 40 to 99 rows, who all train in every round."""

    rounds, rate = 6, 0.02
    sizes = np.random.default_rng(0).integers(40, 100, 8)

    def draw(self) -> tuple[np.ndarray, list[np.ndarray]]:
        return self.sizes, [np.arange(len(self.sizes))] * self.rounds


class Transformer(Silos):
    """Pieces of 64 characters, and those that follow them. The text is a module of Python's own."""

    batch = 8

    def columns(self) -> dict[str, np.ndarray]:
        text = np.frombuffer(Path(argparse.__file__).read_text("utf-8").encode("ascii"), np.uint8)
        pieces = np.resize(text, (self.sizes.sum(), 65)).astype(np.int32)
        return {"x": pieces[:, :-1].copy(), "y": pieces[:, 1:].copy()}


class ResNet(Silos):
    """ResNet-20 (He et al., 2016), on images padded to 32 by 32, with their one channel first."""

    batch, widths = 32, (16, 16, 16, 32, 32, 32, 64, 64, 64)

    def columns(self) -> dict[str, np.ndarray]:
        x, y = (column[: self.sizes.sum()] for column in fashion_mnist().values())
        return {"x": np.pad(x.reshape(-1, 1, 28, 28), [(0, 0), (0, 0), (2, 2), (2, 2)]), "y": y}

    def params(self) -> list[tuple[np.ndarray, ...]]:
        """The first convolution, each block's filters, and the head.

        A block that widens has a third filter, for its shortcut, and halves the image.
        Batch normalisation starts from scales of one and offsets of zero.
        """
        rng, blocks, before = np.random.default_rng(1), [], self.widths[0]

        def weight(*shape):
            return rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[:-1]))

        for width in self.widths:
            shortcut = [weight(1, 1, before, width)] if width != before else []
            blocks.append((weight(3, 3, before, width), weight(3, 3, width, width), *shortcut))
            before = width
        first = weight(3, 3, 1, self.widths[0]), np.zeros(self.widths[0], "f4")
        return [first, *blocks, (weight(before, 10), np.zeros(10, "f4"))]
