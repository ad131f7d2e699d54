"""Four hospitals' records of heart disease, as in FLamby (Ogier du Terrail et al., 2022)."""

import json

import jax.numpy as jnp
import numpy as np
import optax

import fedweave as fw
from reproductions.findings import Finding

INPUTS = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"]
COLUMNS = [*INPUTS, "slope", "ca", "thal", "num"]
LEVELS = {"cp": [2, 3, 4], "restecg": [1, 2]}  # each without its first
PUBLISHED, TOLERANCE, SEEDS = 0.748, 0.04, range(5)


def reproduce(folder):
    train, test = load(folder)
    scores = [accuracy(train, test, seed) for seed in SEEDS]
    ours, met = np.mean(scores), abs(np.mean(scores) - PUBLISHED) <= TOLERANCE
    spread = f"{ours:.3f} ± {np.std(scores):.3f}"
    yield Finding("Four heart hospitals", "Accuracy", spread, f"{PUBLISHED} ± 0.027", met)


def load(folder):
    """Each hospital scales by its own training rows, and the test rows by all of theirs."""
    numbers = dict.fromkeys(COLUMNS, "number")
    split = json.loads((folder / "flamby_split.json").read_text("utf-8"))
    rows = {"train": [], "test": []}
    for hospital, lines in split.items():
        data = fw.data.load(folder / f"processed.{hospital}.data", columns=COLUMNS, schema=numbers)
        plain = [data.column(name) for name in INPUTS if name not in LEVELS]
        one_hot = [data.column(name) == k for name, levels in LEVELS.items() for k in levels]
        x, y = np.stack(plain + one_hot, axis=1), data.column("num") != 0
        for side, chosen in rows.items():
            chosen.append((x[lines[side]], y[lines[side]]))
    everyone = np.concatenate([x for x, _ in rows["train"]])

    def clients(side, scale_by):
        x = np.concatenate([(x - (z := scale_by(x)).mean(0)) / (z.std(0) + 1e-9) for x, _ in side])
        owners = np.repeat(list(split), [len(y) for _, y in side])
        labels = np.concatenate([y for _, y in side])
        return fw.data.ClientData.from_arrays({"x": x, "y": labels}, owners)

    return clients(rows["train"], lambda own: own), clients(rows["test"], lambda _: everyone)


def accuracy(train, test, seed):
    rng, width = np.random.default_rng(seed), train.column("x").shape[1]
    first = rng.uniform(-(width**-0.5), width**-0.5, width + 1)  # as PyTorch starts a linear layer
    model = fw.learning.Model(first, loss, train.batch_type, {"accuracy": correct})
    process = fw.learning.fed_avg(model, optax.sgd(0.001), aggregator=ByRows(train.sizes))
    state = process.initialize()
    for _ in range(15):
        state, _ = process.next(state, train.batches(4, steps=100, shuffle=rng.integers(2**31)))
    return fw.learning.evaluation(model)(process.get_params(state), test.batches(100))["accuracy"]


class ByRows:
    """Weighs a hospital by the rows that it has, since in 100 steps all read about as many."""

    def __init__(self, sizes):
        self.sizes, self.inner = jnp.asarray(sizes, float), fw.aggregators.mean()
        self.initialize = self.inner.initialize

    def aggregate(self, state, value, weight):
        rows = fw.federated_map(lambda index: self.sizes[index], fw.federated_client_index())
        return self.inner.aggregate(state, value, rows)


def logits(weights, batch):
    return batch["x"] @ weights[1:] + weights[0]


def loss(weights, batch):
    return optax.sigmoid_binary_cross_entropy(logits(weights, batch), batch["y"])


def correct(weights, batch):
    return (logits(weights, batch) > 0) == batch["y"]
