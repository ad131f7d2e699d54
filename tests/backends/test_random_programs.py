"""The central check of the compiled backend: it agrees with the reference on random programs.

They run in child processes, which have none of the XLA flags or the cache of the other tests.
"""

import subprocess
import sys
from pathlib import Path

import jax
import pytest

import fedweave as fw
from fedweave.ir.expressions import Intrinsic, walk
from fedweave.ir.intrinsics import OPERATORS
from tests.programs import assert_same, program

SEEDS, PARTS = range(100), 4


def numbered(seed):
    return program(seed, 1 + seed % 10, one_round=seed % 3 == 0, also=("stack",))


def compare(seed):
    """Every program runs on one to four workers, and every third one under vmap too."""
    backends = [*map(fw.backends.Compiled, (1, 2, 3, 4))]
    backends += [fw.backends.Compiled(1, strategy="vmap")] * (seed // 2 % 3 == 0)
    each = numbered(seed)
    expected = each.expected()
    for backend in backends:
        print(each.origin, backend, flush=True)
        assert_same(each.outcome(backend=backend), expected)


@pytest.mark.parametrize("part", range(PARTS))
def test_the_backends_agree(part, users_environment):
    seeds = [str(seed) for seed in SEEDS[part::PARTS]]
    child = subprocess.run(
        [sys.executable, "-W", "error", "-m", "tests.backends.test_random_programs", *seeds],
        cwd=Path(__file__).parents[2],
        env=users_environment,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stdout[-300:] + child.stderr
    assert child.stdout.endswith(f"{len(seeds)} programs agree\n")


def test_the_programs_use_every_operator():
    parts = (part for seed in SEEDS for part in walk(numbered(seed).computation._expression))
    assert {part.name for part in parts if isinstance(part, Intrinsic)} == OPERATORS.keys()


if __name__ == "__main__":
    assert jax.config.jax_compilation_cache_dir is None
    for seed in sys.argv[1:]:
        compare(int(seed))
    print(len(sys.argv[1:]), "programs agree")
