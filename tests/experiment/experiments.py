"""A small project, as a user would have it: a table, and functions of their own."""

import numpy as np
import pytest

from fedweave.cli import main

DATA = {"path": "visits.csv", "client": "site", "target": "sick"}
PUBLIC = {"positive": ["yes"], "ranges": {"age": [0, 100], "dose": [-4, 4]}}

OWN_CODE = """\
import os

import numpy as np
import optax

import fedweave as fw


def rows(path, scale: float = 1.0):
    return fw.data.load(path, "site").map(lambda batch: batch | {"dose": batch["dose"] * scale})


def halves(data):
    return data.take(np.arange(data.sizes.sum()), np.arange(data.sizes.sum()) % 2)


def on_columns(data):
    loss = lambda w, batch: (w * batch["dose"] - 2 * batch["dose"]) ** 2
    return fw.learning.Model(np.float32(0), loss, data.batch_type)


def on_features(data, outputs, start=0.0):
    def loss(w, batch):
        return optax.softmax_cross_entropy_with_integer_labels(batch["x"] @ w, batch["y"])

    first = np.full((data.column("x").shape[1], outputs), start)
    return fw.learning.Model(first, loss, data.batch_type)


def plain(model, client_optimizer, aggregator):
    return fw.learning.fed_avg(model, client_optimizer, aggregator=aggregator)


def deaf(model):
    return fw.learning.fed_sgd(model)


def robust(norm):
    return fw.aggregators.clipped(norm)


def noisy(noise_multiplier, clients_per_round, inner=None):
    return fw.aggregators.dp(1.0, noise_multiplier, clients_per_round, inner)


def secretly_noisy():
    return noisy(1.0, 2)


def stride(rate):
    return optax.sgd(rate)


def frozen(round):
    return 0.0


def in_turn(client_ids, round, stop_at=0):
    if round == stop_at and not os.path.exists("go on"):
        raise KeyboardInterrupt
    return [client_ids[round % len(client_ids)]]


def broken(data):
    return 1 / 0


def broken_loss(data):
    return fw.learning.Model(0.0, lambda w, batch: w * batch["nothing"], data.batch_type)
"""


def make_project(folder):
    rng = np.random.default_rng(0)
    doses = rng.normal(size=160)
    lines = [
        f"s{k % 10},{rng.integers(20, 90)},{dose:.3f},{'yes' if dose > 0 else 'no'}"
        for k, dose in enumerate(doses)
    ]
    (folder / "visits.csv").write_text("\n".join(["site,age,dose,sick", *lines]) + "\n")
    (folder / "mine.py").write_text(OWN_CODE)
    return folder


def command(*args):
    with pytest.raises(SystemExit) as caught:
        main([str(arg) for arg in args])
    return caught.value.code
