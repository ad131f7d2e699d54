import sys

import jax
import pytest

from benchmarks import gpu


@pytest.fixture
def run(monkeypatch):
    def main(*flags):
        monkeypatch.setattr(sys, "argv", ["gpu", *flags])
        return gpu.main()

    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    yield main
    jax.config.update("jax_default_matmul_precision", None)


def test_without_an_accelerator_it_says_what_to_install(run, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.raises(SystemExit, match=r"(?s)pip install \"jax\[cuda.*--cpu"):
        run()


@pytest.mark.slow
def test_both_strategies_are_checked_and_timed_in_both_frameworks(run, capsys):
    assert run("--cpu")
    printed = capsys.readouterr().out
    assert printed.count("update off by") == printed.count(": speed") == 4
    assert printed.count("blocks of clients under vmap") == 2
