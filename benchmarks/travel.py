"""Programs as objects: a loaded one's speed, the compiler's growth, and the executor's memory."""

import gc
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax

import fedweave as fw
from benchmarks.measuring import Row, timed
from benchmarks.rounds import against_fed_avg
from benchmarks.scale import megabytes
from benchmarks.workloads import LINEAR, MLP, RATE
from fedweave.passes.pipeline import plan_of

SMALL, HANDLES = 20, 100_000


def saved_and_loaded(process):
    with tempfile.TemporaryDirectory() as folder:
        fw.save(process, Path(folder, "round.fw"))
        return fw.load(Path(folder, "round.fw"))


def loaded() -> Iterator[Row]:
    def travelled(model):
        return saved_and_loaded(fw.learning.fed_avg(model, optax.sgd(RATE)))

    for name, workload in (("linear", LINEAR), ("mlp", MLP)):
        yield from against_fed_avg(name, workload, {"loaded": (1.1, travelled)}, passes=6)


def wide_round(blocks: int) -> fw.Computation:
    """A round with this many broadcasts, kernels of their own, and sums."""

    @fw.federated_computation("float32[8]@SERVER", "{float32[8]}@CLIENTS")
    def one_round(state, data):
        totals = []
        for _ in range(blocks):
            state = fw.federated_map(lambda x: jnp.sin(x), state)
            data = fw.federated_map(lambda x, y: x * y, (data, fw.federated_broadcast(state)))
            totals.append(fw.federated_sum(data))
        return state, totals

    return one_round


def growth() -> Iterator[Row]:
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        path, cut = Path(folder, "round.fw"), ["federated_sum"]
        stages = {
            "normalise": fw.compiler.to_call_dominant,
            "split into phases": lambda program: plan_of(program._expression),
            "split by intrinsics": lambda program: fw.compiler.split_by_intrinsics(program, cut),
            "save": lambda program: fw.save(program, path),
            "load": lambda _: fw.load(path),
        }
        for blocks in [2, *[SMALL, 10 * SMALL] * 3]:
            program = wide_round(blocks)
            for name, stage in stages.items():
                gc.collect()
                seconds[name, blocks].append(timed(stage, program)[0])
    for name in stages:
        small, large = (np.median(seconds[name, blocks]) for blocks in (SMALL, 10 * SMALL))
        detail = f"{large:.3g} s against {small:.3g} s"
        yield Row(f"{name}, ten times the size", large / small, 12, "x", detail)


def handles() -> Iterator[Row]:
    double = fw.jax_computation(lambda x: x * 2, "float32[1000]")
    with fw.Executor() as executor:

        def churn(calls):
            for _ in range(calls):
                executor.materialize(executor.invoke(double, np.ones(1000, np.float32)))
            gc.collect()
            return megabytes("VmRSS")

        before = churn(1000)
        yield Row(f"memory after {HANDLES:,} dropped calls", churn(HANDLES) - before, 5, "MB")
