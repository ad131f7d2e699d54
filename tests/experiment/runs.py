"""Small runs for the tests.

`python -m tests.experiment.runs FOLDER ROUNDS SEED` is one to kill, and with no arguments it
writes the golden folders.
"""

import functools
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import optax

import fedweave as fw
from fedweave.data import samplers

GOLDEN = Path(__file__).parent / "golden_run_v1"


class Killed(BaseException):
    pass


def dying(at, inner):
    def sampler(ids, number):
        if number == at:
            raise Killed
        return inner(ids, number)

    return sampler


def loss(params, batch):
    return (batch["x"] @ params["w"] + params["b"] - batch["y"]) ** 2


@functools.cache
def rows(seed=0, prefix="c"):
    """Twelve clients. Every number is exact in float32, so the data is the same everywhere."""
    index = np.arange(96) + 7 * seed
    x = np.stack([index % 5 - 2, index % 7 - 3], 1) / 2
    owners = [f"{prefix}{k}" for k in np.arange(96) ** 2 // 768]
    return fw.data.ClientData.from_arrays({"x": x, "y": x @ [2, -1] + 0.5}, owners)


def process(kind="plain", rate=0.1):
    return _process(kind, rate)


@functools.cache
def _process(kind, rate):
    params = {"w": np.zeros(2, np.float32), "b": np.float32(0)}
    model = fw.learning.Model(params, loss, rows().batch_type)
    if kind == "scaffold":
        return fw.learning.scaffold(model, optax.sgd(rate), num_clients=12)
    aggregator = {
        "plain": None,
        "dp": fw.aggregators.dp(1.0, 4.0, 4),
        "tree": fw.aggregators.dp_ftrl(1.0, 4.0, 4, restart_every=8),
    }[kind]
    return fw.learning.fed_avg(model, optax.sgd(rate), optax.adam(0.3), aggregator=aggregator)


def train(kind="plain", rounds=10, seed=0, **options):
    defaults = {
        "batch_size": 4,
        "sampler": samplers.uniform(4, seed),
        "test": rows(1, "held out "),
        "evaluate_every": 3,
        "progress": False,
    }
    data, algorithm = options.pop("data", rows()), options.pop("process", None) or process(kind)
    return fw.experiment.train(algorithm, data, rounds, seed=seed, **defaults | options)


def write_golden():
    for kind in ("dp", "scaffold"):
        shutil.rmtree(GOLDEN / kind, ignore_errors=True)
        train(kind, rounds=2, out=GOLDEN / kind)
        for name in (".lock", "report.html"):
            (GOLDEN / kind / name).unlink(missing_ok=True)
        # Under the same software, a change to an algorithm would count as a changed program.
        manifest = GOLDEN / kind / "run.json"
        manifest.write_text(manifest.read_text().replace('"fedweave ', '"an earlier fedweave '))


def run_until_killed(folder, rounds, seed):
    chosen = samplers.uniform(4, seed)

    def announced(ids, number):
        print(f"{number}\n", end="", flush=True)
        time.sleep(0.002)
        return chosen(ids, number)

    train("dp", rounds, seed, out=folder, resume=folder.exists(), sampler=announced)


if __name__ == "__main__" and sys.argv[1:]:
    seed = None if sys.argv[3] == "None" else int(sys.argv[3])
    run_until_killed(Path(sys.argv[1]), int(sys.argv[2]), seed)
elif __name__ == "__main__":
    write_golden()
