"""Four small runs, started and resumed as a user would, in a folder with the golden `files`."""

import numpy as np
import optax

import fedweave as fw
from fedweave.cli import main

# The stopped runs end on a round that the unbroken ones evaluate too, so their histories agree.
STOPPED, UNBROKEN = 3, 5
EVERY = "--set", f"training.evaluate_every={STOPPED}"
COMMANDS = {
    "table": ["visits.csv", "--client", "site", "--target", "sick", *EVERY],
    "private": ["private.toml", *EVERY],
    "client_states": ["scaffold.toml", *EVERY],
}
NAMES = [*COMMANDS, "python"]


def train(name, out, rounds, resume=False):
    if name == "python":
        return from_python(out, rounds, resume)
    arguments = [out, "--resume"] if resume else [*COMMANDS[name], "--out", out]
    try:
        main(["train", *map(str, arguments), "--rounds", str(rounds)])
    except SystemExit as ended:
        assert ended.code == 0


def from_python(out, rounds, resume):
    def loss(params, batch):
        return (params["w"] * batch["dose"] + params["b"] - batch["stay"]) ** 2

    rows = fw.data.load("visits.csv", "site", keep=["dose", "stay"])
    data, test = fw.data.split_rows(rows, 0.25, seed=1)
    model = fw.learning.Model({"w": np.float32(0), "b": np.float32(0)}, loss, data.batch_type)
    aggregator = fw.aggregators.adaptive_clipped(0.5)
    process = fw.learning.fed_avg(model, optax.sgd(0.05), optax.adam(0.3), aggregator=aggregator)
    fw.experiment.train(
        process,
        data,
        rounds,
        batch_size=4,
        epochs=2,
        sampler=fw.data.samplers.uniform(4, seed=2),
        test=test,
        evaluate_every=STOPPED,
        seed=3,
        out=out,
        resume=resume,
        progress=False,
        config={"study": {"arm": "b"}},
        metadata={"author": "a test"},
    )
