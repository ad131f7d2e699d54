"""A step of DP-SGD at one client, with its sampling and noise, against Opacus's."""

from collections.abc import Iterator

import jax
import numpy as np
import optax

import fedweave as fw
from benchmarks.by_opacus import by_opacus
from benchmarks.measuring import Row
from benchmarks.peers import torch_models
from benchmarks.rounds import contender, dealt, race
from benchmarks.travel import saved_and_loaded
from benchmarks.workloads import CNN, MLP, RATE, Workload, fashion_mnist, loss

ROWS = 58_880  # which each batch size divides
ROUNDS = 6


def steps() -> Iterator[Row]:
    columns = fashion_mnist()
    for name, workload, target, count in ("mlp", MLP, 2, 10), ("cnn", CNN, 1, 2):
        for batch in 256, 64:
            for row in speeds(Rivals(workload, columns, ROWS, batch, 1.0, count), target):
                yield row._replace(what=f"{name}, {batch}: {row.what}")
        for row in agreement(Rivals(workload, columns, 64, 64, 0.0, 1)):
            yield row._replace(what=f"{name}: {row.what}")


class Rivals:
    """The same training in each way, as contenders whose round is `steps` steps."""

    def __init__(self, workload: Workload, columns, rows, batch, noise_multiplier, steps):
        columns = {name: column[:rows] for name, column in columns.items()}
        data, module = dealt(columns, [rows]), torch_models.image_model(workload.params())
        terms = {"clip": 1.0, "noise_multiplier": noise_multiplier, "steps": steps}
        local = fw.learning.dp_sgd(
            optax.sgd(RATE), sampling_rate=batch / rows, expected_batch_size=batch, **terms
        )
        in_jax = fw.learning.Model(workload.params(), loss, data.batch_type)
        compiled = fw.learning.Model.from_torch(
            module, torch_models.losses, data.batch_type, compile=True
        )
        self.steps = steps
        self.ours = {
            "JAX": fw.learning.fed_avg(in_jax, local),
            "PyTorch": fw.learning.fed_avg(compiled, local),
        }
        self.ours["loaded"] = saved_and_loaded(self.ours["JAX"])
        self.contenders = {way: contender(each, data, batch) for way, each in self.ours.items()}
        for way, mode in ("Opacus", "hooks"), ("Opacus's ghost", "ghost"):
            self.contenders[way] = by_opacus(
                module, columns, batch=batch, rate=RATE, mode=mode, **terms
            )

    def moves(self, way: str, end) -> np.ndarray:
        """How far each tensor has moved, sorted, since each way has its own order of them."""
        states = self.contenders[way][0], end
        if way in self.ours:
            states = [jax.tree.leaves(self.ours[way].get_params(each)) for each in states]
        pairs = zip(*states, strict=True)
        return np.sort([np.linalg.norm(np.asarray(a, float) - np.asarray(b)) for a, b in pairs])


def speeds(rivals: Rivals, target: float) -> Iterator[Row]:
    seconds, ends = race(rivals.contenders, [[0]] * ROUNDS, passes=1)
    step = {way: f"{1000 * np.median(each) / rivals.steps:.0f} ms" for way, each in seconds.items()}
    for way in *rivals.ours, "Opacus's ghost":
        ratios = np.divide(seconds["Opacus"], seconds[way])
        detail = f"{step[way]} against {step['Opacus']}, {len(ratios)} pairs"
        limit = target if way in ("JAX", "PyTorch") else None
        yield Row(f"{way}, speed", np.median(ratios), limit, "x", detail, at_least=True)
    distance = {way: np.linalg.norm(rivals.moves(way, end)) for way, end in ends.items()}
    gap = max(abs(each / distance["Opacus"] - 1) for each in distance.values())
    yield Row("distance moved, off by", 100 * gap, 3, "%")


def agreement(rivals: Rivals) -> Iterator[Row]:
    """With no noise and every row sampled, all must take the same step."""
    moves = {
        way: rivals.moves(way, advance(first, [0]))
        for way, (first, advance) in rivals.contenders.items()
    }
    gap = max(np.abs(each / moves["Opacus"] - 1).max() for each in moves.values())
    yield Row("a step with no noise, off by", 100 * gap, 0.1, "%")
