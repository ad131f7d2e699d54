"""Runs each benchmark in a fresh process, and exits 1 if a figure misses its target."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.catalogue import BENCHMARKS, measure

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
names = parser.parse_args().names or list(BENCHMARKS)
if unknown := [name for name in names if name not in BENCHMARKS]:
    parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(BENCHMARKS)}")

met = True
for name in names:
    print(name, flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            rows = pool.submit(measure, name).result()
        except FileNotFoundError as error:
            rows, met = [], False
            print(f"  not run: {error}")
    for row in rows:
        print(f"  {row}", flush=True)
        met &= row.met
sys.exit(not met)
