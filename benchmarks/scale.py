"""Very many clients: the time and accuracy of a mean, and the memory of a round."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import optax

import fedweave as fw
from benchmarks.measuring import Row, timed
from benchmarks.workloads import MLP, RATE, fashion_mnist, loss


def mean() -> Iterator[Row]:
    readings = np.random.default_rng(0).normal(70.2, 1, 1_000_000).tolist()
    exact = np.mean(readings)
    for workers in (1, 2, 4):
        average = fw.federated_computation(lambda x: fw.federated_mean(x), "{float32}@CLIENTS")
        with fw.using(fw.backends.Compiled(workers)):
            seconds, results = zip(*(timed(average, readings) for _ in range(6)), strict=True)
        what = f"a million floats, {workers} worker{'s' * (workers > 1)}"
        yield Row(what, np.median(seconds[1:]), 1, "s", f"{seconds[0]:.3g} s with compilation")
        yield Row(
            "  distance from the float64 mean", max(abs(float(r) - exact) for r in results), 1e-5
        )


def memory() -> Iterator[Row]:
    # The source stays alive, so that no peak from loading stands far above what is resident.
    columns = fashion_mnist()
    data = fw.data.ClientData.from_arrays(columns, np.arange(60_000) // 6)
    before = megabytes("VmRSS")
    model = fw.learning.Model(MLP.params(), loss, data.batch_type)
    process = fw.learning.fed_avg(model, optax.sgd(RATE))
    seconds, (_, metrics) = timed(process.next, process.initialize(), data.batches(MLP.batch))
    detail = f"{metrics['num_examples']} rows in {seconds:.3g} s with compilation"
    yield Row("mlp round over 10,000 clients", megabytes("VmHWM") - before, 300, "MB", detail)


def megabytes(field: str) -> float:
    kibibytes = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kibibytes) * 1024 / 1e6
