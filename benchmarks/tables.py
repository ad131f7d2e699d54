"""A large CSV: the time and memory to load it and train one round, and how they grow."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import duckdb
import jax.numpy as jnp
import numpy as np
import optax

import fedweave as fw
from benchmarks.measuring import Row, timed
from benchmarks.scale import megabytes

ROWS = 10_000_000
FEATURES = [f"x{k}" for k in range(9)]


class Cost(NamedTuple):
    seconds: float
    loading: float
    cpu_seconds: float
    megabytes: float

    def __str__(self) -> str:
        parts = self.loading, self.seconds - self.loading, self.cpu_seconds
        return "{:.3g} s to load, {:.3g} s to train, {:.3g} s of CPU".format(*parts)


def csv() -> Iterator[Row]:
    tenth, whole = measured(ROWS // 10), measured(ROWS)
    yield Row("10 million rows: load, and a round", whole.seconds, 60, "s", str(whole))
    yield Row("  peak memory", whole.megabytes / 1000, 2, "GB")
    ratio = whole.seconds / tenth.seconds
    yield Row("  against a tenth of the rows", ratio, 12, "times", f"a tenth: {tenth}")


def measured(rows: int) -> Cost:
    """In a fresh process, whose peak memory is that of this work alone."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        # A client has about 100 rows, which lie all over the file.
        numbers = [f"hash(range, '{name}') % 2000001 / 1e6 - 1 AS {name}" for name in FEATURES]
        table = f"""
            SELECT 'c' || hash(range) % {rows // 100} AS client,
                round(COLUMNS('x'), 6), round(x0 - x1, 6) AS y
            FROM (SELECT range, {", ".join(numbers)} FROM range({rows}))"""
        with duckdb.connect() as database:
            database.execute("SET enable_progress_bar = false")
            database.sql(table).write_csv(str(path))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            return fresh.submit(_load_and_train, path, rows).result()


def _load_and_train(path: Path, rows: int) -> Cost:
    def loss(weights, batch):
        return (jnp.stack([batch[name] for name in FEATURES], 1) @ weights - batch["y"]) ** 2

    start, cpu_start = time.perf_counter(), time.process_time()
    data = fw.data.load(path, "client")
    loading = time.perf_counter() - start
    model = fw.learning.Model(np.zeros(len(FEATURES)), loss, data.batch_type)
    process = fw.learning.fed_avg(model, optax.sgd(0.1))
    _, (_, metrics) = timed(process.next, process.initialize(), data.batches(20, shuffle=0))
    assert (len(data), metrics["num_examples"]) == (rows // 100, rows)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return Cost(seconds, loading, cpu_seconds, megabytes("VmHWM"))
