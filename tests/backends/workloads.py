"""Small programs and data that several of the backends' tests run."""

import jax
import jax.numpy as jnp
import numpy as np

import fedweave as fw

BATCH = fw.to_type({"x": "float32[?,3]", "y": "float32[?]"})
START = np.array([0.1, -0.2, 0.3], np.float32)


def training(summary=jnp.mean):
    """A new round of FedAvg, whose loss is the `summary` of a batch's squared errors."""

    def step(w, batch):
        return w - 0.05 * jax.grad(lambda w: summary((batch["x"] @ w - batch["y"]) ** 2))(w)

    def train(w, batches):
        return fw.sequence_reduce(batches, w, step)

    @fw.federated_computation("float32[3]@SERVER", fw.at_clients(fw.SequenceType(BATCH)))
    def one_round(w, cohort):
        return fw.federated_mean(fw.federated_map(train, (fw.federated_broadcast(w), cohort)))

    return one_round


def rows(count, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 3)).astype(np.float32)
    return {"x": x, "y": x.sum(axis=1)}


def client_data(sizes, seed=0):
    owners = np.repeat([f"{k:06}" for k in range(len(sizes))], sizes)
    return fw.data.ClientData.from_arrays(rows(len(owners), seed), clients=owners)


def on_reference(computation, *arguments):
    with fw.using(fw.backends.Reference()):
        return computation(*arguments)


class Unsized:
    """A re-iterable with no len()."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)
