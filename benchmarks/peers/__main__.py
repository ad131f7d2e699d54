"""Runs FedAvg on Fedweave and its peers. Exits 1 if one fails or differs, or a target is missed."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.isolated import isolated
from benchmarks.peers import job, limit
from benchmarks.peers.comparison import (
    OURS,
    RUNS_HEADER,
    TARGETS,
    VERDICTS_HEADER,
    Comparison,
    Run,
    summary,
)
from benchmarks.peers.environments import FOLDER, RECIPES, ROOT, python_of

PATIENCE = 600  # seconds for one contender on one workload
IMAGES = {
    "linear": workloads.LINEAR,
    "mlp": workloads.MLP,
    "mlp32": workloads.MLP._replace(batch=32),
    "cnn": workloads.CNN,
    "resnet": workloads.ResNet(),
}


def main() -> bool:
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    parser.add_argument("data", type=Path, help="holds shakespeare/tinyshakespeare.txt")
    parser.add_argument("--names", nargs="*", choices=TARGETS)
    parser.add_argument("--peers", nargs="*", choices=RECIPES)
    parser.add_argument("--rounds", type=int, choices=range(2, 7), default=4)
    options = parser.parse_args()
    (FOLDER / "logs").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: Path(scratch, name) for name in options.names or TARGETS}
        try:
            work = {n: prepare(n, f, options.data, options.rounds) for n, f in folders.items()}
        except FileNotFoundError as error:
            parser.error(str(error))
        peers = {peer: install(peer) for peer in options.peers or RECIPES}
        pythons = dict.fromkeys(OURS, sys.executable) | peers
        rate, comparisons = limit.best_rate(), []
        print(f"The best matrix rate is {2 * rate / 1e9:.0f} GFLOP/s.\n\n{RUNS_HEADER}")
        for name, folder in folders.items():
            ends = {who: contend(who, python, folder) for who, python in pythons.items()}
            runs = {who: end for who, end in ends.items() if isinstance(end, Run)}
            failures = {who: end for who, end in ends.items() if who not in runs}
            comparisons.append(Comparison(name, work[name] / rate, runs, failures))
            print(*comparisons[-1].rows(), sep="\n", flush=True)
    print("", "Seconds for a round:", "", *summary(comparisons, [*pythons]), sep="\n")
    verdicts = [comparison.verdict() for comparison in comparisons]
    print("", VERDICTS_HEADER, *(row for _, row in verdicts), sep="\n")
    return all(passed for passed, _ in verdicts)


def prepare(name: str, folder: Path, data: Path, rounds: int) -> np.ndarray:
    """Writes the job, and returns each round's multiplications."""
    workload = workloads.Char(data) if name == "char" else IMAGES[name]
    (sizes, cohorts), params, columns = workload.draw(), workload.params(), workload.columns()
    cohorts = np.array(cohorts[:rounds])
    folder.mkdir()
    job.write(folder, columns, sizes, cohorts, params, workload.batch, workload.rate)
    return sizes[cohorts].sum(1) * limit.multiplications(name, params, columns)


def install(peer: str) -> Path | None:
    with open(FOLDER / f"logs/{peer}-install.log", "a") as log:
        try:
            return python_of(peer, log)
        except subprocess.SubprocessError:
            print(f"{peer} could not be installed: see {log.name}", file=sys.stderr)
            return None


def contend(who: str, python: Path | str | None, folder: Path) -> Run | str:
    """A run in a fresh process, or why there is none."""
    if python is None:
        return "could not be installed"
    command = isolated(python, "-m", f"benchmarks.peers.on_{who}", folder)
    # All keep their bytecode, as a usual installation does, so that imports are timed fairly.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": FOLDER / "bytecode"}
    path, start = FOLDER / f"logs/{who}-{folder.name}.log", time.monotonic()
    try:
        with path.open("w") as log:
            subprocess.run(
                command, stdout=log, stderr=log, cwd=ROOT, env=env, timeout=PATIENCE, check=True
            )
        [line] = [line for line in path.read_text().splitlines() if line.startswith('{"laps"')]
    except (subprocess.SubprocessError, ValueError):
        print(f"{who} could not run {folder.name}: see {path}", file=sys.stderr)
        return "could not run"
    run = Run(**json.loads(line))
    return run._replace(laps=[lap - start for lap in run.laps])


sys.exit(not main())
