"""A second run of a command finds the first one's compilations on disk."""

import os
import subprocess
import sys

import pytest


@pytest.fixture
def train(tmp_path):
    rows = [f"{k % 3},{k % 7},{k % 5}.5" for k in range(60)]
    (tmp_path / "table.csv").write_text("\n".join(["site,x,y", *rows]))

    def run(out, **variables):
        own = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
        words = f"-m fedweave train table.csv --client site --target y --rounds 1 --out {out}"
        return subprocess.run(
            [sys.executable, *words.split()],
            cwd=tmp_path,
            env=own | {"JAX_LOG_COMPILES": "1"} | variables,
            capture_output=True,
            text=True,
            check=True,
        ).stderr

    return run


@pytest.mark.slow
def test_the_second_run_reads_them(train, tmp_path):
    first, second = (train(out, XDG_CACHE_HOME=str(tmp_path / "cache")) for out in "ab")
    assert "cache hit for 'jit_staged'" not in first
    assert "cache hit for 'jit_staged'" in second
    assert (tmp_path / "cache/fedweave/xla").stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_with_nowhere_to_keep_them_it_still_runs(train, tmp_path):
    assert "compilation cache" not in train("a", XDG_CACHE_HOME=str(tmp_path / "table.csv"))
