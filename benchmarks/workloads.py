"""Three models in ordinary JAX, on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017)."""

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
