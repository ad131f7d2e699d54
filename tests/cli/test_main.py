import subprocess
import sys


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fedweave", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "Usage: fedweave" in done.stdout
    assert "demo" in done.stdout
    assert "typer" in imported
    assert imported.isdisjoint({"jax", "numpy", "rich", "sklearn"})
