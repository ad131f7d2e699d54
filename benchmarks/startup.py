"""How soon the command line answers."""

import functools
import statistics
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import Row, timed


def usage() -> Iterator[Row]:
    command = [Path(sysconfig.get_path("scripts"), "fedweave"), "--help"]
    run = functools.partial(subprocess.run, command, check=True, capture_output=True)
    seconds = [timed(run)[0] for _ in range(11)]
    yield Row("fedweave --help", statistics.median(seconds[1:]), 0.3, "s")
