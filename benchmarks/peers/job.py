"""A workload on disk, and a contender's report on it. This needs only NumPy.

Each `on_*.py` reads the job that its argument names, calls `lap` after each round, and `report`s.
"""

import json
import os
import re
import sys
import time
from pathlib import Path

import numpy as np


def write(folder, columns, sizes, cohorts, params, batch, rate):
    for name in "xy":
        np.save(folder / f"{name}.npy", columns[name])  # Apart, so that workers can map them.
    weights = {f"{k}.{n}": w for k, layer in enumerate(params) for n, w in enumerate(layer)}
    np.savez(folder / "params.npz", **weights)
    np.savez(folder / "plan.npz", sizes=sizes, cohorts=cohorts, batch=batch, rate=rate)


class Job:
    def __init__(self, folder, mmap_mode=None):
        self.folder, self.laps = Path(folder), []
        self.name = self.folder.name  # of the workload
        self.columns = {name: np.load(self.folder / f"{name}.npy", mmap_mode) for name in "xy"}
        with np.load(self.folder / "plan.npz") as plan:
            self.sizes, self.cohorts = plan["sizes"], plan["cohorts"]
            self.batch, self.rate = plan["batch"].item(), plan["rate"].item()
        self.ends = self.sizes.cumsum()

    def params(self):
        """The initial parameters, laid out as in `benchmarks.workloads`."""
        layers = {}
        with np.load(self.folder / "params.npz") as weights:
            for name, weight in weights.items():
                layers.setdefault(name.partition(".")[0], []).append(weight)
        return [tuple(layer) for layer in layers.values()]

    def rows(self, client):
        span = slice(self.ends[client] - self.sizes[client], self.ends[client])
        return {name: column[span] for name, column in self.columns.items()}

    def lap(self):
        self.laps.append(time.monotonic())  # On Linux, every process reads the same clock.
        if len(self.laps) == len(self.cohorts):
            self.peak = peak_bytes()  # Now, while any workers still live.

    def report(self, last_bias):
        norm = float(np.linalg.norm(last_bias))
        print(json.dumps({"laps": self.laps, "peak": self.peak, "bias_norm": norm}), flush=True)


def given(mmap_mode=None):
    """The job on the command line."""
    if os.getppid() != 1:
        sys.exit("Run this through benchmarks/isolated.py.")
    return Job(sys.argv[1], mmap_mode)


def peak_bytes():
    """The sum of the peaks of all processes under `isolated.py`, with shared pages counted once."""
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        try:
            text = (process / "status").read_text() + (process / "smaps_rollup").read_text()
        except (FileNotFoundError, ProcessLookupError):  # It has ended.
            continue
        if process.name != "1":
            kb = {name: int(n) for name, n in re.findall(r"^(\w+):\s+(\d+) kB", text, re.M)}
            total += 1024 * (kb["VmHWM"] - kb["Rss"] + kb["Pss"])
    return total
