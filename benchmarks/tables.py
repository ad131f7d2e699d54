"""Long tables and wide ones: the time and memory to load them and train, and how they grow."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pyarrow as pa
import pyarrow.csv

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


def wide() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for rows, columns, digits, limit in [(200, 4000, None, 3), (150, 1000, "%.3f", 2)]:
            numbers = pd.DataFrame(rng.uniform(1, 9, (rows, columns))).add_prefix("x")
            numbers.to_csv(path, index=False, float_format=digits)
            seconds, data = timed(fw.data.load, path)
            assert np.allclose(data.column("x7"), numbers["x7"], atol=1e-3)
            detail = "with three decimals, which could be thousands" if digits else ""
            yield Row(f"Load {rows} rows of {columns:,} columns", seconds, limit, "s", detail)

        # The labels differ in number and in length from column to column.
        labels = [["v" * (k % 25) + str(j) for j in range(2 + k % 7)] for k in range(100)]
        table = {f"c{k}": rng.choice(each, 2000) for k, each in enumerate(labels)}
        table |= {"site": rng.integers(10, size=2000), "y": rng.choice(["yes", "no"], 2000)}
        pd.DataFrame(table).to_csv(path, index=False)
        command = [sys.executable, "-m", "fedweave", "train", path, "--client=site", "--target=y"]
        cold = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
        start = time.perf_counter()
        subprocess.run([*command, f"--out={folder}/run"], env=cold, check=True, capture_output=True)
        seconds, detail = time.perf_counter() - start, "2,000 rows, 10 clients, an empty cache"
        yield Row("Train on 100 category columns", seconds, 20, "s", detail)


def measured(rows: int) -> Cost:
    """In a fresh process, whose peak memory is that of this work alone."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        # A client has about 100 rows, which lie all over the file.
        rng = np.random.default_rng(0)
        table = {name: rng.uniform(-1, 1, rows).round(6) for name in FEATURES}
        table["y"] = (table["x0"] - table["x1"]).round(6)
        clients = np.char.add("c", rng.integers(rows // 100, size=rows).astype("U6"))
        options = pyarrow.csv.WriteOptions(quoting_style="none")
        pyarrow.csv.write_csv(pa.table({"client": clients, **table}), path, options)
        del table, clients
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
